"""What ghost BN, LARS, and logging with checkpoints each add to a step."""

import multiprocessing
import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from experiments import EXPERIMENTS, device, make_data, our_task, our_trainer, sized
from photos import CLASSES
from race import Rules, steps_per_s

from largebatch.catalogue import DATA_SETS
from largebatch.fast_paths import FAST_PATHS
from largebatch.measure.timing import Timed
from largebatch.optim.optimizer import Optimizer
from largebatch.papers import goyal
from largebatch.process import CPU_ENVIRONMENT
from largebatch.recipe import LARS
from largebatch.spec import RunSpec
from largebatch.train import checkpoint
from largebatch.train.loop import Loop

UPDATES = 15


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if device().type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _lars_s(trainer: Timed) -> float:
    """The updates alone, since whole steps vary by more than their difference."""
    settings, medians = trainer.spec.optimizer, []
    for each in (LARS(lr=settings.lr, weight_decay=settings.weight_decay), settings):
        optimizer, times = Optimizer(each, trainer.network), []
        for _ in range(UPDATES):
            _seconds(
                lambda: [setattr(weight, "grad", weight.detach().clone()) for weight in trainer.network.parameters()]
            )
            times.append(_seconds(lambda: optimizer.step(1e-6)))  # noqa: B023
        optimizer.clear_gradients()
        medians.append(statistics.median(times))
    return medians[0] - medians[1]


def _bookkeeping_share(trainer: Timed, loop: Loop, steps: int, step_s: float) -> float:
    """The loop's own time in a step, and the whole of a checkpoint's, background included, as often as one is due."""
    spent: Counter[str] = Counter()

    def clock(owner: object, name: str) -> Any:
        real = getattr(owner, name)

        def clocked(*arguments: object, **options: object) -> object:
            started = time.perf_counter()
            result = real(*arguments, **options)
            spent[name] += time.perf_counter() - started
            return result

        return patch.object(owner, name, clocked)

    loop.task = replace(loop.task, stop_after=trainer.steps_done + steps)
    # On a GPU, the host waits for the device as it receives the reports.
    with clock(trainer, "step"), clock(torch.cuda.Event, "synchronize"), clock(loop, "_save"):
        logging_s = _seconds(loop.run) - spent.total()
    interval_s = checkpoint.next_due(spent["_save"]) - time.monotonic()
    return logging_s / steps / step_s + spent["_save"] / interval_s


def _measure(spec: RunSpec, plain_batch: int, pack: Path, folder: Path, rules: Rules) -> list[str]:
    """Plain BN normalises passes of `plain_batch` whole. On a GPU, ghost BN takes passes of the same size."""
    on_gpu = {"micro_batch": plain_batch, "fast_paths": FAST_PATHS} if device().type == "cuda" else {}
    task = our_task(spec, pack, folder, **on_gpu)
    folder.mkdir()
    ghost, plain = our_trainer(task), our_trainer(replace(task, spec=spec.replace(ghost_batch=plain_batch)))
    for trainer in (ghost, plain):
        trainer.loads = False
        trainer.take(rules.warm_up_steps)
    rounds = [[steps_per_s(trainer, rules.round_s) for trainer in (ghost, plain)] for _ in range(rules.rounds)]
    step_s = 1 / statistics.median(ours for ours, _ in rounds)
    costs = sorted(1 - ours / theirs for ours, theirs in rounds)
    steps = max(1, round(rules.round_s / step_s))
    bookkeeping = _bookkeeping_share(ghost, Loop(task, ghost, {}), steps, step_s)
    return [
        f"Shares of a step of {1000 * step_s:,.1f} ms: {spec.model}, batch {spec.batch}",
        f"  BN over {spec.group} against plain BN over {plain_batch}: {statistics.median(costs):+.1%} "
        f"({costs[0]:+.1%} to {costs[-1]:+.1%})",
        f"  LARS against SGD: {_lars_s(ghost) / step_s:+.1%}",
        f"  logging and checkpoints: {bookkeeping:+.1%}",
    ]


def overheads(photos: Path | None, folder: Path, rules: Rules, tiny: bool) -> dict[str, Any]:
    large = sized(EXPERIMENTS["resnet-50"], tiny)
    pack = make_data(replace(large, images=max(large.spec.batch, CLASSES)), photos, folder).pack
    small = goyal.at_batch(goyal.recipe("small"), 1024)
    short_rounds = replace(rules, rounds=5 * rules.rounds, round_s=rules.round_s / 10)
    lines = []
    for arguments in (
        (large.spec, large.chunked_pass, pack, folder / "large", rules),
        (small, 512, DATA_SETS[small.data].embedded, folder / "small", short_rounds),
    ):
        with (
            patch.dict(os.environ, CPU_ENVIRONMENT),
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            lines += pool.submit(_measure, *arguments).result()
    return {"lines": lines}
