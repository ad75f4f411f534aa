"""Micro-batches of uint8 canvases, held on the device if the split is small and streamed if not."""

import os
import signal
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from largebatch.data import draws, images
from largebatch.data.draws import Stream
from largebatch.data.finish import shift_range
from largebatch.data.pack import Split
from largebatch.process import die_with_parent
from largebatch.spec import RunSpec, Transform

RESIDENT_BYTES = 1 << 30
DECODE_CHUNK = 256


class Batch(NamedTuple):
    canvases: Tensor  # N x H x W x C, uint8
    labels: Tensor
    shifts: Tensor  # N x 3: top, left, flip
    keys: Tensor  # 32 random bits per image, from which layers derive their masks


@dataclass(frozen=True)
class Order:
    """One micro-batch to fetch."""

    indices: NDArray[np.intp]
    seed: int = 0
    epoch: int | None = None  # None: evaluation
    positions: range = range(0)  # within the epoch


def training_orders(spec: RunSpec, images: int, passes: list[range], steps: range) -> Iterator[Order]:
    """Each epoch is one shuffle of the whole split, of which this rank takes `passes` in every step."""
    shuffled_epoch, shuffled = -1, np.empty(0, np.intp)
    for step in steps:
        epoch, step_in_epoch = divmod(step, images // spec.batch)
        if epoch != shuffled_epoch:
            shuffled_epoch, shuffled = epoch, draws.shuffle(spec.seed, epoch, images)
        for part in passes:
            start = step_in_epoch * spec.batch + part.start
            yield Order(shuffled[start : start + len(part)], spec.seed, epoch, range(start, start + len(part)))


def evaluation_orders(indices: range, micro_batch: int) -> list[Order]:
    return [Order(np.array(indices[at : at + micro_batch])) for at in range(0, len(indices), micro_batch)]


class Canvases(Dataset[tuple[Tensor, Tensor]]):
    """The CPU's share of the work for a micro-batch."""

    def __init__(self, split: Split, transform: Transform) -> None:
        self.split, self.transform = split, transform
        side = images.canvas_side(transform)
        self.shape = (side, side, split.header.channels)

    def __getitem__(self, order: Order) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.decode(order)), self.annotations(order)

    def decode(self, order: Order) -> images.Pixels:
        header, resizes = self.split.header, self.transform.augmentation == "resized-crop"
        if header.decoded and header.size == list(self.shape[:2]) and not resizes:
            return np.stack([self.split.pixels(index) for index in order.indices])
        crops = None
        if order.epoch is not None and resizes:
            crops = draws.uniform(order.seed, Stream.CROP, order.epoch, order.positions, images.CROP_DRAWS)
        canvases = np.empty((len(order.indices), *self.shape), np.uint8)
        for row, index in enumerate(order.indices):
            canvas = images.to_canvas(self.split.image(index), self.transform, None if crops is None else crops[row])
            canvases[row] = images.to_pixels(canvas)
        return canvases

    def annotations(self, order: Order) -> Tensor:
        """Per image: index, label, top, left, flip, key. One table, so that it takes one transfer."""
        table = np.zeros((len(order.indices), 6), np.int64)
        table[:, 0], table[:, 1] = order.indices, self.split.labels[order.indices]
        if order.epoch is not None:
            offsets = shift_range(self.transform)
            table[:, 2:5] = draws.uniform(order.seed, Stream.SHIFT, order.epoch, order.positions, 3) * (
                offsets,
                offsets,
                2,
            )
            table[:, 5:] = draws.bits(order.seed, Stream.LAYERS, order.epoch, order.positions) >> np.uint64(32)
        return torch.from_numpy(table)


class _Orders:
    """A sampler that can be iterated again."""

    def __init__(self, make: Callable[[], Iterable[Order]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Order]:
        return iter(self.make())


def _start_worker(parent: int, worker: int) -> None:
    """The training process decides when to stop, and needs its workers until it has saved."""
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)


class Loader:
    """Iterates over the batches that `orders()` names, on `device`, without waiting for the device."""

    def __init__(
        self,
        canvases: Canvases,
        orders: Callable[[], Iterable[Order]],
        device: torch.device,
        training: bool,
        workers: int,
    ) -> None:
        self.canvases, self.orders, self.device = canvases, orders, device
        random_canvas = training and canvases.transform.augmentation == "resized-crop"
        self.resident = not random_canvas and len(canvases.split) * int(np.prod(canvases.shape)) <= RESIDENT_BYTES
        self.workers = 0 if self.resident else workers
        if self.resident:
            self._held = self._decode_all(threads=max(1, workers))
        else:
            self._stream = DataLoader(
                canvases,
                batch_size=None,
                sampler=_Orders(orders),
                num_workers=workers,
                pin_memory=device.type == "cuda",
                worker_init_fn=partial(_start_worker, os.getpid()),
                persistent_workers=workers > 0 and not training,
                multiprocessing_context="fork" if workers else None,
                generator=torch.Generator(),  # leave the global one alone
            )

    def _decode_all(self, threads: int) -> Tensor:
        held = torch.empty((len(self.canvases.split), *self.canvases.shape), dtype=torch.uint8, device=self.device)
        with ThreadPoolExecutor(threads) as pool:
            chunks = pool.map(self.canvases.decode, evaluation_orders(range(len(held)), DECODE_CHUNK))
            for part, chunk in zip(held.split(DECODE_CHUNK), chunks, strict=True):
                part.copy_(torch.from_numpy(chunk))
        return held

    def __iter__(self) -> Iterator[Batch]:
        if self.resident:
            for order in self.orders():
                table = self.canvases.annotations(order)
                table = (table.pin_memory() if self.device.type == "cuda" else table).to(self.device, non_blocking=True)
                yield _batch(self._held.index_select(0, table[:, 0]), table)
        else:
            for pixels, table in self._stream:
                yield _batch(*self._transfer(pixels, table))

    def _transfer(self, *tensors: Tensor) -> list[Tensor]:
        """Copy on a second stream, so that the copy overlaps the steps that are still queued."""
        if self.device.type != "cuda":
            return list(tensors)
        computing, copying = torch.cuda.current_stream(self.device), _copy_stream(self.device)
        with torch.cuda.stream(copying):
            moved = [tensor.to(self.device, non_blocking=True) for tensor in tensors]
        computing.wait_stream(copying)
        for tensor in moved:
            tensor.record_stream(computing)
        return moved


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _batch(canvases: Tensor, table: Tensor) -> Batch:
    return Batch(canvases, table[:, 1], table[:, 2:5], table[:, 5])
