"""Times whole steps of several contenders, each in a process of its own, after a warm-up."""

import itertools
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Protocol
from unittest.mock import patch

from largebatch.process import die_with_parent, keep_freed_memory

SOURCES = ("files", "preloaded")

Rates = dict[str, dict[str, list[float]]]  # steps per second in each round, by contender and source


class Stepper(Protocol):
    loads: bool

    def drain_loader(self) -> None: ...

    def take(self, steps: int) -> None: ...


@dataclass(frozen=True)
class Contender:
    make: Callable[[], Stepper]
    environment: Mapping[str, str] = field(default_factory=dict)
    keeps_freed_memory: bool = False


@dataclass(frozen=True)
class Rules:
    rounds: int = 3
    round_s: float = 5.0  # a round is as many steps as fill it, and at least one
    sources: tuple[str, ...] = SOURCES
    warm_up_steps: int = 3
    deadline: float = math.inf  # on the monotonic clock


def steps_per_s(stepper: Stepper, at_least_s: float) -> float:
    """The device is awaited only a few times, so that the host can work ahead of it."""
    started, done, steps = time.perf_counter(), 0, 1
    while True:
        stepper.take(steps)
        done, elapsed = done + steps, time.perf_counter() - started
        if elapsed >= at_least_s:
            return done / elapsed
        steps = math.ceil(done * (at_least_s - elapsed) / elapsed)


def _serve(contender: Contender, rules: Rules, connection: Connection, parent: int) -> None:
    die_with_parent(parent)
    os.setpgrp()
    if contender.keeps_freed_memory:
        keep_freed_memory()
    stepper = contender.make()
    for source in itertools.islice(itertools.cycle(rules.sources), rules.warm_up_steps):
        stepper.loads = source == "files"
        stepper.take(1)
    connection.send(0.0)
    while source := connection.recv():
        stepper.loads = source == "files"
        if stepper.loads:
            stepper.drain_loader()
        connection.send(steps_per_s(stepper, rules.round_s))


@contextmanager
def _started(contender: Contender, rules: Rules) -> Iterator[Callable[[str], float | None]]:
    """Yields a function that times a round, or returns None if the contender has failed or time is up."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(contender, rules, theirs, os.getpid()))
    with patch.dict(os.environ, contender.environment):
        process.start()
    theirs.close()

    def answer(source: str | None) -> float | None:
        with suppress(EOFError, ConnectionError, ProcessLookupError):
            if source:
                os.killpg(process.pid, signal.SIGCONT)
                ours.send(source)
            if ours.poll(min(max(0, rules.deadline - time.monotonic()), 86400)):
                rate = ours.recv()
                os.killpg(process.pid, signal.SIGSTOP)  # its loader would work on during the others' turns
                return rate
        return None

    try:
        ready = answer(None) is not None
        yield lambda source: answer(source) if ready and time.monotonic() < rules.deadline else None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join()


def race(contenders: Mapping[str, Contender], rules: Rules, in_turns: bool) -> Rates:
    """Turns even out a CPU's changing speed. On a GPU, each contender needs the memory to itself."""
    rates: Rates = {name: {source: [] for source in rules.sources} for name in contenders}
    for heat in [list(contenders)] if in_turns else [[name] for name in contenders]:
        with ExitStack() as stack:
            timers = {
                name: stack.enter_context(_started(contenders[name], rules))
                for name in heat
                if time.monotonic() < rules.deadline
            }
            for source in rules.sources:
                for name, timer in list(timers.items()) * rules.rounds:
                    if rate := timer(source):
                        rates[name][source].append(rate)
    return rates
