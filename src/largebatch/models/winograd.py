"""The 3x3 convolution by minimal filtering, F(4x4, 3x3) (Lavin and Gray 2016): a quarter of the multiplications.

A tile of 4x4 outputs is A' [(G w G') * (B' x B)] A. Summed over the channels, the middle term is 36 matrix products.
Images are N x H x W x C here, and the stride and the padding are 1.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

TILE, SPAN = 4, 6
POINTS = (0.0, 2 / 3, -2 / 3, 1.5, -1.5)  # and infinity. They round less than the customary 0, 1, -1, 2, -2.
CHUNK_PIXELS = 2048  # for each thread. So many are transformed at once, and their tiles stay in the cache.


@cache
def _transforms(dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """A, G and B' for flattened tiles. Toom-Cook: A and G evaluate a polynomial at the points, and B interpolates."""

    def evaluation(terms: int) -> Tensor:
        rows = [[point**power for power in range(terms)] for point in POINTS]
        return torch.tensor([*rows, [0.0] * (terms - 1) + [1.0]], dtype=torch.float64)

    a, g, b = evaluation(TILE), evaluation(3), evaluation(SPAN).inverse().T.contiguous()
    return torch.kron(a, a).to(dtype), torch.kron(g, g).to(dtype), torch.kron(b, b).to(dtype)


def _each(transform: Tensor, squares: Tensor) -> Tensor:
    return torch.bmm(transform.expand(len(squares), -1, -1), squares)


def _filters(weight: Tensor, transform: Tensor) -> Tensor:
    """36 x outputs x inputs."""
    return _each(transform, weight.flatten(2).mT).transpose(0, 1)


def _tiles(images: Tensor, side: int, transform: Tensor) -> Tensor:
    """36 x tiles x C, from the squares of `side` that are centred on the tiles."""
    _, height, width, channels = images.shape
    rim = (side - TILE) // 2
    padding = (0, 0, rim, rim + -width % TILE, rim, rim + -height % TILE)
    padded = functional.pad(images, padding) if any(padding) else images
    squares = padded.unfold(1, side, TILE).unfold(2, side, TILE).movedim(3, -1)
    return _each(transform, squares.reshape(-1, side * side, channels)).transpose(0, 1)


def _untile(products: Tensor, transform: Tensor, into: Tensor) -> None:
    count, height, width, channels = into.shape
    rows, columns = -(-height // TILE), -(-width // TILE)
    squares = _each(transform.T, products.transpose(0, 1)).view(count, rows, columns, TILE, TILE, channels)
    squares = squares.transpose(2, 3)
    if height % TILE or width % TILE:
        into.copy_(squares.reshape(count, rows * TILE, columns * TILE, channels)[:, :height, :width])
    else:
        into.view(squares.shape).copy_(squares)


def in_chunks(*batches: Tensor) -> Iterator[tuple[Tensor, ...]]:
    count = -(-batches[0].shape[:3].numel() // (CHUNK_PIXELS * torch.get_num_threads()))
    return zip(*(batch.chunk(count) for batch in batches), strict=True)


class Winograd(torch.autograd.Function):
    """The images' gradient is the same convolution with mirrored filters, whose own gradient shares its tiles."""

    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(images, weight)
        a, g, b = _transforms(images.dtype)
        filters, outputs = _filters(weight, g).mT, images.new_empty((*images.shape[:3], len(weight)))
        for chunk, output in in_chunks(images, outputs):
            _untile(_tiles(chunk, SPAN, b) @ filters, a, output)
        return outputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        images, weight = context.saved_tensors
        a, g, b = _transforms(images.dtype)
        mirror = g.flip(1)
        filters = _filters(weight, mirror)
        of_images, of_filters = images.new_empty(images.shape), filters.new_empty(filters.shape)
        for number, (chunk, upstream, of_chunk) in enumerate(in_chunks(images, gradients[0], of_images)):
            tiles = _tiles(upstream, SPAN, b)
            _untile(tiles @ filters, a, of_chunk)
            of_filters.baddbmm_(tiles.mT, _tiles(chunk, TILE, a), beta=min(number, 1))
        return of_images, _each(mirror.T, of_filters.transpose(0, 1)).mT.unflatten(2, (3, 3))
