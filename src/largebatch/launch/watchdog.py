"""Each rank runs in a child process, so that something outlives it to say that it was killed or froze."""

import faulthandler
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from largebatch.launch.failures import Failure
from largebatch.process import die_with_parent
from largebatch.profile import Site
from largebatch.pulse import STOP_SIGNALS, Phase, Pulse
from largebatch.store import Run
from largebatch.task import Task

FAILED, BUSY = 1, 3  # exit statuses
POLL_S = 0.02
MIN_MEETING_S = 60.0
PEER_GRACE_S = 3.0  # for the rank that is to blame to say so, before this one's exit ends the job
_WAITING_FOR_PEERS = re.compile(r"torch/(distributed/|autograd/|cuda/|nn/parallel/)|largebatch/sync/")
_WAITING_FOR_THREADS = re.compile(r"/(threading\.py|concurrent/futures/)")


def log_path(run: Run, rank: int) -> Path:
    return run.launch_folder / f"rank-{rank}.log"


def patience_s(site: Site, phase: Phase) -> float:
    if phase == Phase.MEETING:  # nodes load torch at different speeds
        return max(site.stall_timeout_s, MIN_MEETING_S)
    return site.startup_timeout_s if phase == Phase.STARTING else site.stall_timeout_s


def supervise(task: Task, rank: int, work: Callable[[Pulse], int]) -> int:
    """Run `work` in a child, with its output in the rank's log, and return its exit status."""
    pulse, parent = Pulse(), os.getpid()
    for number in STOP_SIGNALS:  # the child inherits these
        signal.signal(number, lambda *_: pulse.request_stop())
    stack_reader, stack_writer = os.pipe()
    sys.stdout.flush()
    if (child := os.fork()) == 0:
        die_with_parent(parent)
        faulthandler.register(signal.SIGUSR1, stack_writer, all_threads=True)
        _run_child(log_path(task.run, rank), lambda: work(pulse))

    beats, silent_s = pulse.beats, 0.0
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        time.sleep(POLL_S)
        # Polls are counted, not the clock, so the time for which SLURM suspends a job is not held against it.
        beats, silent_s = pulse.beats, silent_s + POLL_S if pulse.beats == beats else 0.0
        if silent_s > patience_s(task.site, pulse.phase):
            failure = _diagnose_stall(task.run, rank, child, stack_reader, silent_s)
            failure.record(task.run)
            time.sleep(PEER_GRACE_S)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            return FAILED
    status = os.waitstatus_to_exitcode(ended[1])
    if status < 0:
        hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
        Failure("crash", f"killed by {signal.Signals(-status).name}{hint}", rank).record(task.run)
        return FAILED
    return status


def _run_child(log: Path, work: Callable[[], int]) -> NoReturn:
    status = FAILED
    try:
        stream = log.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
        for descriptor in (1, 2):
            os.dup2(stream.fileno(), descriptor)
        sys.stdout = sys.stderr = stream
        faulthandler.enable()
        status = work()
    finally:
        os._exit(status)  # an orderly exit can hang in a collective whose peers are gone


def _diagnose_stall(run: Run, rank: int, child: int, stack_reader: int, silent_s: float) -> Failure:
    """All ranks fall silent together. The one to blame is the one that is not waiting for the others."""
    os.kill(child, signal.SIGUSR1)
    time.sleep(0.5)
    stacks = os.read(stack_reader, 1 << 16).decode() if select.select([stack_reader], [], [], 0)[0] else ""
    with suppress(OSError), log_path(run, rank).open("a") as log:
        log.write(stacks)
    main_thread = stacks.rpartition("(most recent call first):\n")[2]  # it is listed last
    frames = (line.strip() for line in main_thread.splitlines() if not _WAITING_FOR_THREADS.search(line))
    where = next(frames, "") or "and does not answer signals"
    if _WAITING_FOR_PEERS.search(where):
        return Failure("peer", f"waited {silent_s:.0f} s for other ranks or its device: {where}", rank)
    return Failure("frozen", f"frozen for {silent_s:.0f} s, {where}", rank)
