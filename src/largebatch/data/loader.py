"""Micro-batches of uint8 canvases, held on the device if the split is small and streamed if not."""

import gc
import math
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

from largebatch.data import crops, draws, handover, images
from largebatch.data.draws import Stream
from largebatch.data.finish import shift_range
from largebatch.data.pack import Split
from largebatch.errors import UserError
from largebatch.process import die_with_parent
from largebatch.spec import RunSpec, Transform

RESIDENT_BYTES = 1 << 30
RESIDENT_IMAGES = 250_000  # one process decodes a resident split, so more than these are left to workers
THREAD_PIXELS = 128 * 128  # smaller images are decoded mostly in Python, where threads do not help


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


class Canvases:
    """The CPU's share of the work for a micro-batch."""

    def __init__(self, split: Split, transform: Transform, shorter_edge: int | None = None) -> None:
        self.split, self.transform, self.shorter_edge = split, transform, shorter_edge
        side, header = images.canvas_side(transform), split.header
        self.shape = (side, side, header.channels)
        resizes = transform.augmentation == "resized-crop" or shorter_edge not in (None, side)
        self._stored_as_canvases = header.decoded and header.size == [side, side] and not resizes

    def __getitem__(self, order: Order) -> tuple[Tensor, Tensor]:
        canvases = torch.empty((len(order.indices), *self.shape), dtype=torch.uint8)
        self.fill(canvases.numpy(), order)
        return canvases, self.annotations(order)

    def fill(self, canvases: images.Pixels, order: Order) -> None:
        boxes = None
        if order.epoch is not None and self.transform.augmentation == "resized-crop":
            boxes = draws.uniform(order.seed, Stream.CROP, order.epoch, order.positions, crops.DRAWS)
        for row, index in enumerate(order.indices.tolist()):
            try:
                pixels = self._canvas(index) if boxes is None else self._random_canvas(index, boxes[row])
            except (OSError, ValueError, SyntaxError) as error:
                raise UserError(f"image {index} is damaged ({error}). Copy or prepare the pack again.") from error
            if pixels.shape == self.shape:
                canvases[row] = pixels
            else:  # grey among colour; broadcasting takes several times as long
                for channel in range(self.shape[2]):
                    canvases[row, :, :, channel] = pixels[:, :, 0]

    def _canvas(self, index: int) -> images.Pixels:
        if self._stored_as_canvases:
            return self.split.pixels(index)
        return images.to_pixels(images.to_canvas(self.split.image(index), self.transform, self.shorter_edge))

    def _random_canvas(self, index: int, box_draws: NDArray[np.float64]) -> images.Pixels:
        if self.split.header.decoded:
            crop = crops.of_image(self.split.image(index), box_draws)
        else:
            crop = crops.of_file(self.split.stored(index), box_draws)
        return crops.resize(crop, self.transform.image_size, self.transform.interpolation)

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


class _Streamed(Dataset[tuple[Tensor, Tensor] | UserError]):
    """What a DataLoader calls. Workers write straight into shared memory."""

    def __init__(self, canvases: Canvases, buffers: handover.Buffers | None) -> None:
        self.canvases, self.buffers = canvases, buffers

    def __getitem__(self, order: Order) -> tuple[Tensor, Tensor] | UserError:
        try:
            if self.buffers is None:
                return self.canvases[order]
            pixels = self.buffers.take((len(order.indices), *self.canvases.shape))
            self.canvases.fill(pixels.numpy(), order)
        except UserError as error:
            return error  # raised here, it would reach the parent wrapped in a traceback
        return pixels, self.canvases.annotations(order)


class _Resident:
    """A split's canvases on the device. Each is decoded when it is first wanted, so there is no wait at the start."""

    def __init__(self, canvases: Canvases, device: torch.device, threads: int) -> None:
        self.canvases = canvases
        self.threads = threads if math.prod(canvases.shape[:2]) >= THREAD_PIXELS else 1
        self.held = torch.empty((len(canvases.split), *canvases.shape), dtype=torch.uint8, device=device)
        self.present = np.zeros(len(canvases.split), bool)

    def fetch(self, order: Order) -> Batch:
        if len(missing := order.indices[~self.present[order.indices]]):
            self.held[self._to_device(torch.from_numpy(missing))] = self._to_device(self._decode(missing))
            self.present[missing] = True
        table = self._to_device(self.canvases.annotations(order))
        return _batch(self.held.index_select(0, table[:, 0]), table)

    def _decode(self, indices: NDArray[np.intp]) -> Tensor:
        pixels = np.empty((len(indices), *self.canvases.shape), np.uint8)
        if self.threads <= 1:
            self.canvases.fill(pixels, Order(indices))
        else:
            with ThreadPoolExecutor(self.threads) as pool:
                orders = map(Order, np.array_split(indices, self.threads))
                list(pool.map(self.canvases.fill, np.array_split(pixels, self.threads), orders))
        return torch.from_numpy(pixels)

    def _to_device(self, tensor: Tensor) -> Tensor:
        return (tensor.pin_memory() if self.held.is_cuda else tensor).to(self.held.device, non_blocking=True)


class _Orders:
    """A sampler that can be iterated again."""

    def __init__(self, make: Callable[[], Iterable[Order]]) -> None:
        self.make = make

    def __iter__(self) -> Iterator[Order]:
        return iter(self.make())


def _start_worker(parent: int, worker: int) -> None:
    """The training process decides when to stop, and needs its workers until it has saved."""
    die_with_parent(parent)
    gc.freeze()  # a collection would write to the parent's objects, and so copy their pages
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
        may_hold: bool = True,  # False streams even a small split
    ) -> None:
        self.canvases, self.orders, self.device = canvases, orders, device
        random_canvas = training and canvases.transform.augmentation == "resized-crop"
        count = len(canvases.split)
        small = count <= RESIDENT_IMAGES and count * math.prod(canvases.shape) <= RESIDENT_BYTES
        self.resident = may_hold and small and not random_canvas
        self.workers = 0 if self.resident else workers
        if self.resident:
            self._resident = _Resident(canvases, device, threads=workers)
        else:
            # Validation workers idle for most of an epoch, so they keep no buffers.
            buffers = handover.Buffers(workers, reuse=training) if workers else None
            self._stream = DataLoader(
                _Streamed(canvases, buffers),
                batch_size=None,
                sampler=_Orders(orders),
                num_workers=workers,
                prefetch_factor=handover.PREFETCH if workers else None,
                pin_memory=device.type == "cuda",
                worker_init_fn=partial(_start_worker, os.getpid()),
                persistent_workers=workers > 0 and not training,
                multiprocessing_context="fork" if workers else None,
                generator=torch.Generator(),  # leave the global one alone
            )

    def __iter__(self) -> Iterator[Batch]:
        if self.resident:
            yield from map(self._resident.fetch, self.orders())
        else:
            for loaded in self._stream:
                if isinstance(loaded, UserError):
                    raise loaded
                yield _batch(*self._transfer(*loaded))

    def _transfer(self, *tensors: Tensor) -> list[Tensor]:
        """Copy on a second stream, so that the copy overlaps the steps that are still queued."""
        if self.device.type != "cuda":  # a worker will use its buffer again; for a GPU, pinning has copied it
            return [torch.from_numpy(each.numpy().copy()) if each.is_shared() else each for each in tensors]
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
