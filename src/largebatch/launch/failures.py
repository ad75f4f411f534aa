"""Why ranks failed, and which failure came first. One rank's failure makes all the others fail too."""

import errno
import os
import re
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Literal

from largebatch.errors import UserError
from largebatch.files import read_json, write_json
from largebatch.store import Run

# In the order in which they are blamed.
#   fatal: another try would end the same way    memory: the device ran out of it
#   crash: an exception or a signal              frozen: no sign of life, and not waiting for a peer
#   peer: it lost, or waited for, another rank
Kind = Literal["fatal", "memory", "crash", "frozen", "peer"]
KINDS: tuple[Kind, ...] = ("fatal", "memory", "crash", "frozen", "peer")

_LOST_PEER = re.compile(r"gloo/transport|Connection (closed|reset) by|Dist(Network|Store)Error|ncclRemoteError")
# Only torch's own allocator raises OutOfMemoryError. The libraries beside it say so in words.
_OUT_OF_MEMORY = re.compile(
    r"^OutOfMemoryError|DefaultCPUAllocator: can't allocate"
    r"|_STATUS_ALLOC_FAILED|_DEVICE_ALLOCATION_FAILED|miopenStatusAllocFailed"  # cuBLAS, cuDNN and AMD's twins
    r"|(CUDA|HIP)( driver)?( error|\]): out of memory"  # the runtime, the driver and Triton
    r"|(Cuda|HIP) failure.*out of memory|Failed to CUDA (calloc|malloc)"  # NCCL
)


@dataclass(frozen=True)
class Failure:
    kind: Kind
    message: str
    rank: int | None = None  # None: the launcher's own finding
    host: str = field(default_factory=socket.gethostname)
    time: float = field(default_factory=time.time)

    def __str__(self) -> str:
        return self.message if self.rank is None else f"rank {self.rank} on {self.host}: {self.message}"

    def record(self, run: Run) -> None:
        job = os.environ.get("SLURM_JOB_ID", "local")  # by which job.sh tells its own ranks' failures
        write_json(run.launch_folder / f"failure-{job}-{self.rank}.json", asdict(self))


def from_exception(error: BaseException, rank: int) -> Failure:
    text = f"{type(error).__name__}: {error}".strip()
    if isinstance(error, UserError):
        return Failure("fatal", str(error), rank)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return Failure(
            "fatal", f"{error.strerror}. The last checkpoint is intact: free some space and submit again.", rank
        )
    if _OUT_OF_MEMORY.search(text):
        return Failure("memory", text, rank)
    return Failure("peer" if _LOST_PEER.search(text) else "crash", text, rank)


def recorded(run: Run) -> list[Failure]:
    """The failures of the run's latest start, the first cause first."""
    failures = []
    for path in run.launch_folder.glob("failure-*.json"):
        with suppress(FileNotFoundError):  # a new start clears them
            failures.append(Failure(**read_json(path)))
    return sorted(failures, key=lambda failure: (KINDS.index(failure.kind), failure.rank is not None, failure.time))


def first_cause(run: Run) -> Failure | None:
    return next(iter(recorded(run)), None)


def clear(run: Run) -> None:
    for path in run.launch_folder.glob("failure-*.json"):
        path.unlink(missing_ok=True)
