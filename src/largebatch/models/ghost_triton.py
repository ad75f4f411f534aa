"""Ghost BN, the residual add and ReLU as Triton kernels: two forward and two backward.

The input is groups x ROWS x CHANNELS. A program takes one of a group's PARTS of rows, for WIDTH channels. The first
kernel of a pair leaves two sums for each part, and every program of the second adds those up for itself. So there
are no atomics, and the result is repeatable.
"""

# Triton has no types, and reads the annotations of a kernel's arguments as its own.
# mypy: disable-error-code="import-untyped, no-untyped-def, untyped-decorator"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 1024  # several for each multiprocessor
BLOCK_VALUES, MAX_WIDTH, MAX_PARTS = 2048, 64, 128


@triton.jit
def _channels(CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    channels = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    return channels, channels < CHANNELS


@triton.jit
def _block(turn, ROWS: tl.constexpr, CHANNELS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The offsets of the values that this program takes in `turn`, and which of them exist."""
    channels, real = _channels(CHANNELS, WIDTH)
    rows = (turn * tl.num_programs(1) + tl.program_id(1)) * HEIGHT + tl.arange(0, HEIGHT)
    starts = (tl.program_id(2).to(tl.int64) * ROWS + rows) * CHANNELS
    return starts[:, None] + channels[None, :], (rows < ROWS)[:, None] & real[None, :]


@triton.jit
def _store_pair(pairs, index, first, second, wanted, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    channels, real = _channels(CHANNELS, WIDTH)
    tl.store(pairs + 2 * index * CHANNELS + channels, first, real & wanted)
    tl.store(pairs + (2 * index + 1) * CHANNELS + channels, second, real & wanted)


@triton.jit
def _store_sums(sums, first, second, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    part = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    _store_pair(sums, part, tl.sum(first, 0), tl.sum(second, 0), True, CHANNELS, WIDTH)


@triton.jit
def _means(sums, ROWS: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    channels, real = _channels(CHANNELS, WIDTH)
    parts = tl.program_id(2) * PARTS + tl.arange(0, PARTS)
    first = sums + 2 * parts[:, None] * CHANNELS + channels[None, :]
    one, other = tl.load(first, real[None, :], 0.0), tl.load(first + CHANNELS, real[None, :], 0.0)
    return tl.sum(one, 0) / ROWS, tl.sum(other, 0) / ROWS


@triton.jit
def _row(values, index, CHANNELS: tl.constexpr, WIDTH: tl.constexpr):
    channels, real = _channels(CHANNELS, WIDTH)
    return tl.load(values + index * CHANNELS + channels, real, 0.0)


@triton.jit
def _sum_inputs(
    inputs, sums,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, TURNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Sums about the group's first row, so that a large mean does not cancel the variance."""
    exact = sums.dtype.element_ty
    origin = _row(inputs, tl.program_id(2).to(tl.int64) * ROWS, CHANNELS, WIDTH).to(exact)
    total, squares = tl.zeros((HEIGHT, WIDTH), exact), tl.zeros((HEIGHT, WIDTH), exact)
    for turn in range(TURNS):
        at, present = _block(turn, ROWS, CHANNELS, HEIGHT, WIDTH)
        values = tl.where(present, tl.load(inputs + at, present, 0.0).to(exact) - origin[None, :], 0.0)
        total += values
        squares += values * values
    _store_sums(sums, total, squares, CHANNELS, WIDTH)


@triton.jit
def _normalise(
    inputs, shortcut, weight, bias, sums, moments, outputs,
    EPS: tl.constexpr, ADD: tl.constexpr, RELU: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, TURNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    exact = sums.dtype.element_ty
    offset, square = _means(sums, ROWS, CHANNELS, PARTS, WIDTH)
    mean = _row(inputs, tl.program_id(2).to(tl.int64) * ROWS, CHANNELS, WIDTH).to(exact) + offset
    variance = tl.abs(square - offset * offset)
    _store_pair(moments, tl.program_id(2), mean, variance, tl.program_id(1) == 0, CHANNELS, WIDTH)
    scale, shift = _row(weight, 0, CHANNELS, WIDTH) / tl.sqrt(variance + EPS), _row(bias, 0, CHANNELS, WIDTH)
    for turn in range(TURNS):
        at, present = _block(turn, ROWS, CHANNELS, HEIGHT, WIDTH)
        values = (tl.load(inputs + at, present, 0.0).to(exact) - mean[None, :]) * scale[None, :] + shift[None, :]
        if ADD:
            values += tl.load(shortcut + at, present, 0.0).to(exact)
        if RELU:
            values = tl.where(values < 0, 0.0, values)  # a NaN must stay, for divergence to be seen
        tl.store(outputs + at, values.to(outputs.dtype.element_ty), present)


@triton.jit
def _differentiate(
    upstream, inputs, outputs, weight, bias, moments, sums, results,
    SUMMING: tl.constexpr, EPS: tl.constexpr, ADD: tl.constexpr, RELU: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, TURNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Both backward kernels. With ADD, the first leaves the shortcut's gradient, and the second starts from that."""
    exact = sums.dtype.element_ty
    mean = _row(moments, 2 * tl.program_id(2), CHANNELS, WIDTH)
    deviation = tl.sqrt(_row(moments, 2 * tl.program_id(2) + 1, CHANNELS, WIDTH) + EPS)
    scale, shift = _row(weight, 0, CHANNELS, WIDTH) / deviation, _row(bias, 0, CHANNELS, WIDTH)
    if SUMMING:
        total, products = tl.zeros((HEIGHT, WIDTH), exact), tl.zeros((HEIGHT, WIDTH), exact)
    else:
        level, slope = _means(sums, ROWS, CHANNELS, PARTS, WIDTH)
        slope = slope / deviation
    for turn in range(TURNS):
        at, present = _block(turn, ROWS, CHANNELS, HEIGHT, WIDTH)
        gradient = tl.load(upstream + at, present, 0.0).to(exact)
        centred = tl.load(inputs + at, present, 0.0).to(exact) - mean[None, :]
        if RELU and not ADD:  # computing the output again is cheaper than reading it
            gradient = tl.where(centred * scale[None, :] + shift[None, :] > 0, gradient, 0.0)
        if SUMMING:
            if ADD:
                if RELU:
                    gradient = tl.where(tl.load(outputs + at, present, 0.0).to(exact) > 0, gradient, 0.0)
                tl.store(results + at, gradient.to(results.dtype.element_ty), present)
            total += gradient
            products += gradient * centred
        else:
            gradient = (gradient - level[None, :] - centred * slope[None, :]) * scale[None, :]
            tl.store(results + at, gradient.to(results.dtype.element_ty), present)
    if SUMMING:
        _store_sums(sums, total, products / deviation[None, :], CHANNELS, WIDTH)


def _tiling(inputs: Tensor) -> tuple[tuple[int, int, int], dict[str, int]]:
    """The grid, and the sizes that every kernel takes."""
    groups, rows, channels = inputs.shape
    width = min(MAX_WIDTH, triton.next_power_of_2(channels))
    height, columns = BLOCK_VALUES // width, triton.cdiv(channels, width)
    wanted = min(MAX_PARTS, triton.cdiv(PROGRAMS, groups * columns), triton.cdiv(rows, 4 * height))
    parts = triton.next_power_of_2(wanted)
    turns = triton.cdiv(rows, parts * height)
    sizes = {"ROWS": rows, "CHANNELS": channels, "TURNS": turns, "HEIGHT": height, "WIDTH": width}
    return (columns, parts, groups), sizes


def _forward_results(inputs: Tensor, shortcut: Tensor | None, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs.new_empty(inputs.shape), weight.new_empty((len(inputs), 2, len(weight)))


@torch.library.custom_op("largebatch::ghost_norm", mutates_args=())
def _forward(
    inputs: Tensor, shortcut: Tensor | None, weight: Tensor, bias: Tensor, eps: float, relu: bool
) -> tuple[Tensor, Tensor]:
    """The outputs, and each group's mean and biased variance."""
    inputs, (grid, sizes) = inputs.contiguous(), _tiling(inputs)
    outputs, moments = _forward_results(inputs, shortcut, weight)
    sums = weight.new_empty((len(inputs) * grid[1], 2, len(weight)))
    _sum_inputs[grid](inputs, sums, **sizes)
    added = inputs if shortcut is None else shortcut.contiguous()
    flags = eps, shortcut is not None, relu, grid[1]
    _normalise[grid](inputs, added, weight, bias, sums, moments, outputs, *flags, **sizes)
    return outputs, moments


def _backward_results(
    upstream: Tensor, inputs: Tensor, outputs: Tensor | None, weight: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    of_shortcut = inputs.new_empty((0,) if outputs is None else inputs.shape)
    sums = weight.new_empty((len(inputs) * _tiling(inputs)[0][1], 2, len(weight)))
    return inputs.new_empty(inputs.shape), of_shortcut, sums


@torch.library.custom_op("largebatch::ghost_norm_backward", mutates_args=())
def _backward(
    upstream: Tensor, inputs: Tensor, outputs: Tensor | None, weight: Tensor, bias: Tensor, moments: Tensor,
    eps: float, relu: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of the inputs and the shortcut, and the parts of those of the bias and the weight.

    `outputs` is given only if a shortcut was added.
    """
    upstream, inputs, (grid, sizes) = upstream.contiguous(), inputs.contiguous(), _tiling(inputs)
    of_inputs, of_shortcut, sums = _backward_results(upstream, inputs, outputs, weight)
    add = outputs is not None
    shared = inputs, inputs if outputs is None else outputs, weight, bias, moments, sums
    flags = eps, add, relu, grid[1]
    _differentiate[grid](upstream, *shared, of_shortcut if add else of_inputs, True, *flags, **sizes)
    _differentiate[grid](of_shortcut if add else upstream, *shared, of_inputs, False, *flags, **sizes)
    return of_inputs, of_shortcut, sums


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    values, shortcut, weight, bias, *ctx.flags = inputs
    ctx.save_for_backward(values, None if shortcut is None else output[0], weight, bias, output[1])
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    of_inputs, of_shortcut, sums = _backward(upstream, *saved, *ctx.flags)
    of_bias, of_weight = sums.sum(0)
    return of_inputs, None if saved[1] is None else of_shortcut, of_weight, of_bias, None, None


_forward.register_fake(_forward_results)
_backward.register_fake(_backward_results)
_forward.register_autograd(_gradients, setup_context=_keep)


def by_triton(
    inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float,
    shortcut: Tensor | None = None, relu: bool = False,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    last = inputs.movedim(1, -1)
    grouped = last.reshape(groups, -1, inputs.shape[1])
    if weight is None:
        weight = inputs.new_ones(inputs.shape[1], dtype=torch.promote_types(inputs.dtype, torch.float32))
    added = None if shortcut is None else shortcut.movedim(1, -1).reshape(grouped.shape).to(inputs.dtype)
    outputs, moments = _forward(grouped, added, weight, torch.zeros_like(weight) if bias is None else bias, eps, relu)
    mean, variance = moments.unbind(1)
    count = grouped.shape[1]
    outputs = outputs.view(last.shape).movedim(-1, 1)
    statistics = torch.stack([mean, variance * (count / (count - 1))], 1)
    return outputs.contiguous() if inputs.is_contiguous() else outputs, statistics
