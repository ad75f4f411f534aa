"""Ghost BN together with what follows it: the residual add or max-pooling, and ReLU.

BN keeps or reverses the order of a channel's values, by the sign of its weight. So pooling can come first, and only
the values that it picks are normalised.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from largebatch.models.kernels import norm_kernels, pool, tiles
from largebatch.models.kernels.tiles import Tiling, blocks, grouped, ungrouped

TOTAL_VALUES = 4096  # that a program adds up at once
TOTAL_HEIGHTS = (32, 128, 512)  # few, since each is compiled


class Normalised(NamedTuple):
    """`outputs` and `twin` are the same memory. Where two layers read it and each takes its own, the backward pass
    gets their gradients apart, and adds them in a kernel that reads them anyway."""

    outputs: Tensor
    twin: Tensor
    statistics: Tensor  # groups x (mean, unbiased variance) x channels


def _totalling(tiling: Tiling) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the sizes of a kernel that adds up the parts of `tiling`."""
    height = next((height for height in TOTAL_HEIGHTS if height >= tiling.parts), TOTAL_HEIGHTS[-1])
    width = TOTAL_VALUES // height
    sizes = {"channels": tiling.channels, "parts": tiling.parts, "HEIGHT": height, "WIDTH": width}
    return (tiling.groups * blocks(tiling.channels, width),), sizes


def _empty_pairs(like: Tensor, count: int) -> Tensor:
    return like.new_empty((count, 2, like.shape[-1]), dtype=torch.promote_types(like.dtype, torch.float32))


def empty_masks(outputs: Tensor) -> Tensor:
    return outputs.new_empty((*outputs.shape[:-1], blocks(outputs.shape[-1], 8)), dtype=torch.uint8)


def given(tensor: Tensor) -> Tensor | None:
    """An operator cannot return None, and returns an empty tensor in its place."""
    return tensor if tensor.numel() else None


def _forward_results(
    inputs: Tensor, shortcut: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, relu: bool, window: list[int] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    picked, places = pool.empty_picks(inputs, window) if window else (inputs.new_empty(0), inputs.new_empty(0))
    outputs = torch.empty_like(picked if window else inputs)
    masks = empty_masks(outputs) if relu and shortcut is not None else inputs.new_empty(0)
    return outputs, _empty_pairs(inputs, len(inputs)), _empty_pairs(inputs, len(inputs)), masks, picked, places


@torch.library.custom_op("largebatch::ghost_norm", mutates_args=())
def _forward(
    inputs: Tensor, shortcut: Tensor | None, weight: Tensor | None, bias: Tensor | None,
    eps: float, relu: bool, window: list[int] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    results = _forward_results(inputs, shortcut, weight, bias, eps, relu, window)
    outputs, statistics, moments, masks, picked, places = results
    groups = len(inputs)

    tiling = Tiling(inputs, tiles.SUMMING)
    sums = _empty_pairs(inputs, groups * tiling.parts)
    norm_kernels.sum_inputs[tiling.grid](inputs, sums, **tiling.sizes)
    grid, sizes = _totalling(tiling)
    first_rows = inputs.view(groups, tiling.rows, -1)[:, 0]
    norm_kernels.total_inputs[grid](sums, first_rows, moments, statistics, tiling.rows, EPS=eps, **sizes)

    if window:
        pool.pick(inputs, window, weight, picked, places)
        inputs = picked
    tiling = Tiling(inputs, tiles.MAPPING)
    arguments = (inputs, shortcut, weight, bias, moments, outputs, given(masks), relu)
    norm_kernels.normalise[tiling.grid](*arguments, **tiling.sizes)
    return results


def _backward_results(
    upstream: Tensor, second_upstream: Tensor | None, inputs: Tensor, weight: Tensor | None, bias: Tensor | None,
    moments: Tensor, masks: Tensor, picked: Tensor, places: Tensor, relu: bool, window: list[int] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    keeps_joined = second_upstream is not None or masks.numel() or window
    joined = torch.empty_like(upstream) if keeps_joined else upstream.new_empty(0)
    parameters = 0 if weight is None and bias is None else inputs.shape[-1]
    return torch.empty_like(inputs), joined, moments.new_empty(parameters), moments.new_empty(parameters)


@torch.library.custom_op("largebatch::ghost_norm_backward", mutates_args=())
def _backward(
    upstream: Tensor, second_upstream: Tensor | None, inputs: Tensor, weight: Tensor | None, bias: Tensor | None,
    moments: Tensor, masks: Tensor, picked: Tensor, places: Tensor, relu: bool, window: list[int] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the inputs, of the values before ReLU (where they are kept), of the weight and of the bias."""
    results = _backward_results(
        upstream, second_upstream, inputs, weight, bias, moments, masks, picked, places, relu, window
    )
    of_inputs, joined = results[:2]
    of_weight, of_bias = map(given, results[2:])
    groups = len(moments)

    tiling = Tiling(upstream, tiles.SUMMING)
    sums, totals = _empty_pairs(inputs, groups * tiling.parts), _empty_pairs(inputs, groups)
    read = (upstream, second_upstream, given(masks), picked if window else inputs, weight, bias, moments)
    norm_kernels.sum_gradients[tiling.grid](*read, given(joined), sums, relu, **tiling.sizes)
    grid, sizes = _totalling(tiling)
    norm_kernels.total_gradients[grid](sums, totals, **sizes)

    if joined.numel():
        upstream, relu = joined, False
    if window:
        pool.spread(upstream, places, window, of_inputs, (inputs, weight, moments, totals, of_weight, of_bias))
    else:
        tiling = Tiling(inputs, tiles.MAPPING)
        arguments = (upstream, inputs, weight, bias, moments, totals, of_inputs, of_weight, of_bias, groups, relu)
        norm_kernels.input_gradients[tiling.grid](*arguments, **tiling.sizes)
    return results


_forward.register_fake(_forward_results)
_backward.register_fake(_backward_results)


def gradients_of_twins(first: Tensor | None, second: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Those that exist, contiguous, with None last."""
    present = [gradient.contiguous() for gradient in (first, second) if gradient is not None]
    return present[0], present[1] if len(present) > 1 else None


class _GhostNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, shortcut: Tensor | None, weight: Tensor | None, bias: Tensor | None,
        eps: float, relu: bool, window: list[int] | None,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        outputs, statistics, *kept = _forward(inputs, shortcut, weight, bias, eps, relu, window)
        ctx.save_for_backward(inputs, weight, bias, *kept)
        ctx.relu, ctx.window = relu, window
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return outputs, outputs.view_as(outputs), statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        upstream, second = gradients_of_twins(*gradients[:2])
        of_inputs, joined, of_weight, of_bias = _backward(upstream, second, *ctx.saved_tensors, ctx.relu, ctx.window)
        found = (of_inputs, joined if joined.numel() else upstream, of_weight, of_bias, None, None, None)
        return tuple(gradient if needed else None for gradient, needed in zip(found, ctx.needs_input_grad, strict=True))


@torch.compiler.allow_in_graph  # Dynamo refuses a function whose outputs share memory
def _apply(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    results: tuple[Tensor, Tensor, Tensor] = _GhostNorm.apply(*arguments)
    return results


def ghost_norm(
    inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float,
    relu: bool = False, shortcut: Tensor | None = None, window: list[int] | None = None,
) -> Normalised:  # fmt: skip
    """BN, then the sum with `shortcut` or the maximum over `window`, then ReLU. The outputs are channels-last."""
    added = None if shortcut is None else grouped(shortcut.to(inputs.dtype), groups)
    outputs, twin, statistics = _apply(grouped(inputs, groups), added, weight, bias, eps, relu, window)
    return Normalised(ungrouped(outputs), ungrouped(twin), statistics)
