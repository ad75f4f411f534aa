"""Micro-batches of uint8 canvases, held on the device if the split is small and streamed if not."""

import gc
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, get_worker_info

from largebatch.data.canvases import Canvases, Order, Table, evaluation_orders, training_orders
from largebatch.data.handover import PREFETCH, Slot, Slots
from largebatch.errors import UserError
from largebatch.process import die_with_parent, keep_freed_memory

__all__ = ["Batch", "Canvases", "Loader", "evaluation_orders", "training_orders"]

RESIDENT_BYTES = 1 << 30
RESIDENT_IMAGES = 250_000  # one process decodes a resident split, so more than these are left to workers
THREAD_PIXELS = 128 * 128  # smaller images are decoded mostly in Python, where threads do not help

T = TypeVar("T")
Orders = Callable[[], Iterable[Order]]
Loaded = tuple[Slot, Table] | UserError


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
        self._lasting = _Workers(canvases, orders, workers, lasting=True) if self.workers and not training else None

    def __iter__(self) -> Iterator[Batch]:
        if self._held:
            return map(self._held.fetch, self.orders())
        if not self.workers:
            return (self._transfer(*self.canvases[order]) for order in self.orders())
        workers = self._lasting or _Workers(self.canvases, self.orders, self.workers, lasting=False)
        return (self._transfer(*tensors) for tensors in workers.batches(self.device))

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


class _Work(Dataset[Loaded]):
    """What a worker does with an order."""

    def __init__(self, canvases: Canvases, slots: Slots) -> None:
        self.canvases, self.slots = canvases, slots

    def __getitem__(self, order: Order) -> Loaded:
        worker = get_worker_info()
        assert worker is not None
        slot = self.slots.take(worker.id, (len(order.indices), *self.canvases.shape))
        try:
            self.canvases.fill(self.slots.pixels(slot), order)
        except UserError as error:
            return error  # raised here, it would reach the parent wrapped in a traceback
        return slot, self.canvases.annotations(order)


class _Sampler:
    """Orders that can be iterated again."""

    def __init__(self, orders: Orders) -> None:
        self.orders = orders

    def __iter__(self) -> Iterator[Order]:
        return iter(self.orders())


def worker_pool(work: Dataset[T], orders: Orders, count: int, lasting: bool) -> DataLoader[T]:
    """It yields `work[order]` for each order. Lasting workers stay from one iteration to the next."""
    return DataLoader(
        work,
        batch_size=None,
        sampler=_Sampler(orders),
        num_workers=count,
        collate_fn=lambda loaded: loaded,
        prefetch_factor=PREFETCH,
        worker_init_fn=partial(_start_worker, os.getpid()),
        persistent_workers=lasting,
        multiprocessing_context="fork",
        generator=torch.Generator(),  # leave the global one alone
    )


class _Workers:
    """Processes that fill slots, and a thread that copies each batch out, to pinned memory if it is for a GPU."""

    def __init__(self, canvases: Canvases, orders: Orders, count: int, lasting: bool) -> None:
        self.slots = Slots(count)
        self.loader = worker_pool(_Work(canvases, self.slots), orders, count, lasting)

    def batches(self, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        stream, cuda = iter(self.loader), device.type == "cuda"
        # A new thread would pin memory through the first GPU.
        start = partial(torch.cuda.set_device, _copy_stream(device).device) if cuda else None
        with ThreadPoolExecutor(1, initializer=start) as thread:
            coming = thread.submit(self._receive, stream, cuda)
            while isinstance(received := coming.result(), tuple):
                coming = thread.submit(self._receive, stream, cuda)
                yield received
        del stream  # the traceback would keep the workers
        if received:
            raise received

    def _receive(self, stream: Iterator[Loaded], pin: bool) -> tuple[Tensor, Tensor] | UserError | None:
        loaded = next(stream, None)
        if not isinstance(loaded, tuple):
            return loaded
        slot, table = loaded
        canvases = torch.empty(slot.shape, dtype=torch.uint8, pin_memory=pin)
        np.copyto(canvases.numpy(), self.slots.pixels(slot))
        return canvases, torch.from_numpy(table)


def _start_worker(parent: int, worker: int) -> None:
    """The training process decides when to stop, and needs its workers until it has saved."""
    die_with_parent(parent)
    for number in (signal.SIGINT, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    threading.Thread(target=_end_when_told_by, args=[parent], daemon=True).start()
    keep_freed_memory()
    gc.freeze()  # a collection would write to the parent's objects, and so copy their pages


def _end_when_told_by(parent: int) -> None:
    """An exiting Python sends SIGTERM to its children and waits for them. SLURM's SIGTERM is only a warning."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != parent:
        pass
    os._exit(0)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _batch(canvases: Tensor, table: Tensor) -> Batch:
    return Batch(canvases, table[:, 1], table[:, 2:6], table[:, 6])
