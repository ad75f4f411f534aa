"""The kernels of ghost BN. Each way has three: sums over parts of a group, their total, and the result.

`moments` is groups x 2 x channels: the mean, and the inverse deviation. An argument that is None leaves its step out.
"""

import triton
import triton.language as tl

from largebatch.models.kernels.tiles import apply_mask, load_row, locate, rectify, store_mask, store_pair, tile_rows


@triton.jit
def load_affine(moments, weight, bias, group, lanes, channels):
    """The terms of (x - mean) * scale + shift, and the inverse deviation."""
    mean = load_row(moments, 2 * group, lanes, channels)
    inverse = load_row(moments, 2 * group + 1, lanes, channels)
    scale, shift = inverse, tl.zeros_like(inverse)
    if weight is not None:
        scale = inverse * load_row(weight, 0, lanes, channels)
    if bias is not None:
        shift = load_row(bias, 0, lanes, channels)
    return mean, scale, shift, inverse


@triton.jit
def add_up(pairs, start, count, lanes, channels, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """The sum of `count` pairs of rows, from the pair `start` on."""
    first = tl.zeros((HEIGHT, WIDTH), pairs.dtype.element_ty)
    second = tl.zeros((HEIGHT, WIDTH), pairs.dtype.element_ty)
    for done in range(0, count, HEIGHT):
        own = done + tl.arange(0, HEIGHT)[:, None]
        at, present = pairs + 2 * (start + own) * channels + lanes, (own < count) & (lanes < channels)
        first += tl.load(at, present, 0.0)
        second += tl.load(at + channels, present, 0.0)
    return tl.sum(first, 0)[None, :], tl.sum(second, 0)[None, :]


@triton.jit(do_not_specialize=["rows", "parts", "turns"])
def sum_inputs(inputs, sums, rows, channels, parts, turns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """Sums about the group's first row, so that a large mean does not cancel the variance."""
    exact = sums.dtype.element_ty
    group, part, first = locate(parts, channels, WIDTH, LAST_FIRST=True)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    origin = load_row(inputs, group * rows, lanes, channels)
    total, squares = tl.zeros((HEIGHT, WIDTH), exact), tl.zeros((HEIGHT, WIDTH), exact)
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        present = real_row & (lanes < channels)
        values = tl.load(inputs + row * channels + lanes, present, origin).to(exact) - origin.to(exact)
        total += values
        squares += values * values
    store_pair(sums, group * parts + part, tl.sum(total, 0)[None, :], tl.sum(squares, 0)[None, :], lanes, channels)


@triton.jit(do_not_specialize=["rows", "parts"])
def total_inputs(
    sums, origins, moments, statistics, rows, channels, parts,
    EPS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """`origins` holds each group's first row. `statistics` gets the mean and the unbiased variance."""
    group, _, first = locate(1, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    total, squares = add_up(sums, group * parts, parts, lanes, channels, HEIGHT, WIDTH)
    offset = total / rows
    mean = load_row(origins, group * rows, lanes, channels).to(offset.dtype) + offset
    variance = tl.abs(squares / rows - offset * offset)
    store_pair(moments, group, mean, 1 / tl.sqrt(variance + EPS), lanes, channels)
    store_pair(statistics, group, mean, variance * rows / (rows - 1), lanes, channels)


@triton.jit(do_not_specialize=["rows", "parts", "turns"])
def normalise(
    inputs, shortcut, weight, bias, moments, outputs, masks, RELU: tl.constexpr,
    rows, channels, parts, turns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    exact = moments.dtype.element_ty
    group, part, first = locate(parts, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    mean, scale, shift, _ = load_affine(moments, weight, bias, group, lanes, channels)
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        at, present = row * channels + lanes, real_row & (lanes < channels)
        values = (tl.load(inputs + at, present, 0.0).to(exact) - mean) * scale + shift
        if shortcut is not None:
            values += tl.load(shortcut + at, present, 0.0).to(exact)
        if masks is not None:
            store_mask(masks, values, row, real_row, first, channels, HEIGHT, WIDTH)
        if RELU:
            values = rectify(values)
        tl.store(outputs + at, values.to(outputs.dtype.element_ty), present)


@triton.jit(do_not_specialize=["rows", "parts", "turns"])
def sum_gradients(
    upstream, second_upstream, masks, inputs, weight, bias, moments, joined, sums, RELU: tl.constexpr,
    rows, channels, parts, turns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Takes the gradient back through ReLU, leaves it in `joined`, and sums it for the bias and the weight."""
    exact = sums.dtype.element_ty
    group, part, first = locate(parts, channels, WIDTH, LAST_FIRST=True)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    mean, scale, shift, inverse = load_affine(moments, weight, bias, group, lanes, channels)
    total, products = tl.zeros((HEIGHT, WIDTH), exact), tl.zeros((HEIGHT, WIDTH), exact)
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        at, present = row * channels + lanes, real_row & (lanes < channels)
        gradient = tl.load(upstream + at, present, 0.0).to(exact)
        centred = tl.load(inputs + at, present, 0.0).to(exact) - mean
        if second_upstream is not None:
            gradient += tl.load(second_upstream + at, present, 0.0).to(exact)
        if masks is not None:
            gradient = apply_mask(masks, gradient, row, real_row, first, channels, HEIGHT, WIDTH)
        elif RELU:  # computing the output again is cheaper than reading it
            gradient = tl.where(centred * scale + shift > 0, gradient, 0.0)
        if joined is not None:
            tl.store(joined + at, gradient.to(joined.dtype.element_ty), present)
        total += gradient
        products += gradient * centred
    of_bias, of_weight = tl.sum(total, 0)[None, :], tl.sum(products, 0)[None, :] * inverse
    store_pair(sums, group * parts + part, of_bias, of_weight, lanes, channels)


@triton.jit(do_not_specialize=["parts"])
def total_gradients(sums, totals, channels, parts, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    group, _, first = locate(1, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    of_bias, of_weight = add_up(sums, group * parts, parts, lanes, channels, HEIGHT, WIDTH)
    store_pair(totals, group, of_bias, of_weight, lanes, channels)


@triton.jit
def load_trend(totals, inverse, group, rows, lanes, channels):
    """The line, level + slope * (x - mean), that BN takes out of the gradient."""
    level = load_row(totals, 2 * group, lanes, channels) / rows
    return level, load_row(totals, 2 * group + 1, lanes, channels) * inverse / rows


@triton.jit
def store_parameter_gradients(totals, of_bias, of_weight, groups, lanes, channels, WIDTH: tl.constexpr):
    """The first programs of the last kernel do this on the side, which saves a launch."""
    if of_bias is not None:  # noqa: SIM102 (decided as the kernel is compiled)
        if tl.program_id(0) < tl.cdiv(channels, WIDTH):
            bias_total, weight_total = add_up(totals, 0, groups, lanes, channels, 8, WIDTH)
            tl.store(of_bias + lanes, bias_total, lanes < channels)
            tl.store(of_weight + lanes, weight_total, lanes < channels)


@triton.jit(do_not_specialize=["groups", "rows", "parts", "turns"])
def input_gradients(
    upstream, inputs, weight, bias, moments, totals, of_inputs, of_weight, of_bias, groups, RELU: tl.constexpr,
    rows, channels, parts, turns, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    exact = moments.dtype.element_ty
    group, part, first = locate(parts, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    store_parameter_gradients(totals, of_bias, of_weight, groups, lanes, channels, WIDTH)
    mean, scale, shift, inverse = load_affine(moments, weight, bias, group, lanes, channels)
    level, slope = load_trend(totals, inverse, group, rows, lanes, channels)
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        at, present = row * channels + lanes, real_row & (lanes < channels)
        gradient = tl.load(upstream + at, present, 0.0).to(exact)
        centred = tl.load(inputs + at, present, 0.0).to(exact) - mean
        if RELU:
            gradient = tl.where(centred * scale + shift > 0, gradient, 0.0)
        tl.store(of_inputs + at, ((gradient - level - centred * slope) * scale).to(of_inputs.dtype.element_ty), present)
