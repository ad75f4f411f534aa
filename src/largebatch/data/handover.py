"""The shared memory in which a loader worker hands canvases to its parent."""

import math
import shutil
from collections import deque

import torch
from torch import Tensor

from largebatch.errors import UserError

SHARED_MEMORY = "/dev/shm"
PREFETCH = 2  # batches that a worker may be ahead
LOADERS_PER_NODE = 8


class Buffers:
    """Fresh shared pages cost a tenth as much as decoding a JPEG, so a worker uses its buffers in turn.

    A DataLoader gives a worker its next order just as it yields one of that worker's batches. So with one buffer
    more than PREFETCH, the parent has until it asks for another batch to copy the last.
    """

    def __init__(self, workers: int, reuse: bool) -> None:
        self.workers, self.reuse = workers, reuse
        self._used: deque[Tensor] = deque()

    def take(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        oldest = self._used.popleft() if len(self._used) > PREFETCH else None
        buffer = oldest if oldest is not None and len(oldest) >= size else _allocate(size)
        if self.reuse and (buffer is oldest or self._has_room_to_keep(size)):
            self._used.append(buffer)
        return buffer[:size].view(shape)

    def _has_room_to_keep(self, size: int) -> bool:
        return LOADERS_PER_NODE * self.workers * (PREFETCH + 1) * size <= shutil.disk_usage(SHARED_MEMORY).total


def _allocate(size: int) -> Tensor:
    if size > (free := shutil.disk_usage(SHARED_MEMORY).free):
        raise UserError(
            f"a loader worker needs {size / 1e6:.1f} MB for a micro-batch, and {SHARED_MEMORY} has {free / 1e6:.1f} MB "
            "free. Enlarge it (docker: --shm-size), or lower --loader-workers or --micro-batch."
        )
    # torch's own collate function allocates in this way; `share_memory_` would copy.
    return torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage._new_shared(size))
