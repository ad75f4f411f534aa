"""A run that measures its parents' weights. It is launched, stopped and resumed like one that trains."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from largebatch.measure.sharpness import Function, sharpness
from largebatch.measure.surface import Surface, Vector
from largebatch.measures import Interpolation, Sharpness
from largebatch.pulse import Pulse, Stopped
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train import checkpoint
from largebatch.train.attempt import Attempt
from largebatch.train.logs import CsvLog
from largebatch.train.loop import Outcome


class Journal:
    """The evaluations so far, which are the run's steps. L-BFGS-B cannot be saved, but it can be replayed."""

    def __init__(self, task: Task, surface: Surface) -> None:
        self.task, self.surface = task, surface
        self.on_save: Callable[[], None] = lambda: None
        path = checkpoint.newest_whole(task.run)
        self.results: list[Any] = checkpoint.load(task.run, path)["results"] if path else []
        self.asked = 0
        self.save_due = checkpoint.next_due(0)
        surface.steps_done = len(self.results)

    def next(self, evaluate: Callable[[], Any]) -> Any:
        if self.asked == len(self.results):
            if self.asked >= (self.task.stop_after or math.inf):
                raise Stopped
            self.results.append(evaluate())
            self.surface.steps_done = step = len(self.results)
            if time.monotonic() > self.save_due or step % (self.task.checkpoint_steps or math.inf) == 0:
                self.save()
        self.asked += 1
        return self.results[self.asked - 1]

    def remembered(self, function: Function) -> Function:
        def as_saved(point: Vector) -> tuple[float, torch.Tensor]:
            loss, gradient = function(point)
            return loss, torch.from_numpy(gradient).to(self.surface.compute.weight_type)

        def call(point: Vector) -> tuple[float, Vector]:
            loss, gradient = self.next(lambda: as_saved(point))
            return loss, gradient.double().numpy()

        return call

    def save(self) -> None:
        started = time.monotonic()
        if len(self.results) > self.task.run.saved_step():
            checkpoint.save(self.task.run, {"step": len(self.results), "results": self.results})
            self.on_save()
        self.save_due = checkpoint.next_due(time.monotonic() - started)


def path_point(start: Vector, end: Vector, alpha: float, path: str) -> Vector:
    """Keskar et al., section 2.2.1."""
    if path == "linear":
        return (1 - alpha) * start + alpha * end
    return math.cos(alpha * math.pi / 2) * start + math.sin(alpha * math.pi / 2) * end


def _rows(task: Task, surface: Surface, journal: Journal) -> list[dict[str, float]]:
    settings = task.spec.measure
    # The first parent is loaded last, so the network keeps its frozen weights and buffers.
    *others, point = map(surface.weights_of, reversed(task.parents))
    if isinstance(settings, Sharpness):
        return sharpness(surface.loss_and_gradient, point, settings, task.spec.seed, journal.remembered)
    if not isinstance(settings, Interpolation):
        return [journal.next(lambda: surface.score(point))]

    def at(alpha: float) -> dict[str, float]:
        return {
            "alpha": alpha,
            **journal.next(lambda: surface.score(path_point(point, others[0], alpha, settings.path))),
        }

    return list(map(at, np.linspace(-1, 2, settings.points).tolist()))


def measure(task: Task, world: World, pulse: Pulse, launch: Mapping[str, Any] | None = None) -> Outcome:
    surface, run = Surface(task, world, pulse), task.run
    journal = Journal(task, surface)
    attempt = Attempt(task, surface, launch or {})
    journal.on_save = attempt.still_running
    try:
        rows = _rows(task, surface, journal)
    except Stopped:
        journal.save()
        halted: Outcome = "paused" if task.settled else "stopped"
        attempt.end(halted)
        return halted
    except Exception:
        with suppress(OSError):  # the disk may be the cause
            attempt.end("failed")
        raise
    outcome: Outcome = "finished" if math.isfinite(rows[-1].get("sharpness", 0)) else "diverged"
    run.measure_csv.unlink(missing_ok=True)
    log = CsvLog(run.measure_csv, list(rows[0]), 0)
    for row in rows:
        log.add(row)
    log.flush(durable=True)
    attempt.end(outcome)
    run.finish({"state": outcome, "steps": len(rows)})
    for path in run.checkpoints():
        path.unlink()
    return outcome
