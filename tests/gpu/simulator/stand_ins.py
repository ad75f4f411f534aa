"""CPU versions of the operators that only CUDA has, or that behave differently there."""

import torch

aten = torch.ops.aten
HALF_TYPES = (torch.float16, torch.bfloat16)


def widened(operator):
    """Tensor cores sum in float32 and round once. Most CPUs are also many times faster that way."""

    def run(*args, **kwargs):
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        half = tensors[0].dtype
        if half not in HALF_TYPES or any(tensor.dtype != half for tensor in tensors):
            return operator(*args, **kwargs)
        results = operator(*(each.float() if isinstance(each, torch.Tensor) else each for each in args), **kwargs)
        if isinstance(results, torch.Tensor):
            return results.to(half)
        return tuple(None if each is None else each.to(half) for each in results)

    return run


def _cudnn_layout(inputs, weight):
    """cuDNN keeps channels last if either operand has them so, but not in float64."""
    last = inputs.dim() == 4 and inputs.dtype != torch.float64 and any(map(_has_channels_last, (inputs, weight)))
    return torch.channels_last if last else torch.contiguous_format


def _has_channels_last(tensor):
    return torch._prims_common.suggest_memory_format(tensor) == torch.channels_last


def convolution(inputs, weight, *rest):
    outputs = widened(aten.convolution.default)(inputs, weight, *rest)
    return outputs.contiguous(memory_format=_cudnn_layout(inputs, weight))


def convolution_backward(upstream, inputs, weight, *rest):
    *gradients, of_bias = widened(aten.convolution_backward.default)(upstream, inputs, weight, *rest)
    layout = _cudnn_layout(inputs, weight)
    return *(None if each is None else each.contiguous(memory_format=layout) for each in gradients), of_bias


def cudnn_batch_norm(inputs, *rest):
    return *aten.native_batch_norm(inputs, *rest), torch.empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(inputs, upstream, weight, mean, variance, saved_mean, saved_inverse, eps, reserve):
    statistics = mean, variance, saved_mean, saved_inverse
    return aten.native_batch_norm_backward(upstream, inputs, weight, *statistics, True, eps, [True] * 3)


def _softmax(operator):
    """On CUDA it can read 16 bits and write 32."""
    return lambda inputs, dim, half_to_float: operator(inputs.float() if half_to_float else inputs, dim, False)


def _softmax_backward(operator):
    return lambda upstream, outputs, dim, dtype: operator(upstream, outputs, dim, upstream.dtype).to(dtype)


STAND_INS = {
    "aten::convolution": convolution,
    "aten::convolution_backward": convolution_backward,
    "aten::cudnn_batch_norm": cudnn_batch_norm,
    "aten::cudnn_batch_norm_backward": cudnn_batch_norm_backward,
    "aten::mm": widened(aten.mm.default),
    "aten::bmm": widened(aten.bmm.default),
    "aten::addmm": widened(aten.addmm.default),
    "aten::_softmax": _softmax(aten._softmax.default),
    "aten::_log_softmax": _softmax(aten._log_softmax.default),
    "aten::_softmax_backward_data": _softmax_backward(aten._softmax_backward_data.default),
    "aten::_log_softmax_backward_data": _softmax_backward(aten._log_softmax_backward_data.default),
    "aten::record_stream": lambda tensor, stream: None,
}
