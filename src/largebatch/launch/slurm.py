"""Asking SLURM about the queue, which needs no accounting."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from largebatch.errors import UserError
from largebatch.launch import failures
from largebatch.launch.batch import PREFIX, Submitted
from largebatch.store import Run, Store

TIMEOUT_S = 120


class NoAnswer(UserError):
    """A SLURM command failed, which a busy controller makes them do now and then."""


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    reason: str
    runs: list[str]  # in the order in which it trains them
    stop_after: int | None = None  # the step at which it pauses them

    @property
    def is_ending(self) -> bool:
        """SLURM is stopping its processes. It stays in the queue until they have gone."""
        return self.state == "COMPLETING"


def available() -> bool:
    return shutil.which("squeue") is not None


def call(*command: str) -> str:
    if not shutil.which(command[0]):
        raise UserError(f"{command[0]} is not on this machine's PATH. Run this on the cluster's login node.")
    # A user's SQUEUE_* and like defaults would filter what the command sees.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(f"{command[0].upper()}_")}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_S, env=environment
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{command[0]} gave no answer in {TIMEOUT_S} s") from None
    if done.returncode:
        raise NoAnswer(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


def _queue(*selection: str, fields: str) -> list[list[str]]:
    listing = call("squeue", "--noheader", "--all", "--array", f"--format={fields}", *selection)
    return [line.split("|", fields.count("|")) for line in listing.splitlines()]


def own_job_count() -> int:
    return len(_queue("--me", fields="%i"))


def _is_past(run: Run, job_id: str) -> bool:
    """Whether a job of several runs has paused this one, or given up on it."""
    cause, attempt = failures.first_cause(run), run.last_attempt() or {}
    return bool(cause and cause.kind == "fatal") or (attempt.get("outcome"), attempt.get("job_id")) == (
        "paused",
        job_id,
    )


def jobs_by_run(store: Store, with_stranded: bool = False) -> dict[str, list[Job]]:
    """The jobs in the queue that hold each run of this results folder: a running one first, and then by age.

    A copy of a results folder has no jobs. The jobs of a folder that was moved are stranded: they cannot find it.
    """
    listed = [Submitted.read(path.parent) for path in store.launch_folder.glob(f"{PREFIX}*/batch.json")]
    # A batch whose runs have all ended needs no scheduler to answer.
    batches = {
        batch.folder.name: batch
        for batch in listed
        if batch.place == "original" or (with_stranded and batch.place == "moved")
        if not all(store.run(run_id).result() for lane in batch.lanes for run_id in lane)
    }
    if not batches or not available():
        return {}
    found: dict[str, list[Job]] = {}
    for name, job_id, state, reason in _queue(f"--name={','.join(batches)}", fields="%j|%i|%T|%r"):
        lane = batches[name].lanes[int(job_id.partition("_")[2] or 0)]
        held = [run_id for run_id in lane if len(lane) == 1 or not _is_past(store.run(run_id), job_id)]
        job = Job(job_id, state, reason, held, batches[name].stop_after)
        for run_id in job.runs:
            found.setdefault(run_id, []).append(job)
    return {run_id: sorted(jobs, key=_running_then_oldest) for run_id, jobs in found.items()}


def _running_then_oldest(job: Job) -> tuple[bool, int]:
    return job.state != "RUNNING", int(job.id.partition("_")[0])
