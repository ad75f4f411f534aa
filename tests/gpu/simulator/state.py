"""What the simulated driver remembers, and the rules that it enforces from that."""

import os
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

IGNORE, WARN, ERROR = range(3)  # the values of torch.cuda.set_sync_debug_mode


@dataclass
class Activity:
    launches: Counter = field(default_factory=Counter)  # by operator
    waits: list = field(default_factory=list)  # each time that the host waited for the device
    slow_lists: list = field(default_factory=list)  # _foreach operators that CUDA would run a tensor at a time


opened_by = None  # the process that first used CUDA
sync_debug_mode = IGNORE
capture = None  # the graph that is being captured
watchers = []


@contextmanager
def watch():
    watchers.append(Activity())
    try:
        yield watchers[-1]
    finally:
        watchers.pop()


def inherited():
    return opened_by not in (None, os.getpid())


def use_driver():
    global opened_by
    if inherited():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    opened_by = os.getpid()


def caller():
    """The innermost line of the product on this thread's stack."""
    own = [frame for frame in traceback.extract_stack() if "/largebatch/" in frame.filename]
    return f"{own[-1].filename.rpartition('/largebatch/')[2]}:{own[-1].lineno}" if own else "outside largebatch"


def refuse_in_capture(what):
    if capture:
        raise RuntimeError(f"operation not permitted when stream is capturing: {what} ({caller()})")


def host_waits(why):
    refuse_in_capture(why)
    if watchers or sync_debug_mode != IGNORE:
        place = f"{why} ({caller()})"
        for activity in watchers:
            activity.waits.append(place)
        if sync_debug_mode == ERROR:
            raise RuntimeError(f"called a synchronizing CUDA operation: {place}")
        if sync_debug_mode == WARN:
            warnings.warn(f"called a synchronizing CUDA operation: {place}", stacklevel=1)


def launched(name):
    for activity in watchers:
        activity.launches[name] += 1
