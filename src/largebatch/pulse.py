"""Memory that a rank shares with its watchdog: signs of life one way, a request to stop the other."""

import mmap
import signal
from enum import IntEnum

_BEATS, _PHASE, _STOP = range(3)
STOP_SIGNALS = (signal.SIGUSR2, signal.SIGTERM, signal.SIGINT)


class Stopped(Exception):
    """The rank was asked to stop."""


class Phase(IntEnum):
    """What a rank is about to do, which decides how long it may stay silent."""

    STARTING = 0  # or compiling, or saving
    MEETING = 1  # the other ranks
    STEPPING = 2


class Pulse:
    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 24)).cast("q")

    def beat(self, phase: Phase = Phase.STEPPING) -> None:
        self._cells[_PHASE] = phase
        self._cells[_BEATS] += 1

    @property
    def beats(self) -> int:
        return self._cells[_BEATS]

    @property
    def phase(self) -> Phase:
        return Phase(self._cells[_PHASE])

    def request_stop(self) -> None:
        self._cells[_STOP] = True

    @property
    def stop_requested(self) -> bool:
        return bool(self._cells[_STOP])
