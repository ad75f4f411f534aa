"""Max-pooling that keeps each maximum's place in one byte, and can stand between the two halves of BN.

A window is [kernel, stride, padding, output height, output width].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from largebatch.models.kernels import tiles
from largebatch.models.kernels.norm_kernels import load_affine, load_trend, store_parameter_gradients
from largebatch.models.kernels.tiles import Tiling, grouped, load_row, locate, tile_rows, ungrouped

MAX_KERNEL = 3  # the kernels unroll their loops over a window


def can_pool(layer: nn.Module) -> bool:
    if type(layer) is not nn.MaxPool2d or layer.dilation != 1 or layer.return_indices:
        return False
    kernel, stride, padding = layer.kernel_size, layer.stride, layer.padding
    return isinstance(kernel, int) and isinstance(stride, int) and isinstance(padding, int) and kernel <= MAX_KERNEL


def window_of(layer: Any, images: Tensor) -> list[int]:
    """For `images` of N x C x H x W, by the rule of torch.nn.MaxPool2d."""
    kernel, stride, padding = layer.kernel_size, layer.stride, layer.padding
    window = [kernel, stride, padding]
    for side in images.shape[2:]:
        count = (side + 2 * padding - kernel + (stride - 1 if layer.ceil_mode else 0)) // stride + 1
        last_starts_outside = (count - 1) * stride >= side + padding
        window.append(count - 1 if last_starts_outside else count)
    return window


@triton.jit
def _pixel(row, group, rows, TALL: tl.constexpr, BROAD: tl.constexpr):
    """The image, y and x of each row. The divisions are within the group, where 32 bits suffice."""
    own = (row - group * rows).to(tl.int32)
    return group * (rows // (TALL * BROAD)) + own // (TALL * BROAD), own // BROAD % TALL, own % BROAD


@triton.jit
def _clamp(position, COUNT: tl.constexpr):
    return tl.minimum(tl.maximum(position, 0), COUNT - 1)


@triton.jit(do_not_specialize=["rows", "parts", "turns"])
def _pick(
    inputs, signs, picked, places,
    TALL: tl.constexpr, BROAD: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
    OUT_TALL: tl.constexpr, OUT_BROAD: tl.constexpr,
    rows, channels, parts, turns, EXACT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The first value of each window that is largest once it is multiplied by its channel's sign."""
    group, part, first = locate(parts, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    if signs is not None:
        weight = load_row(signs, 0, lanes, channels)
        sign = (weight > 0).to(EXACT) - (weight < 0).to(EXACT)
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        image, out_y, out_x = _pixel(row, group, rows, OUT_TALL, OUT_BROAD)
        present = real_row & (lanes < channels)
        top, left = out_y * STRIDE - PADDING, out_x * STRIDE - PADDING
        for step in tl.static_range(KERNEL * KERNEL):
            # Beyond the edge a window sees the edge again, which saves a test of each value.
            y, x = _clamp(top + step // KERNEL, TALL), _clamp(left + step % KERNEL, BROAD)
            values = tl.load(inputs + ((image * TALL + y) * BROAD + x) * channels + lanes, present, 0.0).to(EXACT)
            keys, here = values, tl.broadcast_to((y - top) * KERNEL + x - left, (HEIGHT, WIDTH))
            if signs is not None:
                keys = values * sign
            if step == 0:
                best, winner, place = keys, values, here
            else:
                winner, place = tl.where(keys > best, values, winner), tl.where(keys > best, here, place)
                best = tl.maximum(best, keys, propagate_nan=tl.PropagateNan.ALL)
        winner = best if signs is None else tl.where(best == best, winner, best)  # a NaN wins, as in torch
        tl.store(picked + row * channels + lanes, winner.to(picked.dtype.element_ty), present)
        tl.store(places + row * channels + lanes, place.to(tl.uint8), present)


@triton.jit(do_not_specialize=["groups", "rows", "parts", "turns"])
def _spread(
    upstream, places, of_inputs, inputs, weight, moments, totals, of_weight, of_bias, groups,
    TALL: tl.constexpr, BROAD: tl.constexpr, KERNEL: tl.constexpr, STRIDE: tl.constexpr, PADDING: tl.constexpr,
    OUT_TALL: tl.constexpr, OUT_BROAD: tl.constexpr,
    rows, channels, parts, turns, EXACT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Each pixel gathers the gradients of the windows that picked it. With `moments`, it goes on back through BN."""
    group, part, first = locate(parts, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    if moments is not None:
        store_parameter_gradients(totals, of_bias, of_weight, groups, lanes, channels, WIDTH)
        mean, scale, _, inverse = load_affine(moments, weight, None, group, lanes, channels)
        level, slope = load_trend(totals, inverse, group, rows, lanes, channels)
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        image, y, x = _pixel(row, group, rows, TALL, BROAD)
        present = real_row & (lanes < channels)
        gradient = tl.zeros((HEIGHT, WIDTH), EXACT)
        for above in tl.static_range((KERNEL + STRIDE - 1) // STRIDE):
            for before in tl.static_range((KERNEL + STRIDE - 1) // STRIDE):
                out_y, out_x = (y + PADDING) // STRIDE - above, (x + PADDING) // STRIDE - before
                down, across = y + PADDING - out_y * STRIDE, x + PADDING - out_x * STRIDE
                exists = (out_y >= 0) & (out_y < OUT_TALL) & (out_x >= 0) & (out_x < OUT_BROAD)
                covers = present & exists & (down < KERNEL) & (across < KERNEL)
                at = ((image * OUT_TALL + out_y) * OUT_BROAD + out_x) * channels + lanes
                chosen = tl.load(places + at, covers, 0).to(tl.int32) == down * KERNEL + across
                gradient += tl.where(chosen, tl.load(upstream + at, covers, 0.0).to(EXACT), 0.0)
        if moments is not None:
            centred = tl.load(inputs + row * channels + lanes, present, 0.0).to(EXACT) - mean
            gradient = (gradient - level - centred * slope) * scale
        tl.store(of_inputs + row * channels + lanes, gradient.to(of_inputs.dtype.element_ty), present)


def _exact_type(values: Tensor) -> Any:
    return tl.float64 if values.dtype == torch.float64 else tl.float32


def empty_picks(inputs: Tensor, window: list[int]) -> tuple[Tensor, Tensor]:
    shape = (*inputs.shape[:2], *window[3:], inputs.shape[4])
    return inputs.new_empty(shape), inputs.new_empty(shape, dtype=torch.uint8)


def pick(inputs: Tensor, window: list[int], signs: Tensor | None, picked: Tensor, places: Tensor) -> None:
    tiling = Tiling(picked, tiles.POOLING)
    geometry = (*inputs.shape[2:4], *window)
    _pick[tiling.grid](inputs, signs, picked, places, *geometry, EXACT=_exact_type(inputs), **tiling.sizes)


def spread(
    upstream: Tensor, places: Tensor, window: list[int], of_inputs: Tensor, norm: tuple[Tensor | None, ...]
) -> None:
    """`norm` is BN's inputs, weight, moments and totals, and room for the gradients of its weight and bias."""
    tiling = Tiling(of_inputs, tiles.POOLING)
    arguments = (upstream, places, of_inputs, *norm, tiling.groups, *of_inputs.shape[2:4], *window)
    _spread[tiling.grid](*arguments, EXACT=_exact_type(upstream), **tiling.sizes)


@torch.library.custom_op("largebatch::max_pool", mutates_args=())
def _forward(inputs: Tensor, window: list[int]) -> tuple[Tensor, Tensor]:
    picked, places = empty_picks(inputs, window)
    pick(inputs, window, None, picked, places)
    return picked, places


def _empty_gradient(upstream: Tensor, places: Tensor, window: list[int], shape: list[int]) -> Tensor:
    return upstream.new_empty(shape)


@torch.library.custom_op("largebatch::max_pool_backward", mutates_args=())
def _backward(upstream: Tensor, places: Tensor, window: list[int], shape: list[int]) -> Tensor:
    of_inputs = _empty_gradient(upstream, places, window, shape)
    spread(upstream, places, window, of_inputs, (None,) * 6)
    return of_inputs


def _keep(ctx: Any, inputs: tuple[Tensor, list[int]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.set_materialize_grads(False)
    ctx.shape, ctx.window = list(inputs[0].shape), inputs[1]


def _gradients(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor, None]:
    return _backward(upstream.contiguous(), ctx.saved_tensors[0], ctx.window, ctx.shape), None


_forward.register_fake(empty_picks)
_backward.register_fake(_empty_gradient)
_forward.register_autograd(_gradients, setup_context=_keep)


def max_pool(images: Tensor, layer: nn.Module) -> Tensor:
    return ungrouped(_forward(grouped(images, len(images)), window_of(layer, images))[0])
