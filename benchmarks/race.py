"""Times whole steps of several contenders, each in a process of its own, after a warm-up."""

import itertools
import math
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Protocol, TypeVar
from unittest.mock import patch

from largebatch.process import die_with_parent, keep_freed_memory

SOURCES = ("files", "preloaded")

Name = TypeVar("Name")
Rates = dict[str, list[float]]  # steps per second in each round, by source


class Stepper(Protocol):
    loads: bool

    def drain_loader(self) -> None: ...

    def take(self, steps: int) -> None: ...


@dataclass(frozen=True)
class Contender:
    make: Callable[[], Stepper]
    environment: Mapping[str, str] = field(default_factory=dict)
    keeps_freed_memory: bool = False
    gpu_bytes: int = 0  # that it may take
    loads: bool = True  # False leaves out the rounds from files


@dataclass(frozen=True)
class Rules:
    rounds: int = 3
    round_s: float = 5.0  # a round is as many steps as fill it, and at least one
    files_round_s: float = 5.0  # loader workers deliver in waves, and a round needs several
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
    os.setpgrp()
    die_with_parent(parent)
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
        connection.send(steps_per_s(stepper, rules.files_round_s if stepper.loads else rules.round_s))


class _Runner:
    """A contender's process. It warms up by itself, and from then on runs only while it is timed."""

    def __init__(self, contender: Contender, rules: Rules) -> None:
        context = multiprocessing.get_context("spawn")
        self.contender, self.rules, self.failed = contender, rules, False
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(contender, rules, theirs, os.getpid()))
        with patch.dict(os.environ, contender.environment):
            self.process.start()
        theirs.close()

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(self.process.pid, number)  # at first it has no group of its own
            os.killpg(self.process.pid, number)

    def answer(self) -> float | None:
        """None if the contender has failed or time is up."""
        with suppress(EOFError, ConnectionError):
            if not self.failed and self.connection.poll(_seconds_left(self.rules)):
                answer = self.connection.recv()
                self.signal(signal.SIGSTOP)  # its loader would work on during the others' turns
                return answer
        self.failed = True
        return None

    def time_round(self, source: str, rates: Rates) -> None:
        if not self.failed and (self.contender.loads or source != "files"):
            self.signal(signal.SIGCONT)
            with suppress(ConnectionError):
                self.connection.send(source)
            if rate := self.answer():
                rates[source].append(rate)

    def close(self) -> None:
        self.signal(signal.SIGKILL)
        self.process.kill()
        self.process.join()


def _seconds_left(rules: Rules) -> float:
    return min(max(0, rules.deadline - time.monotonic()), 86400)


def race_in_turns(contenders: Mapping[Name, Contender], rules: Rules) -> Iterator[tuple[Name, Rates]]:
    """For a CPU, whose changing speed the turns even out."""
    rates = {name: {source: [] for source in rules.sources} for name in contenders}
    with ExitStack() as stack:
        runners = {}
        for name, contender in contenders.items():
            runners[name] = stack.enter_context(closing(_Runner(contender, rules)))
            runners[name].answer()
        for source in rules.sources:
            for name, runner in list(runners.items()) * rules.rounds:
                runner.time_round(source, rates[name])
    yield from rates.items()


def race_as_ready(
    contenders: Mapping[Name, Contender],
    rules: Rules,
    has_room: Callable[[list[Contender]], bool],
    may_time: Callable[[Name], bool] = lambda _: True,
) -> Iterator[tuple[Name, Rates]]:
    """For a GPU. Compiling takes minutes, so as many contenders warm up side by side as `has_room` allows.

    One that is warm, and that `may_time` allows, is timed while all the others are paused.
    """
    waiting, runners = list(contenders), {}
    try:
        while (waiting or runners) and _seconds_left(rules):
            while waiting and (not runners or has_room([contenders[name] for name in (*runners, waiting[0])])):
                name = waiting.pop(0)
                runners[name] = _Runner(contenders[name], rules)
            warm = [name for name, runner in runners.items() if runner.connection.poll() and may_time(name)]
            if not warm:
                time.sleep(0.1)
                continue
            with closing(runners.pop(warm[0])) as runner:
                rates = _time_alone(runner, list(runners.values()), rules)
            if _seconds_left(rules):  # else it was cut short, and has not failed
                yield warm[0], rates
    finally:
        for runner in runners.values():
            runner.close()


def _time_alone(runner: _Runner, others: list[_Runner], rules: Rules) -> Rates:
    rates: Rates = {source: [] for source in rules.sources}
    for other in others:
        other.signal(signal.SIGSTOP)
    runner.answer()
    for source in rules.sources:
        for _ in range(rules.rounds):
            runner.time_round(source, rates)
    for other in others:
        other.signal(signal.SIGCONT)
    return rates
