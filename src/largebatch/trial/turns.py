"""How the runs of a grid keep out of each other's trials: one run tries, and it has its GPU to itself meanwhile."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from largebatch.locks import Busy, is_locked, locked
from largebatch.store import Store
from largebatch.trial.isolation import POLL_S, Tick


def lock_folder(store: Store) -> Path:
    return store.launch_folder / "fast-paths"


@contextmanager
def turn(lock: Path, tick: Tick, patience_s: float = float("inf")) -> Iterator[None]:
    """Hold `lock`, calling `tick` while another process does. Raises `Busy` when the patience runs out."""
    deadline = time.monotonic() + patience_s
    with ExitStack() as held:
        while True:
            try:
                held.enter_context(locked(lock, POLL_S, f"another process holds {lock}"))
                break
            except Busy:
                if time.monotonic() > deadline:
                    raise
            tick()
        yield


class SharedGpu:
    """A GPU on which `runs_per_gpu` lets several runs train.

    Runs choose their paths one at a time, at its entrance, and hold a lock of their own while they train. So a run
    that needs a trial keeps new runs out, and waits for those that have begun.
    """

    def __init__(self, store: Store, name: str) -> None:
        self.folder = lock_folder(store) / f"gpu-{name}"
        self.entrance = self.folder / "entrance"

    @contextmanager
    def training(self) -> Iterator[None]:
        own = self.folder / f"run-{os.getpid()}"
        with locked(own, POLL_S, f"another process holds {own}"):
            yield

    def is_busy(self) -> bool:
        """To be asked at the entrance."""
        for lock in self.folder.glob("run-*"):
            if is_locked(lock):
                return True
            lock.unlink()  # its run has ended
        return False
