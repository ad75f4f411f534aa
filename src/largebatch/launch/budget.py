"""What a plan costs: device-hours spent and left, time limits, and disk space."""

import math
from dataclasses import dataclass
from datetime import datetime

from largebatch.cost.fit import Observation, fit
from largebatch.cost.model import Model, kind_of
from largebatch.cost.traffic import gradient_bytes
from largebatch.files import read_json
from largebatch.launch.batch import Batch
from largebatch.launch.hardware import setup_of
from largebatch.launch.plan import Plan, PlannedRun
from largebatch.profile import Profile
from largebatch.recipe import Adam
from largebatch.store import Run, last_row

CHECKPOINTS_AT_ONCE = 3  # two are kept while a third is written
RUN_START_S = 60
MARGIN, UNTIMED_MARGIN = 1.5, 3.0  # on a job's time


@dataclass(frozen=True)
class Speed:
    images_per_s: float
    measured: bool


def _kind(planned: PlannedRun) -> tuple[object, ...]:
    """Runs of one kind take the same time per image."""
    spec, placement = planned.task.spec, planned.task.placement
    timing = spec.timing and spec.timing.model_dump_json()
    return kind_of(spec), spec.batch, (spec.measure, spec.dense_batch, spec.sync, timing), placement.ranks


def model_of(plan: Plan) -> Model:
    """Fitted to the timings that the results folder holds from this site."""
    site = setup_of(plan.profile, look_up_host=False).site
    timings = [run for run in plan.store.timings() if (setup := run.setup()) and setup.site == site]
    return fit(setup_of(plan.profile, plan.choices, bool(timings)), filter(None, map(Observation.of, timings)))


def speeds(plan: Plan, model: Model | None = None) -> dict[str, Speed]:
    """By run id. An outside model that has neither run nor been checked has none."""
    own, by_kind = {}, {}
    for planned in plan.runs:
        if (row := last_row(planned.task.run.metrics_csv)) and not planned.task.run.was_simulated():
            own[planned.task.run.id] = by_kind[(*_kind(planned)[:-1], int(row["ranks"]))] = float(row["images_per_s"])
    found, model = {}, model or model_of(plan)
    for planned in plan.runs:
        task = planned.task
        if rate := by_kind.get(_kind(planned)) and own.get(task.run.id, by_kind[_kind(planned)]):
            found[task.run.id] = Speed(rate, True)
        elif predicted := _predicted(planned, model):
            found[task.run.id] = predicted
    return found


def _predicted(planned: PlannedRun, model: Model) -> Speed | None:
    spec = planned.task.spec
    work = model.work(spec, planned.footprint)
    return Speed(spec.batch / model.step(spec, planned.task.placement, work).total_s, False) if work else None


def seconds_left(planned: PlannedRun, step: int, speed: Speed | None) -> float | None:
    if planned.task.settled:
        return 0.0
    if speed is None or planned.total_steps is None:
        return None
    last = min(planned.total_steps, planned.task.stop_after or planned.total_steps)
    return max(0, last - step) * planned.task.spec.batch / speed.images_per_s


def with_time_limits(plan: Plan, batches: list[Batch]) -> list[Profile]:
    """For each batch, the profile with the time that its longest job needs, if that is less than the site allows.

    A short job starts sooner. One that proves too short resumes, as at any time limit.
    """
    profile, model = plan.profile, model_of(plan)
    known = speeds(plan, model)
    planned = {each.task.run.id: each for each in plan.runs}

    def seconds(run: Run) -> float:
        """A measured speed can only lengthen it, since the folder's runs may come from a faster cluster."""
        each, step = planned[run.id], run.saved_step()
        predicted, measured = (
            seconds_left(each, step, speed) for speed in (_predicted(each, model), known.get(run.id))
        )
        if predicted is None:
            return math.inf
        margin = MARGIN if kind_of(each.task.spec) in model.works else UNTIMED_MARGIN
        return RUN_START_S + max(margin * predicted, MARGIN * (measured or 0))

    def minutes(batch: Batch) -> int:
        if batch.timed and any(task.spec.timing and task.spec.timing.link_mbit for task in batch.tasks):
            return profile.time_limit_minutes
        longest = max(sum(seconds(task.run) for task in lane) for lane in batch.lanes)
        needed = (longest + profile.startup_timeout_s + profile.warning_s) / 60
        return math.ceil(min(needed, profile.time_limit_minutes))

    return [profile.replace(time_limit_minutes=minutes(batch)) for batch in batches]


def rank_hours_spent(run: Run) -> float:
    """Over all attempts, lost work included. A rank is a GPU where the site has them."""
    seconds = 0.0
    for attempt in map(read_json, run.attempt_paths()):
        lasted = datetime.fromisoformat(attempt["ended"] or attempt["seen"]) - datetime.fromisoformat(
            attempt["started"]
        )
        seconds += lasted.total_seconds() * attempt["ranks"]
    return seconds / 3600


def disk_bytes(plan: Plan) -> tuple[int, int]:
    """What the unfinished runs' checkpoints need in the end, and at most while all of them run."""
    sizes = [
        (3 if isinstance(run.task.spec.optimizer, Adam) else 2)
        * gradient_bytes(run.task.spec, run.footprint.parameters)
        for run in plan.runs
        if run.footprint and not (run.task.run.result() or run.task.spec.measure or run.task.spec.timing)
    ]
    return sum(sizes), CHECKPOINTS_AT_ONCE * sum(sizes)
