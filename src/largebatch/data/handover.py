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
    start: int
    shape: tuple[int, ...]


class Slots:
    """One worker's slots. The parent makes their file, and the worker opens it by its descriptor.

    A worker gets its next order just as one of its batches is yielded. So with one slot more than PREFETCH, the
    parent has until it asks for another batch to copy the last.
    """

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = _memory_file() if descriptor is None else descriptor
        weakref.finalize(self, os.close, self.descriptor)
        self._mapped = np.empty(0, np.uint8)
        self._used: deque[range] = deque()

    def take(self, shape: tuple[int, ...]) -> Slot:
        """The oldest slot, or a new one while there are too few or if that one is too small."""
        size = math.prod(shape)
        span = self._used.popleft() if len(self._used) > PREFETCH else range(0)
        if len(span) < size:
            end = os.fstat(self.descriptor).st_size
            span = range(end, end + size)
            os.ftruncate(self.descriptor, span.stop)
        self._used.append(span)
        return Slot(span.start, shape)

    def pixels(self, slot: Slot) -> Pixels:
        end = slot.start + math.prod(slot.shape)
        if len(self._mapped) < end:
            self._mapped = np.frombuffer(mmap.mmap(self.descriptor, 0), np.uint8)
        return self._mapped[slot.start : end].reshape(slot.shape)


def _memory_file() -> int:
    # Some builds of Python lack os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"largebatch-loader", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memory for a loader worker")
    return descriptor
