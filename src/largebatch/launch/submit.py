"""Starting what a plan still lacks. Repeating it, even from two shells at once, adds nothing twice."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from largebatch.errors import UserError
from largebatch.files import make_untracked, write_text
from largebatch.launch import budget, code, failures, own_model, slurm
from largebatch.launch.batch import Batch, make_batches
from largebatch.launch.local import run_locally
from largebatch.launch.own_model import CheckedModel
from largebatch.launch.partitions import cancels_when_preempting, exceeded_limit
from largebatch.launch.plan import Plan, PlannedRun
from largebatch.locks import locked
from largebatch.placement import GIB, check_group_fits
from largebatch.profile import Profile
from largebatch.store import AGAIN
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


def submit(plan: Plan, guards: Guards, tick: Callable[[], None] = lambda: None) -> Submission:
    """Queue the runs on a SLURM site. Elsewhere, train them and return when they have ended."""
    if plan.profile.scheduler == "local":
        with accepted(plan, guards) as tasks:
            pass
        if tasks:
            run_locally(tasks, plan.profile, tick)
        return Submission(len(tasks), [])
    from largebatch.launch.sbatch import script_for

    if not slurm.available() and not plan.obstacles:
        raise UserError("the profile is for SLURM, and squeue is not on PATH. Run this on the cluster's login node.")
    with accepted(plan, guards) as tasks:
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
    return Submission(len(tasks) - len(left_out), job_ids, frozenset(left_out))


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
    """A run waits for its parents. A timing waits for the whole grid, which would share its network and disks."""
    if batch.timed:
        jobs = (job_of[each.task.run.id] for each in plan.runs if each.task.run.id in job_of)
        return list(dict.fromkeys(job.partition("_")[0] for job in jobs))
    return list(dict.fromkeys(job_of[parent.id] for parent in batch.tasks[0].parents if parent.id in job_of))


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
    return replace(task, code=code.provenance(), module_folders=(task.run.frozen_model,) if task.spec.own_model else ())


def _missing(plan: Plan) -> list[PlannedRun]:
    queued = slurm.jobs_by_run(plan.store)
    return [
        run
        for run in plan.runs
        if not run.task.settled and run.task.run.id not in queued
        if not run.task.stop_after or all(parent.result() for parent in run.task.parents)  # else a parent will pause
    ]


def scripts(plan: Plan) -> list[tuple[Batch, "Script"]]:
    """What `submit` would send to an empty queue, but for the ids of parents' jobs."""
    from largebatch.launch.sbatch import script_for

    limit = plan.profile.max_queued_jobs
    tasks = [_as_launched(run.task) for run in _missing(plan)]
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
def accepted(plan: Plan, guards: Guards) -> Iterator[list[Task]]:
    """Check everything, then set up the missing runs' folders and yield their tasks, holding the store's lock."""
    if plan.obstacles:
        raise UserError("\n".join(plan.obstacles))
    plan, models = _check_models(plan, guards)
    make_untracked(plan.store.launch_folder)
    with locked(plan.store.launch_folder / ".lock", LOCK_PATIENCE_S, "another submission is still under way"):
        missing = _missing(plan)
        missing_ids = {planned.task.run.id for planned in missing}
        _check_budget(plan, guards)
        for planned in plan.runs:
            run = planned.task.run
            idle = run.id in missing_ids and not run.has_writer()
            if idle:
                _set_up(planned)
            if planned.task.spec.own_model and (idle or run.result()):
                own_model.record_source(run, models[run.id])
        yield [_as_launched(planned.task) for planned in missing]


def _set_up(planned: PlannedRun) -> None:
    task, run = planned.task, planned.task.run
    assert planned.data
    run.create(task.spec, planned.data, task.parents, planned.setup)
    make_untracked(run.launch_folder)
    failures.clear(run)
    for stale in (run.micro_batch_limit, run.pack_link):
        stale.unlink(missing_ok=True)
    run.pack_link.symlink_to(task.pack)


def _check_models(plan: Plan, guards: Guards) -> tuple[Plan, dict[str, CheckedModel]]:
    """The plan with the sizes of its outside models, and those models by run id."""
    checked: dict[str, CheckedModel] = {}
    models, runs = {}, []
    for planned in plan.runs:
        task, spec = planned.task, planned.task.spec
        if spec.own_model or not (task.settled or (spec.network and not spec.backbone)):
            needs = (spec.group == 1, bool(spec.noise_every or spec.adversarial))
            key = str(
                (spec.model, spec.arguments, spec.backbone, spec.transform, needs, task.pack, task.module_folders)
            )
            if key not in checked:
                checked[key] = own_model.check_model(task)
            model = models[task.run.id] = checked[key]
            if plan.profile.gpus_per_node and plan.profile.gpu_memory_gb:
                check_group_fits(spec, model.footprint, int(plan.profile.gpu_memory_gb * GIB))
            if not guards.same_model:
                for run_id in {task.run.id, task.run.id.replace(AGAIN, "")}:
                    own_model.require_same_source(plan.store.run(run_id), model)
            planned = replace(planned, footprint=model.footprint)
        runs.append(planned)
    return replace(plan, runs=runs), models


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


def cancel(plan: Plan) -> list[str]:
    """Cancel the jobs that hold this plan's unfinished runs, and return their ids."""
    queued = slurm.jobs_by_run(plan.store)
    named = tuple(run.stem for run in plan.runs)
    wanted = {run_id for run_id in queued if run_id.startswith(named)}
    unfinished = {run_id for run_id in queued if not plan.store.run(run_id).result()}
    jobs = {job.id: job for run_id in wanted & unfinished for job in queued[run_id]}
    for job in jobs.values():
        if others := set(job.runs) & unfinished - wanted:
            raise UserError(
                f"job {job.id} also holds run {min(others)}, which was not named. Name its table too, or use scancel."
            )
    # Waiting successors go first, or they would start when their predecessors end.
    job_ids = sorted(jobs, key=lambda job_id: jobs[job_id].state == "RUNNING")
    if job_ids:
        slurm.call("scancel", *job_ids)
    return job_ids
