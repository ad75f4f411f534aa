"""Memory that a rank shares with its watchdog: signs of life one way, a request to stop the other."""

import mmap

_BEATS, _SLOW, _STOP = range(3)


class Pulse:
    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 24)).cast("q")
        self._cells[_SLOW] = True

    def beat(self, slow: bool = False) -> None:
        """`slow` warns that the next beat may take as long as a start-up."""
        self._cells[_SLOW] = slow
        self._cells[_BEATS] += 1

    @property
    def beats(self) -> int:
        return self._cells[_BEATS]

    @property
    def slow(self) -> bool:
        return bool(self._cells[_SLOW])

    def request_stop(self) -> None:
        self._cells[_STOP] = True

    @property
    def stop_requested(self) -> bool:
        return bool(self._cells[_STOP])
