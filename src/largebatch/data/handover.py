"""The memory in which loader workers hand canvases to their parent.

torch would allocate, pass and map a new file in /dev/shm for every batch, which costs a tenth as much as decoding
a JPEG and several times as much as reading a decoded one. Here each worker uses a few slots of one file in turn.
"""

import ctypes
import math
import mmap
import os
import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from largebatch.data.images import Pixels

PREFETCH = 2  # batches that a worker may be ahead
_CLOSE_ON_EXEC = 1


class Slot(NamedTuple):
    worker: int
    start: int
    shape: tuple[int, ...]


class Slots:
    """Made before the workers are forked.

    A DataLoader gives a worker its next order just as it yields one of that worker's batches. So with one slot
    more than PREFETCH, the parent has until it asks for another batch to copy the last.
    """

    def __init__(self, workers: int) -> None:
        self._files = [self._memory_file() for _ in range(workers)]
        self._mapped = [np.empty(0, np.uint8)] * workers
        self._used: deque[range] = deque()  # each worker has its own copy

    def _memory_file(self) -> int:
        # Some builds of Python lack os.memfd_create.
        descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"largebatch-loader", _CLOSE_ON_EXEC)
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memory for a loader worker")
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def take(self, worker: int, shape: tuple[int, ...]) -> Slot:
        """The worker's oldest slot, or a new one while it has too few or if that one is too small."""
        size = math.prod(shape)
        span = self._used.popleft() if len(self._used) > PREFETCH else range(0)
        if len(span) < size:
            end = os.fstat(self._files[worker]).st_size
            span = range(end, end + size)
            os.ftruncate(self._files[worker], span.stop)
        self._used.append(span)
        return Slot(worker, span.start, shape)

    def pixels(self, slot: Slot) -> Pixels:
        end = slot.start + math.prod(slot.shape)
        if len(self._mapped[slot.worker]) < end:
            self._mapped[slot.worker] = np.frombuffer(mmap.mmap(self._files[slot.worker], 0), np.uint8)
        return self._mapped[slot.worker][slot.start : end].reshape(slot.shape)
