"""How the kernels divide groups x rows x channels among their programs, and the steps that they share."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor


@dataclass(frozen=True)
class TileShape:
    values: int
    warps: int
    max_width: int
    max_turns: int
    min_programs: int  # before a program takes a second tile


# A program that leaves a sum takes many tiles, so that few are left.
SUMMING = TileShape(values=2048, warps=4, max_width=64, max_turns=32, min_programs=512)
MAPPING = TileShape(values=2048, warps=4, max_width=64, max_turns=2, min_programs=512)
POOLING = TileShape(values=1024, warps=4, max_width=64, max_turns=2, min_programs=512)


class Tiling:
    """A program takes `turns` tiles of height x width values, one below the other. They are a part of one group."""

    def __init__(self, values: Tensor, shape: TileShape) -> None:
        self.groups, self.rows, self.channels = len(values), values.shape[1:-1].numel(), values.shape[-1]
        width = min(shape.max_width, max(8, power_of_two_from(self.channels)))
        height = shape.values // width
        columns, tiles_down = blocks(self.channels, width), blocks(self.rows, height)
        turns = max(1, min(shape.max_turns, tiles_down, self.groups * tiles_down * columns // shape.min_programs))
        self.parts = blocks(tiles_down, turns)
        self.grid = (self.groups * self.parts * columns,)
        # The last arguments of every tiled kernel.
        self.sizes = {"rows": self.rows, "channels": self.channels, "parts": self.parts, "turns": turns}
        self.sizes |= {"HEIGHT": height, "WIDTH": width, "num_warps": shape.warps}


def grouped(values: Tensor, groups: int) -> Tensor:
    """From torch's N x C x H x W to groups x images x H x W x C, which for channels-last is a view.

    The groups are split off first, because Inductor takes any four dimensions for N x C x H x W and transposes them.
    """
    split: Tensor = values.unflatten(0, (groups, -1))
    return split.movedim(2, -1).contiguous()


def ungrouped(values: Tensor) -> Tensor:
    return values.movedim(-1, 2).flatten(0, 1)


def blocks(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


@triton.jit
def locate(parts, channels, WIDTH: tl.constexpr, LAST_FIRST: tl.constexpr = False):
    """This program's group, part and first channel.

    The end of a tensor that was just written is still in the cache, so its first reader goes LAST_FIRST.
    """
    program = tl.program_id(0)
    if LAST_FIRST:
        program = tl.num_programs(0) - 1 - program
    columns = tl.cdiv(channels, WIDTH)
    return (program // columns // parts).to(tl.int64), program // columns % parts, program % columns * WIDTH


@triton.jit
def tile_rows(group, tile, rows, HEIGHT: tl.constexpr):
    """As columns: the rows of a group's `tile`, counted over all groups, and which of them exist."""
    own = tile * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    return group * rows + own, own < rows


@triton.jit
def load_row(values, row, lanes, channels):
    return tl.load(values + row * channels + lanes, lanes < channels, 0.0)


@triton.jit
def store_pair(pairs, index, first, second, lanes, channels):
    """Into a tensor of anything x 2 x channels."""
    tl.store(pairs + 2 * index * channels + lanes, first, lanes < channels)
    tl.store(pairs + (2 * index + 1) * channels + lanes, second, lanes < channels)


@triton.jit
def rectify(values):
    return tl.where(values < 0, 0.0, values)  # a NaN must stay, for divergence to be seen


@triton.jit
def _mask_bytes(masks, row, real_row, first, channels, WIDTH: tl.constexpr):
    per_row = tl.cdiv(channels, 8)
    own = first // 8 + tl.arange(0, WIDTH // 8)[None, :]
    return masks + row * per_row + own, real_row & (own < per_row)


@triton.jit
def store_mask(masks, values, row, real_row, first, channels, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    """One bit for each value of a tile: whether it is above zero."""
    bits = tl.reshape((values > 0).to(tl.int32), (HEIGHT, WIDTH // 8, 8)) << tl.arange(0, 8)[None, None, :]
    at, present = _mask_bytes(masks, row, real_row, first, channels, WIDTH)
    tl.store(at, tl.sum(bits, 2).to(tl.uint8), present)


@triton.jit
def apply_mask(masks, values, row, real_row, first, channels, HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    at, present = _mask_bytes(masks, row, real_row, first, channels, WIDTH)
    bits = tl.load(at, present, 0).to(tl.int32)[:, :, None] >> tl.arange(0, 8)[None, None, :]
    return tl.where(tl.reshape(bits & 1, (HEIGHT, WIDTH)) != 0, values, 0.0)
