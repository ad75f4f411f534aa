"""Ghost batch normalisation (Hoffer et al. 2017, Algorithm 1): each group has its own statistics.

The three forms below and `ghost_triton` are the same function. Each returns the output and, as groups x 2 x channels,
every group's mean and unbiased variance. `RunningStatistics` folds those into the layers' buffers.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.models.context import PassContext, mix_in

Normalised = tuple[Tensor, Tensor]
STOCK_LAYERS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _statistics_type(inputs: Tensor) -> torch.dtype:
    return torch.promote_types(inputs.dtype, torch.float32)


def by_formula(inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
    """For torch.compile, which fuses it with its neighbours."""
    grouped = inputs.unflatten(0, (groups, -1)).to(_statistics_type(inputs))
    variance, mean = torch.var_mean(grouped, [1, *range(3, grouped.dim())], correction=0, keepdim=True)
    per_channel = (-1, *[1] * (inputs.dim() - 2))
    scale = torch.rsqrt(variance + eps)
    outputs = (grouped - mean) * (scale if weight is None else scale * weight.view(per_channel))
    if bias is not None:
        outputs = outputs + bias.view(per_channel)
    count = grouped.numel() // mean.numel()
    statistics = torch.stack([mean.flatten(1), variance.flatten(1) * (count / (count - 1))], 1)
    return outputs.flatten(0, 1).to(inputs.dtype), statistics.detach()


def by_folding(inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
    """For a GPU without a compiler: groups become channels, so one stock kernel serves them all."""
    last = inputs.movedim(1, -1)
    channels = last.shape[-1]
    folded = last.reshape(groups, -1, channels).transpose(0, 1).flatten(1)
    weight, bias = (None if each is None else each.repeat(groups) for each in (weight, bias))
    outputs, statistics = by_chunks(folded, 1, weight, bias, eps)
    outputs = outputs.unflatten(1, (groups, channels)).transpose(0, 1).reshape(last.shape).movedim(-1, 1)
    statistics = statistics.view(2, groups, channels).transpose(0, 1)
    return outputs.contiguous() if inputs.is_contiguous() else outputs, statistics


def by_chunks(inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
    """For one group, and for a CPU, where a group at a time stays in the cache."""
    statistics = inputs.new_zeros((groups, 2, inputs.shape[1]), dtype=_statistics_type(inputs))
    outputs = [
        # At momentum 1 the kernel leaves this group's statistics in the buffers that it is given.
        functional.batch_norm(chunk, statistics[index, 0], statistics[index, 1], weight, bias, True, 1.0, eps)
        for index, chunk in enumerate(inputs.chunk(groups) if groups > 1 else [inputs])
    ]
    return torch.cat(outputs) if groups > 1 else outputs[0], statistics


def _finished(outputs: Tensor, shortcut: Tensor | None, relu: bool) -> Tensor:
    outputs = outputs if shortcut is None else outputs.add_(shortcut)
    return outputs.relu_() if relu else outputs


class Ghost(_BatchNorm):
    context: PassContext
    layer: int
    kernels: dict[str, Callable[..., Normalised]]  # by device type: forms that also add and rectify

    def forward(self, input: Tensor, shortcut: Tensor | None = None, relu: bool = False) -> Tensor:
        if not self.training:
            untracked = self.running_mean is None
            outputs = functional.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, untracked, 0.0, self.eps
            )
            return _finished(outputs, shortcut, relu)
        assert self.context.keys is not None
        groups = len(self.context.keys) // self.context.group
        if kernel := self.kernels.get(input.device.type):
            outputs, statistics = kernel(input, groups, self.weight, self.bias, self.eps, shortcut, relu)
        else:
            if torch.compiler.is_compiling():
                normalise = by_formula
            else:
                normalise = by_folding if input.is_cuda and groups > 1 else by_chunks
            outputs, statistics = normalise(input, groups, self.weight, self.bias, self.eps)
            outputs = _finished(outputs, shortcut, relu)
        if self.running_mean is not None:
            self.context.statistics.append((self.layer, statistics))
        return outputs


def rectified(norm: nn.Module, inputs: Tensor, shortcut: Tensor | None = None) -> Tensor:
    """relu(norm(inputs) + shortcut), in one call where `norm` can fuse them."""
    outputs: Tensor = (
        norm(inputs, shortcut, True) if isinstance(norm, Ghost) else _finished(norm(inputs), shortcut, True)
    )
    return outputs


def _kernels(triton: bool) -> dict[str, Callable[..., Normalised]]:
    if not triton:
        return {}
    from largebatch.models.ghost_triton import by_triton  # torch's CPU builds come without Triton

    return {"cuda": by_triton}


def _watch(module: _BatchNorm, context: PassContext, layer: int) -> None:
    """A subclass with its own forward is left to normalise, one group per pass, while we keep its statistics."""

    def record(module: _BatchNorm, arguments: tuple[Tensor, ...]) -> None:
        if module.training and module.running_mean is not None:
            context.statistics.append((layer, by_chunks(arguments[0].detach(), 1, None, None, module.eps)[1]))

    module.momentum = 0.0
    module.register_forward_pre_hook(record)


def use_ghost_norm(
    model: nn.Module, context: PassContext, triton: bool = False
) -> list[tuple[_BatchNorm, float | None]]:
    """Convert every BN layer in place. Returns the layers, as `statistics` numbers them, with their momenta."""
    layers = [(module, module.momentum) for module in model.modules() if isinstance(module, _BatchNorm)]
    for layer, (module, _) in enumerate(layers):
        if any(type(module).forward is stock.forward for stock in STOCK_LAYERS):
            mix_in(module, Ghost)
            vars(module).update(context=context, layer=layer, kernels=_kernels(triton))
        else:
            _watch(module, context, layer)
    return layers
