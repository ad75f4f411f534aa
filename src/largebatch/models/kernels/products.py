"""The two matrix products of `expansion`, group by group, each with the elementwise steps beside it."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from largebatch.models.kernels.norm import empty_masks, given
from largebatch.models.kernels.tiles import apply_mask, blocks, load_row, locate, rectify, tile_rows


@dataclass(frozen=True)
class Blocking:
    height: int  # rows
    width: int  # channels
    depth: int  # the values that one step sums over, or the right factor's channels
    warps: int
    stages: int
    programs: int = 0  # that share a sum over rows

    def within(self, channels: int, depth: int) -> "Blocking":
        return replace(self, width=min(self.width, channels), depth=min(self.depth, depth))

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"HEIGHT": self.height, "WIDTH": self.width, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


# These fit Ampere's registers and shared memory.
OVER_ROWS = Blocking(height=64, width=64, depth=128, warps=4, stages=3, programs=264)
OVER_JOINED_ROWS = Blocking(height=32, width=64, depth=128, warps=4, stages=4, programs=264)
OVER_CHANNELS = Blocking(height=64, width=128, depth=64, warps=4, stages=3)
OVER_CHANNELS_WITH_SHORTCUT = Blocking(height=64, width=128, depth=64, warps=4, stages=3)


@triton.jit(do_not_specialize=["rows", "parts", "turns"])
def _sum_over_rows(
    left, second_left, masks, right, joined, products, sums, rows, channels, right_channels, parts, turns,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    exact = products.dtype.element_ty
    right_blocks = right_channels // DEPTH
    group, part, both = locate(parts, channels * right_blocks, WIDTH, LAST_FIRST=True)
    first, right_first = both // WIDTH // right_blocks * WIDTH, both // WIDTH % right_blocks * DEPTH
    lanes, right_lanes = first + tl.arange(0, WIDTH), right_first + tl.arange(0, DEPTH)
    product, total = tl.zeros((WIDTH, DEPTH), exact), tl.zeros((WIDTH, 16), exact)
    ones = tl.full((HEIGHT, 16), 1.0, exact).to(left.dtype.element_ty)  # tensor cores add up the rows too
    for turn in range(turns):
        row, real_row = tile_rows(group, part * turns + turn, rows, HEIGHT)
        at = row * channels + lanes[None, :]
        values = tl.load(left + at, real_row, 0.0)
        if second_left is not None:
            values = (values.to(exact) + tl.load(second_left + at, real_row, 0.0).to(exact)).to(values.dtype)
        if masks is not None:
            values = apply_mask(masks, values, row, real_row, first, channels, HEIGHT, WIDTH).to(values.dtype)
        if joined is not None:
            tl.store(joined + at, values, real_row & (right_first == 0))
        factors = tl.load(right + row * right_channels + right_lanes[None, :], real_row, 0.0)
        product = tl.dot(tl.trans(values), factors, product, input_precision="ieee", out_dtype=exact)
        total = tl.dot(tl.trans(values), ones, total, input_precision="ieee", out_dtype=exact)
    out = (group * parts + part) * channels + lanes
    tl.store(products + out[:, None] * right_channels + right_lanes[None, :], product)
    tl.store(sums + out, tl.sum(total, 1) / 16, right_first == 0)


@triton.jit
def _add_product(total, left, right, row, real_row, lanes, depth, channels, DEPTH: tl.constexpr):
    for done in range(0, depth, DEPTH):
        inner = done + tl.arange(0, DEPTH)
        values = tl.load(left + row * depth + inner[None, :], real_row, 0.0)
        factors = tl.load(right + inner[:, None] * channels + lanes)
        total = tl.dot(values, factors, total, input_precision="ieee", out_dtype=total.dtype)
    return total


@triton.jit
def _store_mask_by_product(masks, values, row, real_row, first, channels, WIDTH: tl.constexpr):
    """As `store_mask`. A product leaves neighbouring values in different threads, and another gathers them fastest."""
    BYTES: tl.constexpr = WIDTH // 8 if WIDTH > 128 else 16  # tensor cores take no fewer
    lane, byte = tl.arange(0, WIDTH)[:, None], tl.arange(0, BYTES)[None, :]
    place_values = tl.where(lane // 8 == byte, 1 << lane % 8, 0).to(tl.float16)
    packed = tl.dot((values > 0).to(tl.float16), place_values)
    at = masks + row * (channels // 8) + first // 8 + byte
    tl.store(at, packed.to(tl.int32).to(tl.uint8), real_row & (byte < WIDTH // 8))


@triton.jit(do_not_specialize=["rows", "parts"])
def _sum_over_channels(
    left, right, second_left, second_right, scales, shifts, shortcut, outputs, masks,
    rows, channels, depth, right_stride, parts, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    exact = shifts.dtype.element_ty
    group, part, first = locate(parts, channels, WIDTH)
    lanes = first + tl.arange(0, WIDTH)[None, :]
    row, real_row = tile_rows(group, part, rows, HEIGHT)
    at = row * channels + lanes
    if shortcut is not None:  # asked for first, to arrive during the product
        added = tl.load(shortcut + at, real_row, 0.0)
    values = tl.zeros((HEIGHT, WIDTH), exact)
    values = _add_product(values, left, right + group * right_stride, row, real_row, lanes, depth, channels, DEPTH)
    if second_left is not None:
        square = second_right + group * channels * channels
        values = _add_product(values, second_left, square, row, real_row, lanes, channels, channels, DEPTH)
    if scales is not None:
        values *= load_row(scales, group, lanes, channels)
    values += load_row(shifts, group, lanes, channels)
    if shortcut is not None:
        values = rectify(values + added.to(exact))
    rounded = values.to(outputs.dtype.element_ty)
    tl.store(outputs + at, rounded, real_row)
    if masks is not None:
        _store_mask_by_product(masks, rounded, row, real_row, first, channels, WIDTH)


def _over_rows_plan(left: Tensor, right: Tensor, joins: bool) -> tuple[Blocking, int, int]:
    """The blocking, the parts of a group's rows, and the programs for each part of each group."""
    (groups, rows, channels), depth = left.shape, right.shape[2]
    blocking = (OVER_JOINED_ROWS if joins else OVER_ROWS).within(channels, depth)
    programs = (channels // blocking.width) * (depth // blocking.depth)
    return blocking, min(max(1, blocking.programs // (groups * programs)), blocks(rows, blocking.height)), programs


def _over_rows_results(
    left: Tensor, second_left: Tensor | None, masks: Tensor | None, right: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    joins = second_left is not None or masks is not None
    shape = (len(left), _over_rows_plan(left, right, joins)[1], left.shape[2])
    exact = torch.promote_types(left.dtype, torch.float32)
    joined = torch.empty_like(left) if joins else left.new_empty(0)
    return left.new_empty((*shape, right.shape[2]), dtype=exact), left.new_empty(shape, dtype=exact), joined


@torch.library.custom_op("largebatch::sum_over_rows", mutates_args=())
def sum_over_rows(
    left: Tensor, second_left: Tensor | None, masks: Tensor | None, right: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """With L = (left + second_left) * masks: LᵀR and the sums of L's rows, both in parts, and L if it is not `left`.

    Factors are groups x rows x channels, and the parts are the second dimension of their results.
    """
    products, sums, joined = _over_rows_results(left, second_left, masks, right)
    groups, rows, channels = left.shape
    blocking, parts, programs = _over_rows_plan(left, right, joined.numel() > 0)
    counts = (rows, channels, right.shape[2], parts, blocks(rows, parts * blocking.height))
    tensors = (left, second_left, masks, right, given(joined), products, sums)
    _sum_over_rows[(groups * parts * programs,)](*tensors, *counts, **blocking.sizes)
    return products, sums, joined


def _over_channels_results(
    left: Tensor, right: Tensor, second_left: Tensor | None, second_right: Tensor | None,
    scales: Tensor | None, shifts: Tensor, shortcut: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outputs = left.new_empty((*left.shape[:2], right.shape[-1]))
    return outputs, left.new_empty(0) if shortcut is None else empty_masks(outputs)


@torch.library.custom_op("largebatch::sum_over_channels", mutates_args=())
def sum_over_channels(
    left: Tensor, right: Tensor, second_left: Tensor | None, second_right: Tensor | None,
    scales: Tensor | None, shifts: Tensor, shortcut: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """(left @ right + second_left @ second_right) * scales + shifts. With a shortcut: ReLU of their sum, and its mask.

    `right` may be one matrix for all groups. `second_right` is square.
    """
    outputs, masks = _over_channels_results(left, right, second_left, second_right, scales, shifts, shortcut)
    (groups, rows, channels), depth = outputs.shape, left.shape[2]
    blocking = OVER_CHANNELS if shortcut is None else OVER_CHANNELS_WITH_SHORTCUT
    blocking = blocking.within(channels, min(depth, channels))
    parts = blocks(rows, blocking.height)
    tensors = (left, right, second_left, second_right, scales, shifts, shortcut, outputs, given(masks))
    counts = (rows, channels, depth, depth * channels if right.dim() == 3 else 0, parts)
    _sum_over_channels[(groups * parts * (channels // blocking.width),)](*tensors, *counts, **blocking.sizes)
    return outputs, masks


sum_over_rows.register_fake(_over_rows_results)
sum_over_channels.register_fake(_over_channels_results)
