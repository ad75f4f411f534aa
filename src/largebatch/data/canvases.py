"""Which images a micro-batch holds, and making their uint8 canvases."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from largebatch.data import crops, draws, images
from largebatch.data.draws import Stream
from largebatch.data.finish import shift_range
from largebatch.data.pack import Split
from largebatch.errors import UserError
from largebatch.spec import RunSpec, Transform

STAGE_IMAGES = 32  # decoded together and then resized together, so that each stage's code stays in the cache
DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)

Table = NDArray[np.int64]


@dataclass(frozen=True)
class Order:
    """One micro-batch to fetch."""

    indices: NDArray[np.intp]
    seed: int = 0
    epoch: int | None = None  # None: evaluation
    positions: range = range(0)  # within the epoch


def training_orders(
    spec: RunSpec,
    images: int,
    passes: list[range],
    steps: range,
    arrange: Callable[[NDArray[np.intp]], NDArray[np.intp]] = lambda shuffled: shuffled,
) -> Iterator[Order]:
    """Each epoch is one shuffle of the whole split, of which this rank takes `passes` in every step."""
    shuffled_epoch, shuffled = -1, np.empty(0, np.intp)
    for step in steps:
        epoch, step_in_epoch = divmod(step, images // spec.batch)
        if epoch != shuffled_epoch:
            shuffled_epoch, shuffled = epoch, arrange(draws.shuffle(spec.seed, epoch, images))
        for part in passes:
            start = step_in_epoch * spec.batch + part.start
            yield Order(shuffled[start : start + len(part)], spec.seed, epoch, range(start, start + len(part)))


def evaluation_orders(indices: range, micro_batch: int) -> list[Order]:
    return [Order(np.array(indices[at : at + micro_batch])) for at in range(0, len(indices), micro_batch)]


def damaged(index: int, error: Exception) -> UserError:
    return UserError(f"image {index} is damaged ({error}). Copy or prepare the pack again.")


class Canvases:
    """The CPU's share of the work for a micro-batch."""

    def __init__(self, split: Split, transform: Transform, shorter_edge: int | None = None) -> None:
        self.split, self.transform, self.shorter_edge = split, transform, shorter_edge
        side, header = images.canvas_side(transform), split.header
        self.shape = (side, side, header.pixel_bytes)
        resizes = transform.augmentation == "resized-crop" or shorter_edge not in (None, side)
        self._stored_as_canvases = header.decoded and header.size == [side, side] and not resizes

    def __getitem__(self, order: Order) -> tuple[Tensor, Tensor]:
        canvases = np.empty((len(order.indices), *self.shape), np.uint8)
        self.fill(canvases, order)
        return torch.from_numpy(canvases), torch.from_numpy(self.annotations(order))

    def fill(self, canvases: images.Pixels, order: Order) -> None:
        try:
            for row, pixels in enumerate(self._make(order)):
                if pixels.shape == self.shape:
                    canvases[row] = pixels
                else:  # grey among colour; broadcasting takes several times as long
                    for channel in range(self.shape[2]):
                        canvases[row, :, :, channel] = pixels[:, :, 0]
        except DECODING_ERRORS:
            self._name_the_damaged(order)
            raise

    def _name_the_damaged(self, order: Order) -> None:
        for index in order.indices.tolist():
            try:
                self.split.image(index)
            except DECODING_ERRORS as error:
                raise damaged(index, error) from error

    def _make(self, order: Order) -> Iterator[images.Pixels]:
        split, transform, indices = self.split, self.transform, order.indices.tolist()
        if self._stored_as_canvases:
            yield from map(split.pixels, indices)
        elif order.epoch is None or transform.augmentation != "resized-crop":
            for index in indices:
                yield images.to_pixels(images.to_canvas(split.image(index), transform, self.shorter_edge))
        else:
            rows = draws.uniform(order.seed, Stream.CROP, order.epoch, order.positions, crops.DRAWS)
            for at in range(0, len(indices), STAGE_IMAGES):
                for crop in self._random_crops(indices[at : at + STAGE_IMAGES], rows[at : at + STAGE_IMAGES]):
                    yield crops.resize(crop, transform.image_size, transform.interpolation)

    def _random_crops(self, indices: list[int], rows: NDArray[np.float64]) -> list[images.Pixels]:
        if self.split.header.decoded:
            return list(map(crops.of_image, map(self.split.image, indices), rows))
        return crops.of_files([self.split.stored(index) for index in indices], rows)

    def annotations(self, order: Order) -> Table:
        """Per image: index, label, top, left, flip, turn, key. One table, so that it takes one transfer."""
        table = np.zeros((len(order.indices), 7), np.int64)
        table[:, 0], table[:, 1] = order.indices, self.split.labels[order.indices]
        if order.epoch is not None:
            offsets = shift_range(self.transform)
            choices = (offsets, offsets, 2)
            table[:, 2:5] = draws.uniform(order.seed, Stream.SHIFT, order.epoch, order.positions, 3) * choices
            if self.transform.augmentation == "affine":
                table[:, 5:6] = draws.uniform(order.seed, Stream.TURN, order.epoch, order.positions, 1) * offsets
            table[:, 6:] = draws.bits(order.seed, Stream.LAYERS, order.epoch, order.positions) >> np.uint64(32)
        return table
