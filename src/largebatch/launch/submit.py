"""Starting what a plan still lacks. Repeating it, even from two shells at once, adds nothing twice."""

import math
import shlex
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from largebatch import privacy
from largebatch.errors import UserError
from largebatch.files import make_untracked, write_text
from largebatch.launch import budget, code, failures, origins, slurm
from largebatch.launch.batch import Batch, make_batches
from largebatch.launch.local import run_locally
from largebatch.launch.models import check_models
from largebatch.launch.partitions import cancels_when_preempting, exceeded_limit
from largebatch.launch.plan import Plan, PlannedRun
from largebatch.launch.slurm import Job
from largebatch.locks import locked
from largebatch.profile import Profile
from largebatch.report import definitions
from largebatch.store import Run
from largebatch.task import Task

if TYPE_CHECKING:
    from largebatch.launch.sbatch import Script

LOCK_PATIENCE_S = 600
FORGET_ALLOCATION = 'for name in "${!SLURM_@}" "${!SBATCH_@}"; do [[ $name == SLURM_CONF* ]] || unset "$name"; done'


@dataclass(frozen=True)
class Guards:
    max_gpu_hours: float | None = None
    same_model: bool = False  # the user's word that an edit of the model changes nothing


@dataclass(frozen=True)
class Submission:
    started: int  # runs
    job_ids: list[str]
    left_out: frozenset[str] = frozenset()  # the runs for which the queue had no room
    models: Mapping[str, str] = field(default_factory=dict)  # by run id, the digest of the user's model


def submit(plan: Plan, guards: Guards, tick: Callable[[], None] = lambda: None) -> Submission:
    """Queue the runs on a SLURM site. Elsewhere, train them and return when they have ended."""
    if plan.profile.scheduler == "local":
        with accepted(plan, guards) as (tasks, models):
            pass
        if tasks:
            run_locally(tasks, plan.profile, tick)
        return Submission(len(tasks), [], models=models)
    from largebatch.launch.sbatch import script_for

    if not slurm.available() and not plan.obstacles:
        raise UserError("the profile is for SLURM, and squeue is not on PATH. Run this on the cluster's login node.")
    with accepted(plan, guards) as (tasks, models):
        _check_partition(plan.profile, tasks)
        # A successor's id is the later one, and it is the one that a child must wait for.
        job_of = {run_id: jobs[-1].id for run_id, jobs in slurm.jobs_by_run(plan.store).items()}
        job_ids, left_out = [], {task.run.id for task in tasks}
        batches = make_batches(tasks, plan.profile, plan.store, _room(plan))
        for batch, profile in zip(batches, budget.with_time_limits(plan, batches), strict=True):
            script = script_for(batch, profile, _earlier_jobs(batch, plan, job_of))
            code.freeze(plan.store)
            batch.write()
            job_ids.append(script.send())
            job_of |= _job_of_each_run(batch, job_ids[-1])
            left_out -= {task.run.id for task in batch.tasks}
    return Submission(len(tasks) - len(left_out), job_ids, frozenset(left_out), models)


def _check_partition(profile: Profile, tasks: list[Task]) -> None:
    """By default sbatch accepts a job above its partition's limits, which then waits for ever. A QOS may lift them."""
    if not tasks:
        return
    nodes = max(task.placement.nodes for task in tasks)
    if not profile.qos and (limit := exceeded_limit(profile.partition, nodes, profile.time_limit_minutes)):
        raise UserError(
            f"a job of {nodes} nodes for {profile.time_limit_minutes} minutes is above {limit}. Lower max_ranks or "
            "time_limit_minutes in the profile, or name a qos that lifts the limit."
        )
    if profile.requeue and cancels_when_preempting(profile.partition):
        raise UserError(
            "the partition has PreemptMode=CANCEL, so a preempted job cannot be requeued. Set requeue = false in "
            "the profile, and each job will queue a successor."
        )


def _earlier_jobs(batch: Batch, plan: Plan, job_of: dict[str, str]) -> list[str]:
    """A run waits for its parents, and for a job of its own that will pause or is ending. A timing waits for the
    whole grid, which would share its network and disks."""
    if batch.timed:
        jobs = (job_of[each.task.run.id] for each in plan.runs if each.task.run.id in job_of)
        return list(dict.fromkeys(job.partition("_")[0] for job in jobs))
    awaited = [*batch.tasks[0].parents, *(task.run for task in batch.tasks)]
    return list(dict.fromkeys(job_of[run.id] for run in awaited if run.id in job_of))


def _job_of_each_run(batch: Batch, job_id: str) -> dict[str, str]:
    return {
        task.run.id: f"{job_id}_{index}" if len(batch.lanes) > 1 else job_id
        for index, lane in enumerate(batch.lanes)
        for task in lane
    }


def _room(plan: Plan) -> int | None:
    if plan.profile.max_queued_jobs is None:
        return None
    if plan.profile.requeue:
        return max(0, plan.profile.max_queued_jobs - slurm.own_job_count())
    return max(0, plan.profile.max_queued_jobs // 2 - slurm.own_job_count())  # each job will add a successor


def _as_launched(task: Task) -> Task:
    """A job finds the user's model in the run's folder, and never where it was submitted from."""
    return replace(task, code=code.provenance(), module_folders=())


def _lasting_jobs(plan: Plan) -> dict[str, list[Job]]:
    """By run id. A job that was just cancelled is still listed, and will train no further."""
    queued = slurm.jobs_by_run(plan.store)
    lasting = {run_id: [job for job in jobs if not job.is_ending] for run_id, jobs in queued.items()}
    return {run_id: jobs for run_id, jobs in lasting.items() if jobs}


def _last_step(order: Task | Job) -> float:
    return order.stop_after or math.inf


def _refuse_longer_jobs(plan: Plan, jobs: Mapping[str, list[Job]]) -> None:
    for task in (planned.task for planned in plan.runs if not planned.task.settled):
        for job in jobs.get(task.run.id, ()):
            if _last_step(job) > _last_step(task):
                raise UserError(
                    f"run {task.run.id} would not pause at step {task.stop_after}: job {job.id} is set to train it "
                    "further. Cancel it first."
                )


def _missing(plan: Plan, jobs: Mapping[str, list[Job]]) -> list[PlannedRun]:
    """The runs that neither are, nor will by a job in the queue come, as far as was asked."""
    missing: dict[Run, PlannedRun] = {}
    for planned in plan.runs:
        task = planned.task
        parent_will_pause = task.stop_after and not all(parent.result() for parent in task.parents)
        has_job = any(_last_step(job) >= _last_step(task) for job in jobs.get(task.run.id, ()))
        # Its job would start, and fail, before the parent's new job has ended.
        job_is_too_early = any(parent in missing for parent in task.parents)
        if not (task.settled or parent_will_pause) and (job_is_too_early or not has_job):
            missing[task.run] = planned
    return list(missing.values())


def scripts(plan: Plan) -> list[tuple[Batch, "Script"]]:
    """What `submit` would send to an empty queue, but for the ids of parents' jobs."""
    from largebatch.launch.sbatch import script_for

    limit = plan.profile.max_queued_jobs
    tasks = [_as_launched(run.task) for run in _missing(plan, _lasting_jobs(plan))]
    batches = make_batches(tasks, plan.profile, plan.store, limit and limit // (1 if plan.profile.requeue else 2))
    profiles = budget.with_time_limits(plan, batches)
    return [(batch, script_for(batch, profile)) for batch, profile in zip(batches, profiles, strict=True)]


def write_scripts(plan: Plan, guards: Guards, folder: Path) -> list[Path]:
    """Standalone sbatch scripts, and last a shell script that submits them all with their dependencies."""
    if plan.profile.scheduler != "slurm":
        raise UserError("--sbatch needs a SLURM profile: pass --cluster FILE")
    paths = []
    job_of: dict[str, str] = {}
    lines = ["#!/bin/bash", "set -eo pipefail", FORGET_ALLOCATION, 'cd "$(dirname "$0")"']
    with accepted(plan, guards):
        for number, (batch, script) in enumerate(scripts(plan), 1):
            code.freeze(plan.store)
            batch.write()
            paths.append(folder / f"{number:02d}-{batch.name}.sbatch")
            write_text(paths[-1], script.text)
            jobs = _earlier_jobs(batch, plan, job_of)
            after = ":".join([" --dependency=afterany", *jobs]) if jobs else ""
            lines.append(f'job{number}=$(sbatch --parsable{after} {shlex.quote(paths[-1].name)} | cut -d";" -f1)')
            job_of |= _job_of_each_run(batch, f"${{job{number}}}")
    write_text(folder / "submit-all.sh", "\n".join(lines) + "\n")
    return [*paths, folder / "submit-all.sh"]


@contextmanager
def accepted(plan: Plan, guards: Guards) -> Iterator[tuple[list[Task], dict[str, str]]]:
    """Check everything and set up the missing runs' folders. Then, holding the store's lock, yield their tasks, and
    by run id the digests of the user's models."""
    if plan.obstacles:
        raise UserError("\n".join(plan.obstacles))
    if guards.same_model and not any(planned.task.spec.own_model for planned in plan.runs):
        raise UserError("--same-model is for a model of your own, and these runs have none")
    definitions.require_own_names(plan.tables, plan.store)
    with tempfile.TemporaryDirectory() as workspace, ExitStack() as held:
        models = check_models(plan, Path(workspace))
        plan = models.plan
        make_untracked(plan.store.launch_folder)
        held.enter_context(
            locked(plan.store.launch_folder / ".lock", LOCK_PATIENCE_S, "another submission is still under way")
        )
        jobs = _lasting_jobs(plan)
        _refuse_longer_jobs(plan, jobs)
        if not guards.same_model:
            models.require_same(jobs)
        _check_budget(plan, guards)
        missing = _missing(plan, jobs)
        idle = [planned for planned in missing if not planned.task.run.has_writer()]
        privacy.write_rules(plan.store)
        for planned in idle:
            _set_up(planned)
        models.pin({planned.task.run.id for planned in idle}, jobs)
        _record_origins(plan, missing, jobs)
        for table in plan.tables:
            definitions.keep(table, plan.store, launched=True)
        digests = {run_id: sources[0].digest for run_id, sources in models.sources.items()}
        yield [_as_launched(planned.task) for planned in missing], digests


def _record_origins(plan: Plan, missing: list[PlannedRun], jobs: Mapping[str, list[Job]]) -> None:
    starting = {planned.task.run.id for planned in missing}
    for planned in plan.runs:
        run = planned.task.run
        if run.id in jobs:
            origins.record(run, [*origins.recorded(run), *planned.origins])
        elif run.id in starting:
            origins.record(run, planned.origins)


def _set_up(planned: PlannedRun) -> None:
    task, run = planned.task, planned.task.run
    assert planned.data
    run.create(task.spec, planned.data, task.parents, planned.setup)
    make_untracked(run.launch_folder)
    if not run.source_digests():
        privacy.write_run_rules(run)
    failures.clear(run)
    for stale in (run.micro_batch_limit, run.pack_link):
        stale.unlink(missing_ok=True)
    run.pack_link.symlink_to(task.pack)


def _check_budget(plan: Plan, guards: Guards) -> None:
    if guards.max_gpu_hours is not None:
        speeds = budget.speeds(plan)
        hours = sum(
            (budget.seconds_left(run, run.task.run.saved_step(), speeds.get(run.task.run.id)) or 0)
            * run.task.placement.ranks
            / 3600
            for run in plan.runs
        )
        if hours > guards.max_gpu_hours:
            raise UserError(
                f"the grid needs about {hours:.3g} more GPU-hours, which is above --max-gpu-hours "
                f"{guards.max_gpu_hours:g}. Narrow it with --only or --seeds, or raise the limit."
            )
