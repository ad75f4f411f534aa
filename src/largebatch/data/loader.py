"""Micro-batches of uint8 canvases, held on the device if the split is small and streamed if not."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from largebatch.data.canvases import Canvases, Order, Table, evaluation_orders, training_orders
from largebatch.data.handover import Slot, Slots
from largebatch.data.workers import Orders, WorkerPool

__all__ = ["Batch", "Canvases", "Loader", "evaluation_orders", "training_orders"]

RESIDENT_BYTES = 1 << 30
RESIDENT_IMAGES = 250_000  # one process decodes a resident split, so more than these are left to workers
THREAD_PIXELS = 128 * 128  # smaller images are decoded mostly in Python, where threads do not help
# One thread copies fewer bytes in a second than a GPU takes for AlexNet.
COPY_THREADS, COPY_BYTES = 4, 16 << 20

Loaded = tuple[Slot, Table]


class Batch(NamedTuple):
    canvases: Tensor  # N x H x W x C, uint8
    labels: Tensor
    shifts: Tensor  # N x 4: top, left, flip, turn
    keys: Tensor  # 32 random bits per image, from which layers derive their masks


class Loader:
    """Iterates over the batches that `orders()` names, on `device`, without waiting for the device."""

    def __init__(
        self,
        canvases: Canvases,
        orders: Orders,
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
        self._held = _Held(canvases, device, threads=workers) if self.resident else None
        # Validation is iterated once an epoch, so its workers stay.
        self._pool = WorkerPool(partial(_fill_slot, canvases), orders, self.workers, lasting=not training)

    def __iter__(self) -> Iterator[Batch]:
        if self._held:
            return map(self._held.fetch, self.orders())
        if not self.workers:
            return (self._transfer(*self.canvases[order]) for order in self.orders())
        return (self._transfer(*tensors) for tensors in _copied_out(self._pool, self.device))

    def _transfer(self, *tensors: Tensor) -> Batch:
        """Copy on a second stream, so that the copy overlaps the steps that are still queued."""
        if self.device.type != "cuda":
            return _batch(*tensors)
        computing, copying = torch.cuda.current_stream(self.device), _copy_stream(self.device)
        with torch.cuda.stream(copying):
            moved = [to_device(tensor, self.device) for tensor in tensors]
        computing.wait_stream(copying)
        for tensor in moved:
            tensor.record_stream(computing)
        return _batch(*moved)


class _Held:
    """A split's canvases on the device. Each is decoded when it is first wanted, so there is no wait at the start."""

    def __init__(self, canvases: Canvases, device: torch.device, threads: int) -> None:
        self.canvases, self.device = canvases, device
        self.threads = threads if math.prod(canvases.shape[:2]) >= THREAD_PIXELS else 1
        self.pixels = torch.empty((len(canvases.split), *canvases.shape), dtype=torch.uint8, device=device)
        self.present = np.zeros(len(canvases.split), bool)

    def fetch(self, order: Order) -> Batch:
        if len(missing := order.indices[~self.present[order.indices]]):
            rows, decoded = (to_device(torch.from_numpy(each), self.device) for each in (missing, self._make(missing)))
            self.pixels.index_copy_(0, rows, decoded)
            self.present[missing] = True
        table = to_device(torch.from_numpy(self.canvases.annotations(order)), self.device)
        return _batch(self.pixels.index_select(0, table[:, 0]), table)

    def _make(self, indices: NDArray[np.intp]) -> NDArray[np.uint8]:
        pixels = np.empty((len(indices), *self.canvases.shape), np.uint8)
        if self.threads <= 1:
            self.canvases.fill(pixels, Order(indices))
        else:
            with ThreadPoolExecutor(self.threads) as pool:
                orders = map(Order, np.array_split(indices, self.threads))
                list(pool.map(self.canvases.fill, np.array_split(pixels, self.threads), orders))
        return pixels


def _fill_slot(canvases: Canvases, order: Order, slots: Slots) -> Loaded:
    """What a worker does with an order."""
    slot = slots.take((len(order.indices), *canvases.shape))
    canvases.fill(slots.pixels(slot), order)
    return slot, canvases.annotations(order)


def _copied_out(pool: WorkerPool[Loaded], device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """A thread copies each batch from its slot, to pinned memory if it is for a GPU."""
    stream, cuda = iter(pool), device.type == "cuda"
    # A new thread would pin memory through the first GPU.
    start = partial(torch.cuda.set_device, _copy_stream(device).device) if cuda else None
    with ThreadPoolExecutor(1, initializer=start) as thread, ThreadPoolExecutor(COPY_THREADS) as copiers:
        coming = thread.submit(_copy_next, stream, cuda, copiers)
        while (received := coming.result()) is not None:
            coming = thread.submit(_copy_next, stream, cuda, copiers)
            yield received


def _copy_next(
    stream: Iterator[tuple[Loaded, Slots]], pin: bool, copiers: ThreadPoolExecutor
) -> tuple[Tensor, Tensor] | None:
    if (loaded := next(stream, None)) is None:
        return None
    (slot, table), slots = loaded
    canvases = torch.empty(slot.shape, dtype=torch.uint8, pin_memory=pin)
    pieces = min(COPY_THREADS, 1 + canvases.nbytes // COPY_BYTES)
    targets, sources = (np.array_split(pixels, pieces) for pixels in (canvases.numpy(), slots.pixels(slot)))
    list((copiers.map if pieces > 1 else map)(np.copyto, targets, sources))
    return canvases, torch.from_numpy(table)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _batch(canvases: Tensor, table: Tensor) -> Batch:
    return Batch(canvases, table[:, 1], table[:, 2:6], table[:, 6])
