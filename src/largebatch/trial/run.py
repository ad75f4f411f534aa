"""The trial: each fast path in turn is added to those kept so far, and stays if it is right and clearly faster."""

import time

import torch

from largebatch.fast_paths import CUDA_GRAPHS, FastPath
from largebatch.privacy import without_names
from largebatch.task import Task
from largebatch.train.alone import Alone
from largebatch.trial.agreement import disagreement
from largebatch.trial.isolation import CandidateFailed, Tick, measure_apart
from largebatch.trial.subject import Subject
from largebatch.trial.verdicts import Outcome, Trial, Verdict

MIN_GAIN = 0.03  # of a pass's time; two processes that run the same code differ by less
PATIENCE = 3  # a candidate may take this many times as long as the stock path did, and the site's stall_timeout_s
# Rough figures, which decide only whether a run is long enough to repay a trial.
PROCESS_S = 15.0
COMPILATION_S = 60.0
EXPECTED_GAIN = 1 / 3


def try_fast_paths(task: Task, device: torch.device, tick: Tick = lambda: None) -> Trial:
    """Try every path that applies to the task on one rank, however short the run is. Nothing is stored."""
    subject = Subject.of(task, Alone(device=device))
    return run_trial(subject, subject.applicable_paths(), tick)


def repays_trial(subject: Subject, paths: tuple[FastPath, ...]) -> bool:
    """Graphs share the compilation before them, and the run itself would have paid for one."""
    compilations = sum(path != CUDA_GRAPHS for path in paths) if subject.compute.compile else 0
    processes = 2 + len(paths)
    return EXPECTED_GAIN * subject.run_s > processes * PROCESS_S + compilations * COMPILATION_S


def run_trial(subject: Subject, paths: tuple[FastPath, ...], tick: Tick) -> Trial:
    """Raises `CandidateFailed` if the stock path itself fails, since nothing can be judged then."""
    site, device = subject.task.site, subject.device
    started = time.monotonic()
    exact = measure_apart(subject.reference(), device, False, site.startup_timeout_s, tick)
    stock = measure_apart(subject.candidate(()), device, True, site.startup_timeout_s, tick)
    if not all(values.isfinite().all() for values in (*exact.values.values(), *stock.values.values())):
        raise CandidateFailed("crashed", "gave values that are not finite")
    limit_s = min(site.startup_timeout_s, site.stall_timeout_s + PATIENCE * (time.monotonic() - started))

    kept: tuple[FastPath, ...] = ()
    best_s, verdicts = stock.pass_s, []
    for path in paths:
        try:
            fast = measure_apart(subject.candidate((*kept, path)), device, True, limit_s, tick)
        except CandidateFailed as failure:
            verdicts.append(Verdict(path, failure.outcome, without_names(str(failure)), best_s))
            continue
        outcome, detail = _judge(disagreement(fast.values, stock.values, exact.values), fast.pass_s, best_s)
        verdicts.append(Verdict(path, outcome, detail, best_s, fast.pass_s))
        if outcome == "kept":
            kept, best_s = (*kept, path), fast.pass_s
    return Trial(subject.key(paths), tuple(verdicts), round(time.monotonic() - started, 1))


def _judge(fault: str | None, pass_s: float, before_s: float) -> tuple[Outcome, str]:
    if fault:
        return "wrong", f"wrong: {fault}"
    times = f"{1e3 * pass_s:.3g} ms a pass against {1e3 * before_s:.3g} ms"
    if pass_s > (1 - MIN_GAIN) * before_s:
        return "slower", f"not clearly faster: {times}"
    return "kept", times
