"""Ghost batch normalisation (Hoffer et al. 2017, Algorithm 1): each group has its own statistics.

The three forms below and the Triton kernels are the same function. Each returns the output and, as groups x 2 x
channels, every group's mean and unbiased variance. `RunningStatistics` folds those into the layers' buffers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.models.context import PassContext, mix_in

Normalised = tuple[Tensor, Tensor]


def _statistics_type(inputs: Tensor) -> torch.dtype:
    return torch.promote_types(inputs.dtype, torch.float32)


class _TextbookNorm(torch.autograd.Function):
    """On groups x images x channels x anything. Its backward pass is two sums and one elementwise step, where
    autograd's own would read the activations twice more."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        values = inputs.to(weight.dtype)
        variance, mean = torch.var_mean(values, _within_group(inputs), correction=0, keepdim=True)
        inverse = torch.rsqrt(variance + eps)
        ctx.save_for_backward(inputs, weight, mean, inverse)
        ctx.mark_non_differentiable(mean, variance)
        outputs = (values - mean) * (inverse * weight) + bias
        # Compiled by torch 2.11, an output gets a zero gradient if it comes from a `to` that changes nothing.
        return outputs if outputs.dtype == inputs.dtype else outputs.to(inputs.dtype), mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        inputs, weight, mean, inverse = ctx.saved_tensors
        gradient, centred = gradients[0].to(weight.dtype), inputs.to(weight.dtype) - mean
        count = inputs.numel() // mean.numel()
        of_bias = gradient.sum(_within_group(inputs), keepdim=True)
        of_weight = (gradient * centred).sum(_within_group(inputs), keepdim=True) * inverse
        of_inputs = (gradient - of_bias / count - centred * (of_weight * inverse / count)) * (inverse * weight)
        return of_inputs.to(inputs.dtype), of_weight.sum((0, 1)), of_bias.sum((0, 1)), None


def _within_group(grouped: Tensor) -> list[int]:
    return [1, *range(3, grouped.dim())]


def by_formula(inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Normalised:
    """For torch.compile, which fuses it with its neighbours."""
    per_channel, exact = (inputs.shape[1], *[1] * (inputs.dim() - 2)), _statistics_type(inputs)
    weight = inputs.new_ones(per_channel, dtype=exact) if weight is None else weight.view(per_channel)
    bias = inputs.new_zeros(per_channel, dtype=exact) if bias is None else bias.view(per_channel)
    outputs, mean, variance = _TextbookNorm.apply(inputs.unflatten(0, (groups, -1)), weight, bias, eps)
    count = inputs.numel() // mean.numel()
    return outputs.flatten(0, 1), torch.stack([mean.flatten(1), variance.flatten(1) * (count / (count - 1))], 1)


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


class Ghost(_BatchNorm):
    context: PassContext
    layer: int
    built_momentum: float
    kernel: Callable[..., Normalised] | None = None  # takes the place of the forms above

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            untracked = self.running_mean is None
            return functional.batch_norm(
                input, self.running_mean, self.running_var, self.weight, self.bias, untracked, 0.0, self.eps
            )
        outputs, statistics = self._form(input)(input, self.context.groups, self.weight, self.bias, self.eps)
        self.record(statistics)
        return outputs

    def _form(self, inputs: Tensor) -> Callable[..., Normalised]:
        if self.kernel:
            return self.kernel
        if torch.compiler.is_compiling():
            return by_formula
        return by_folding if inputs.is_cuda and self.context.groups > 1 else by_chunks

    def record(self, statistics: Tensor) -> None:
        if self.track_running_stats and self.running_mean is not None:
            self.context.statistics.append((self.layer, statistics))
            if self.momentum != self.built_momentum:
                self.context.momentum_changed = True


class _LocalNorm(nn.SyncBatchNorm):
    """A BN group lies on one rank, so there is nothing to synchronise."""

    forward = _BatchNorm.forward


def localise_sync_norm(model: nn.Module) -> None:
    """The layers stay instances of their classes, and a subclass's `super().forward` stays on its rank too."""
    for module in model.modules():
        kind = type(module)
        if kind is nn.SyncBatchNorm:
            module.__class__ = _LocalNorm
        elif isinstance(module, nn.SyncBatchNorm) and not isinstance(module, _LocalNorm):
            module.__class__ = type(kind.__name__, (kind, _LocalNorm), {})


def use_ghost_norm(model: nn.Module, context: PassContext) -> list[tuple[_BatchNorm, float]]:
    """Convert, in place, the BN layers that have torch's own forward and a moving average. Returns them, as
    `statistics` numbers them, with their momenta. Any other layer does what its code says."""
    layers = [
        (module, module.momentum)
        for module in model.modules()
        if isinstance(module, _BatchNorm) and type(module).forward is _BatchNorm.forward and module.momentum is not None
    ]
    for layer, (module, momentum) in enumerate(layers):
        mix_in(module, Ghost)
        vars(module).update(context=context, layer=layer, built_momentum=momentum)
    return layers
