"""A run that times steps of the real trainer: with loading, with batches at hand, and with each rank alone.

The differences are the time that loading and communication add. They hold on a GPU too, where a clock around one
call would say nothing.
"""

import copy
import itertools
import math
import os
import statistics
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from largebatch.catalogue import Footprint
from largebatch.cost.buckets import buckets_of
from largebatch.cost.model import StepTime
from largebatch.cost.traffic import gradient_bytes
from largebatch.data.handover import PREFETCH
from largebatch.data.loader import Batch, Loader
from largebatch.fast_paths import TRITON
from largebatch.measure.allreduce import time_once
from largebatch.measures import Timing
from largebatch.pulse import Phase, Pulse, Stopped
from largebatch.store import Run
from largebatch.sync import connections
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.alone import Alone, task_alone
from largebatch.train.attempt import Attempt
from largebatch.train.logs import CsvLog
from largebatch.train.loop import Outcome
from largebatch.train.reports import Reports
from largebatch.train.trainer import Trainer

ENDLESS = 1 << 40
MESSAGE_BYTES = (4 << 10, 4 << 20)  # one that shows the latency, and one that shows the bandwidth
WAVES = 4
PROBES = 5  # of each size
RECORDED = (
    "devices",
    "nodes",
    "transport",
    "number_type",
    "compiled",
    "fast_paths",
    "micro_batch",
    "shares",
    "all_reduce",
    "parallel",
)

Rows = list[dict[str, Any]]


def _rounded_up(count: float, unit: int) -> int:
    return math.ceil(count / unit) * unit


class Timed(Trainer):
    """It has chosen as the real run would, and then meets no epoch's end. Its rate is too low to diverge."""

    def __init__(self, task: Task, world: World, pulse: Pulse) -> None:
        super().__init__(task, world, pulse)
        self.real_steps_per_epoch = self.steps_per_epoch
        self.steps_per_epoch = self.total_steps = ENDLESS
        self.loads = True
        self._at_hand: Iterator[Batch] | None = None

    def rate(self, step: int) -> float:
        return 1e-3 * self.spec.optimizer.lr

    def _next_batch(self) -> Batch:
        load = super()._next_batch
        if not self.loads and not self._at_hand:
            self._at_hand = itertools.cycle([copy.deepcopy(load()) for _ in self.passes])
        return load() if self.loads or not self._at_hand else next(self._at_hand)

    @property
    def footprint(self) -> Footprint:
        """The catalogue counts the weights of a network with its default arguments and classes."""
        trained = sum(each.numel() for each in self.network.parameters() if each.requires_grad)
        return replace(self.traits.footprint, parameters=trained)

    def layers(self) -> list[tuple[float, float]]:
        """Each one's bytes of gradients and its operations, in the order of a forward pass."""
        found: dict[nn.Module, tuple[float, float]] = {}

        def record(module: nn.Module, inputs: object, output: object) -> None:
            if own := [each for each in module.parameters(recurse=False) if each.requires_grad]:
                uses = output.numel() / len(torch.atleast_1d(own[0])) if isinstance(output, torch.Tensor) else 1
                before = found.get(module, (0, 0))[1]
                found[module] = sum(each.nbytes for each in own), before + uses * own[0].numel()

        needs_gradients = bool(self.spec.adversarial)  # without them it takes little memory
        fused = TRITON in self.compute.fast_paths  # then only evaluation calls every layer
        self.network.train(not fused)
        with nn.modules.module.register_module_forward_hook(record), torch.set_grad_enabled(needs_gradients):
            self.objective.forward(*self._next_batch())
        self.network.train()
        return list(found.values())

    @property
    def loader_workers(self) -> int:
        return self._training.workers if isinstance(self._training, Loader) else 0

    def whole_waves(self, steps: int, block: int) -> int:
        """At least `steps`. Workers that cannot keep up deliver in waves, a batch each, so part of one misleads."""
        least = max(steps, WAVES * self.loader_workers / len(self.passes))
        return _rounded_up(least, math.lcm(block, self.loader_workers or 1))

    def drain_loader(self) -> None:
        """What its workers made while other steps were timed would make a slow loader look fast."""
        ready = (PREFETCH + 2) * self.loader_workers
        for _ in range(_rounded_up(ready, len(self.passes))):
            self.pulse.beat()
            self._next_batch()

    def take(self, steps: int) -> None:
        """As the training loop does, up to the point where the device has finished them."""
        reports = Reports(self.world)
        for left in reversed(range(steps)):
            meets = not left or self.must_meet()
            totals = self.step(meets)
            reports.send(self.steps_done, totals, self.world.connected and self.pulse.stop_requested, False, not meets)
            if meets and any(report.stop for report in reports.receive(not left or self.combiner.period > 1)):
                raise Stopped
        self.samples.clear()


def _alone(task: Task, together: Timed) -> Timed:
    """This rank's share of the run, as a run of its own."""
    spec = task.spec
    share = sum(map(len, together.passes))
    dense_batch = spec.dense_batch and share * spec.dense_batch // spec.batch
    own = task_alone(task, together.compute, batch=share, dense_batch=dense_batch)
    return Timed(own, Alone(device=together.world.device), together.pulse)


def _time(trainer: Timed, loads: bool, steps: int, world: World) -> tuple[float, float]:
    """For a step: the slowest rank's seconds, and the bytes that the mean rank sent over TCP."""
    trainer.loads = loads
    if loads:
        trainer.drain_loader()
    trainer.take(1)
    received = connections.bytes_received()
    if any(world.gather(trainer.pulse.stop_requested)):
        raise Stopped
    started = time.perf_counter()
    trainer.take(steps)
    seconds = max(world.gather(time.perf_counter() - started))
    return seconds / steps, statistics.fmean(world.gather(connections.bytes_received() - received)) / steps


def _rounds(task: Task, timing: Timing, together: Timed) -> Rows:
    spec, world = task.spec, together.world
    alone = _alone(task, together) if world.connected else None
    for trainer in filter(None, (together, alone)):
        trainer.loads = trainer is together
        trainer.take(timing.warmup_steps)
        together.pulse.beat(Phase.STARTING)
        world.gather(None)
    if timing.link_mbit:
        connections.slow_to(timing.link_mbit)
    block, rows = getattr(spec.sync, "every", 1), []
    steps = _rounded_up(timing.steps, block)
    loading_steps = max(world.gather(together.whole_waves(steps, block)))
    over_tcp = world.device.type == "cpu" or timing.link_mbit
    for number in range(1, timing.rounds + 1):
        step_s, _ = _time(together, True, loading_steps, world)
        preloaded_s, sent = _time(together, False, steps, world)
        compute_s = _time(alone, False, steps, world)[0] if alone else preloaded_s
        parts = StepTime(compute_s, preloaded_s - compute_s, step_s - preloaded_s)
        columns = parts.columns(spec, world.size, together.real_steps_per_epoch)
        rows.append({"round": number, **columns, "sent_bytes": sent if over_tcp else ""})
    return rows


def _all_reduces(trainer: Timed) -> Rows:
    size, rows = gradient_bytes(trainer.spec, trainer.footprint.parameters), []
    busy = []

    def all_reduce(values: torch.Tensor) -> None:
        started = time.process_time()
        trainer.combiner.all_reduce(values)
        busy.append(time.process_time() - started)

    for wanted in (*MESSAGE_BYTES, size):
        values, times = torch.empty(max(1, wanted // 4), device=trainer.world.device), []
        for _ in range(1 + PROBES):
            trainer.pulse.beat()
            times.append(time_once(all_reduce, values, trainer.world))
        rows.append(
            {
                "bytes": values.nbytes,
                "seconds": statistics.median(times[1:]),
                "cpu_s": statistics.median(busy[-PROBES:]),
            }
        )
    return rows


def _shares_cores(trainer: Timed) -> bool:
    """Nodes that are containers of one machine have the same boot id."""
    machine = Path("/proc/sys/kernel/random/boot_id").read_text()
    ranks = trainer.world.gather((machine, os.sched_getaffinity(0), trainer.compute.threads))
    here = [(cores, threads) for other, cores, threads in ranks if other == machine]
    crowded = sum(threads for _, threads in here) > len(set().union(*(cores for cores, _ in here)))
    return any(trainer.world.gather(crowded))


def _write(run: Run, name: str, rows: Rows) -> None:
    run.log(name).unlink(missing_ok=True)
    log = CsvLog(run.log(name), list(rows[0]), 0)
    for row in rows:
        log.add({column: f"{value:.6g}" if isinstance(value, float) else value for column, value in row.items()})
    log.flush(durable=True)


def time_steps(task: Task, world: World, pulse: Pulse, launch: Mapping[str, Any] | None = None) -> Outcome:
    """A timing that is stopped starts again, so that all its rounds are from the same nodes."""
    timing = task.spec.timing
    assert timing
    trainer = Timed(task, world, pulse)
    attempt = Attempt(task, trainer, launch or {})
    try:
        logs = {"timing": _rounds(task, timing, trainer)}
        if world.connected and not timing.link_mbit:
            logs["allreduce"] = _all_reduces(trainer)
        buckets = buckets_of(trainer.layers() or [(1, 1)])
    except Stopped:
        attempt.end("stopped")
        return "stopped"
    except Exception:
        with suppress(OSError):  # the disk may be the cause
            attempt.end("failed")
        raise
    facts = {"shared_cores": _shares_cores(trainer), "footprint": asdict(trainer.footprint), "buckets": buckets}
    if world.leader:
        for name, rows in logs.items():
            _write(task.run, name, rows)
        attempt.end("finished")
        recorded = {name: attempt.record.get(name) for name in ("started", *RECORDED)}
        task.run.finish({"state": "finished", "steps": timing.rounds, **recorded, **facts})
    world.gather(None)
    return "finished"
