"""A program that trains the tasks on its stdin on this machine, several at once where they fit.

It imports torch once and forks every rank, so a grid pays for start-up once. Submitit's LocalExecutor
would pay for each rank, and neither ends the other ranks when one fails nor dies with its caller.
"""

import importlib
import json
import multiprocessing
import os
import signal
import sys
import uuid
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import largebatch.measure.run
import largebatch.measure.timing
import largebatch.trial.choice  # noqa: F401 (for the ranks to inherit)
from largebatch.catalogue import TORCHVISION_MODELS
from largebatch.launch import failures
from largebatch.launch.failures import Failure
from largebatch.launch.retry import blocked_by_parent, judge
from largebatch.launch.seat import Seat
from largebatch.launch.slots import Slots
from largebatch.launch.watchdog import BUSY
from largebatch.launch.worker import run_rank
from largebatch.process import die_with_parent
from largebatch.pulse import STOP_SIGNALS
from largebatch.task import Task

FROM_TORCHVISION = {*TORCHVISION_MODELS, "resnet-50", "resnet-101", "resnet-152", "mask-rcnn", "mask-rcnn-tiny"}


@dataclass
class Started:
    task: Task
    slots: list[int]
    ranks: list[BaseProcess]


def _rank(task: Task, seat: Seat, pool: int) -> None:
    die_with_parent(pool)
    sys.exit(run_rank(task, seat))


class Pool:
    def __init__(self, tasks: list[Task], slots: Slots) -> None:
        self.waiting, self.slots = tasks, slots
        self.running: list[Started] = []

    def stop(self) -> None:
        self.waiting = []
        for started in self.running:
            for rank in started.ranks:
                rank.terminate()  # it saves, and then exits

    def run(self) -> None:
        while self.waiting or self.running:
            self._start_what_fits()
            wait([rank.sentinel for started in self.running for rank in started.ranks if rank.exitcode is None], 0.1)
            for started in list(self.running):
                self._collect(started)

    def _start_what_fits(self) -> None:
        unsettled = {task.run for task in [*self.waiting, *(started.task for started in self.running)]}
        for task in list(self.waiting):
            if not (slots := self.slots.for_task(task)):
                return
            if unsettled.intersection(task.parents) or task.run.has_writer() or task not in self.waiting:
                continue
            self.waiting.remove(task)
            if not task.settled:
                failures.clear(task.run)
                if not blocked_by_parent(task):
                    self._start(task, slots)

    def _start(self, task: Task, slots: list[int]) -> None:
        self.slots.take(task, slots)
        launch_id, count = uuid.uuid4().hex, task.placement.ranks
        seats = [Seat(launch_id, rank, count, slots[rank % len(slots)]) for rank in range(count)]
        fork = multiprocessing.get_context("fork")
        ranks: list[BaseProcess] = [fork.Process(target=_rank, args=(task, seat, os.getpid())) for seat in seats]
        for rank in ranks:
            rank.start()
        self.running.append(Started(task, slots, ranks))

    def _collect(self, started: Started) -> None:
        statuses = [rank.exitcode for rank in started.ranks]
        if None in statuses and not any(statuses):
            return
        self.running.remove(started)
        for rank in started.ranks:
            rank.join(1.0)  # a peer's complaint can come before the cause is recorded
            rank.kill()
            rank.join()
        self.slots.give_back(started.task, started.slots)
        task = started.task
        if BUSY in statuses or judge(task) == "again":
            self.waiting.insert(0, task)
        elif not task.settled:
            for number, status in enumerate(statuses):
                if status and status < 0:
                    Failure("crash", f"killed by {signal.Signals(-status).name}", number).record(task.run)


if __name__ == "__main__":
    die_with_parent(int(sys.argv[1]))
    pool = Pool([Task.from_json(text) for text in json.load(sys.stdin)], Slots(*map(int, sys.argv[2:])))
    if any(task.placement.ranks > 1 for task in pool.waiting):
        importlib.import_module("torch._dynamo")  # DDP needs it, and it takes as long as torch
    if sum(task.spec.model in FROM_TORCHVISION for task in pool.waiting) > 1:
        importlib.import_module("torchvision")
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: pool.stop())
    pool.run()
    os._exit(0)
