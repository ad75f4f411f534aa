"""Cancelling the jobs of named runs, and no others."""

from collections.abc import Sequence

from largebatch.errors import UserError
from largebatch.launch import origins, slurm
from largebatch.launch.origins import Origin
from largebatch.store import Run, Store


def _came_from(run: Run, asked_from: Sequence[Origin]) -> bool:
    return any(origin.covers(other) for origin in asked_from for other in origins.recorded(run))


def has_jobs_from(store: Store, origin: Origin) -> bool:
    return any(_came_from(store.run(run_id), [origin]) for run_id in slurm.jobs_by_run(store, with_stranded=True))


def cancel(store: Store, stems: Sequence[str], asked_from: Sequence[Origin]) -> list[str]:
    """Cancel the unfinished runs whose ids start with one of `stems`, or that were submitted from one of
    `asked_from`. Returns the jobs' ids."""
    queued = slurm.jobs_by_run(store, with_stranded=True)
    unfinished = {run_id for run_id in queued if not store.run(run_id).result()}
    wanted = {each for each in unfinished if each.startswith(tuple(stems)) or _came_from(store.run(each), asked_from)}
    jobs = {job.id: job for run_id in sorted(wanted) for job in queued[run_id]}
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
