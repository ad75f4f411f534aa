"""How the kernels divide groups x rows x channels among their programs, and the steps that they share."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

TILE_VALUES = 2048
MAX_WIDTH = 64
MIN_PROGRAMS = 512  # several for each multiprocessor, before a program takes a second tile
SUMMING_TURNS = 32  # tiles for a program that leaves a sum, so that there are few sums to add up
MAPPING_TURNS = 2  # and for one that does not


@dataclass(frozen=True)
class Tiling:
    """A program takes `turns` tiles of height x width values, one below the other. They are a part of one group."""

    groups: int
    rows: int  # in a group
    channels: int
    max_turns: int

    @classmethod
    def for_summing(cls, values: Tensor) -> "Tiling":
        return cls(len(values), values.shape[1:-1].numel(), values.shape[-1], SUMMING_TURNS)

    @classmethod
    def for_mapping(cls, values: Tensor) -> "Tiling":
        return cls(len(values), values.shape[1:-1].numel(), values.shape[-1], MAPPING_TURNS)

    @property
    def width(self) -> int:
        return min(MAX_WIDTH, max(8, power_of_two_from(self.channels)))

    @property
    def height(self) -> int:
        return TILE_VALUES // self.width

    @property
    def turns(self) -> int:
        tiles = self.groups * blocks(self.rows, self.height) * blocks(self.channels, self.width)
        return max(1, min(self.max_turns, tiles // MIN_PROGRAMS, blocks(self.rows, self.height)))

    @property
    def parts(self) -> int:
        return blocks(self.rows, self.turns * self.height)

    @property
    def grid(self) -> tuple[int]:
        return (self.groups * self.parts * blocks(self.channels, self.width),)

    @property
    def sizes(self) -> dict[str, int]:
        """The last arguments of every tiled kernel."""
        counts = {"rows": self.rows, "channels": self.channels, "parts": self.parts, "turns": self.turns}
        return counts | {"HEIGHT": self.height, "WIDTH": self.width}


def grouped(values: Tensor, groups: int) -> Tensor:
    """From torch's N x C x H x W to groups x images x H x W x C, which for channels-last is a view.

    The groups are split off first, because Inductor takes any four dimensions for N x C x H x W and transposes them.
    """
    return values.unflatten(0, (groups, -1)).movedim(2, -1).contiguous()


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
