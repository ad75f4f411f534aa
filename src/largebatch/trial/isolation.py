"""Measuring a candidate in a process of its own, where a crash or a hang cannot harm the run."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import torch

from largebatch.pulse import STOP_SIGNALS, Stopped
from largebatch.task import Task
from largebatch.trial.candidate import Measurement

COMMAND = [sys.executable, "-P", "-m", "largebatch.trial.candidate"]
POLL_S = 0.5
DETAIL_CHARACTERS = 160

Tick = Callable[[], None]  # called at every poll; it may raise `Stopped`


class CandidateFailed(Exception):
    def __init__(self, outcome: Literal["hung", "crashed"], detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


def measure_apart(task: Task, device: torch.device, timed: bool, limit_s: float, tick: Tick) -> Measurement:
    with tempfile.TemporaryDirectory(prefix="largebatch-trial-") as folder:
        task_file, output, log = (Path(folder) / name for name in ("task.json", "measurement.pt", "log"))
        task_file.write_text(task.to_json())
        arguments = map(str, (os.getpid(), task_file, device, timed, output))
        status = _run([*COMMAND, *arguments], log, limit_s, tick)
        if status == 0 and output.exists():
            return Measurement(**torch.load(output, weights_only=True))
        # SLURM signals every process of a job. That is no fault of the path, and must not become its verdict.
        tick()
        if status is None:
            raise CandidateFailed("hung", f"hung for {limit_s:.0f} s")
        if -status in STOP_SIGNALS:
            raise Stopped
        printed = log.read_text(errors="replace")
        print(printed, end="")
        cause = f"killed by {signal.Signals(-status).name}" if status < 0 else _last_error(printed)
        raise CandidateFailed("crashed", f"crashed: {cause[:DETAIL_CHARACTERS]}")


def _run(command: list[str], log: Path, limit_s: float, tick: Tick) -> int | None:
    """Returns the exit status, or None if the time ran out. Nothing that the command started is left."""
    # The child must find this very copy of largebatch, which in a job is frozen, and of the user's model.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with log.open("w") as file:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment, process_group=0
        )
    try:
        # Polls are counted, not the clock, so the time for which SLURM suspends a job is not held against it.
        for _ in range(max(1, round(limit_s / POLL_S))):
            with suppress(subprocess.TimeoutExpired):
                return child.wait(POLL_S)
            tick()
        return None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def _last_error(printed: str) -> str:
    """The exception's own line. torch often adds lines of advice after it."""
    lines = printed.rpartition("Traceback (most recent call last):")[2].splitlines()
    return next((line for line in lines if line and not line[0].isspace()), "it gave no reason")
