"""Where each run of a plan stands, from its folder and the queue."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from largebatch.cost.model import Model
from largebatch.files import read_json
from largebatch.launch import budget, failures, slurm
from largebatch.launch.batch import PREFIX, Submitted, lanes_of
from largebatch.launch.plan import Plan, PlannedRun
from largebatch.launch.slurm import Job
from largebatch.launch.watchdog import log_path
from largebatch.pins.record import edited_files
from largebatch.store import Run, Store, last_row, read_rows

State = Literal["missing", "queued", "running", "stopped", "paused", "failed", "diverged", "finished", "other-model"]
ACTIVE: tuple[State, ...] = ("queued", "running")


@dataclass(frozen=True)
class RunStatus:
    run: str
    label: str
    state: State
    epoch: int
    epochs: int
    step: int
    steps: int | None
    val_top1_error: float | None
    average_precision: str | None  # a detector's score, in words
    images_per_s: float | None  # measured in its last epoch
    seconds_left: float | None
    time_is_measured: bool
    ranks: int
    gpu_hours_spent: float
    restarts: int
    job: str | None
    reason: str | None  # why it waits, why it failed, or what a measure found
    fast_paths_note: str | None = None  # which of the GPU's fast paths it does not use, and why

    @property
    def gpu_hours_left(self) -> float | None:
        return None if self.seconds_left is None else self.seconds_left * self.ranks / 3600

    @property
    def outcome(self) -> str:
        """A line on how it ended."""
        score = self.average_precision if self.val_top1_error is None else f"top-1 error {self.val_top1_error:.2f}%"
        detail = score if score and self.state == "finished" else self.reason or f"at step {self.step}"
        return f"{self.run}  {self.label}: {self.state}, {detail}"


def _stand_ins(planned: PlannedRun, store: Store) -> list[Run]:
    setup = planned.setup
    if planned.data and (not setup or setup.choices or planned.task.run.path.exists()):
        return []
    found = [run for run in store.find(planned.task.spec.hash) if run.id.startswith(planned.stem)]
    return [run for run in found if not (setup and (theirs := run.setup())) or setup.same_hardware(theirs)]


def with_existing_runs(plan: Plan) -> Plan:
    """Follow the folder's runs of the same spec where a pack is not at hand, or a timing had other options."""
    runs = []
    for planned in plan.runs:
        found = _stand_ins(planned, plan.store)
        runs += [replace(planned, task=replace(planned.task, run=run), data=run.data()) for run in found] or [planned]
    return replace(plan, runs=runs)


def statuses(plan: Plan, model: Model | None = None) -> list[RunStatus]:
    # The queue is read first, so a job that ends meanwhile is seen with its result and not as stopped.
    queued = slurm.jobs_by_run(plan.store)
    speeds = budget.speeds(plan, model)
    return [
        _status(planned, plan.store, queued.get(planned.task.run.id, []), speeds.get(planned.task.run.id))
        for planned in plan.runs
    ]


def statuses_as_asked(plan: Plan) -> list[RunStatus]:
    """As `statuses`, but a run of another version of the user's model than the one asked for shows no result."""
    found = []
    edited: dict[Run, list[str]] = {}
    for planned, status in zip(plan.runs, statuses(plan), strict=True):
        run = planned.task.run
        if status.step or status.state in (*ACTIVE, "finished", "diverged"):
            edited[run] = [name for parent in planned.task.parents for name in edited.get(parent, ())]
            if not planned.as_recorded:
                for task in planned.current:
                    edited[run] += edited_files(run, task.module_folders)
        found.append(of_other_model(status, list(dict.fromkeys(edited[run]))) if edited.get(run) else status)
    return found


def of_other_model(status: RunStatus, files: Sequence[str] = ("the model",)) -> RunStatus:
    reason = f"{status.state} with another version of {', '.join(files[:5])}; see `revision` and --same-model"
    unmeasured: dict[str, Any] = dict.fromkeys(["val_top1_error", "average_precision", "images_per_s"])
    return replace(status, state="other-model", epoch=0, step=0, reason=reason, **unmeasured)


def _status(planned: PlannedRun, store: Store, jobs: list[Job], speed: budget.Speed | None) -> RunStatus:
    run = planned.task.run
    state, reason = _state(run, store, jobs)
    epoch, step = last_row(run.metrics_csv), int(last_row(run.steps_csv).get("step", 0))
    attempt, trains = run.last_attempt(), not (planned.task.spec.measure or planned.task.spec.timing)
    return RunStatus(
        run=run.id,
        label=planned.label,
        state=state,
        epoch=int(epoch.get("epoch", 0)),
        epochs=planned.task.spec.epochs if trains else 0,
        step=step,
        steps=planned.total_steps,
        val_top1_error=float(epoch["val_top1_error"]) if epoch and not planned.task.spec.detects else None,
        average_precision=precision_text(epoch) if epoch and planned.task.spec.detects else None,
        images_per_s=float(epoch["images_per_s"]) if epoch else None,
        seconds_left=budget.seconds_left(planned, step, speed)
        if not epoch
        else _own_seconds_left(planned, step, epoch),
        time_is_measured=bool(epoch or (speed and speed.measured)),
        ranks=int(epoch["ranks"]) if epoch else planned.task.placement.ranks,
        gpu_hours_spent=budget.rank_hours_spent(run),
        restarts=max(0, len(run.attempt_paths()) - 1),
        fast_paths_note=(attempt or {}).get("fast_paths_note"),
        job=jobs[0].id if jobs else (attempt or {}).get("job_id"),
        reason=_finding(run) if not trains and state == "finished" else reason,
    )


def precision_text(row: Mapping[str, Any]) -> str:
    """From a row of metrics.csv, or a result. Data without masks has no mask AP."""
    scores = {kind: row.get(f"val_{kind}_ap", "") for kind in ("box", "mask")}
    return ", ".join(f"{kind} AP {float(score):.1f}" for kind, score in scores.items() if score != "")


def _finding(run: Run) -> str:
    if rounds := read_rows(run.log("timing")):
        return f"{1e3 * statistics.median(float(row['step_s']) for row in rounds):.4g} ms a step"
    rows = read_rows(run.measure_csv)
    if rows and "sharpness" in rows[-1]:
        return f"sharpness {float(rows[-1]['sharpness']):.3g}"
    return f"top-1 error {float(rows[0]['val_top1_error']):.2f}%" if len(rows) == 1 else f"{len(rows)} points"


def _own_seconds_left(planned: PlannedRun, step: int, epoch: dict[str, str]) -> float | None:
    return budget.seconds_left(planned, step, budget.Speed(float(epoch["images_per_s"]), True))


def _state(run: Run, store: Store, jobs: list[Job]) -> tuple[State, str | None]:
    writing = run.has_writer()
    if result := run.result():
        return result["state"], f"at step {result['steps']}" if result["state"] == "diverged" else None
    if writing:
        return "running", None
    if jobs:
        job = jobs[0]
        if job.state != "RUNNING":
            return "queued", job.reason if job.state == "PENDING" else job.state.lower()
        ahead = [other for other in job.runs[: job.runs.index(run.id)] if not store.run(other).result()]
        return ("queued", "behind other runs of its job") if ahead else ("running", None)
    if cause := failures.first_cause(run):
        return "failed", str(cause)
    if moved_from := _moved_from(run, store):
        return "failed", f"its job looks for the results folder at {moved_from}, from where it was moved. Submit again."
    attempts = run.attempt_paths()
    attempt = read_json(attempts[-1]) if attempts else {}
    reason = "no job or process is training it"
    for log in job_logs(run, store)[-1:]:
        last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
        if log.stem == attempt.get("job_id"):
            reason = f"its job ended: {last_line}" if last_line else reason
        elif last_line and (not attempts or log.stat().st_mtime > attempts[-1].stat().st_mtime):
            return "failed", f"its job ended before training began: {last_line}"
    if attempt.get("outcome") == "paused":
        return "paused", None
    return ("stopped", reason) if attempt else ("missing", None)


def _moved_from(run: Run, store: Store) -> Path | None:
    """Where the results folder was, if it was moved before the run's latest job could start."""
    listings = sorted(store.launch_folder.glob(f"{PREFIX}*/{run.id}.json"), key=lambda path: path.stat().st_mtime)
    if not listings or not (listings[-1].parent / "batch.json").exists():
        return None
    submitted_at = listings[-1].stat().st_mtime
    started = any(path.stat().st_mtime > submitted_at for path in [*run.attempt_paths(), *job_logs(run, store)])
    batch = Submitted.read(listings[-1].parent)
    return batch.results if batch.place == "moved" and not started else None


def job_logs(run: Run, store: Store) -> list[Path]:
    """The output of the jobs that held the run, oldest first."""
    logs: list[Path] = []
    for listing in store.launch_folder.glob(f"{PREFIX}*/{run.id}.json"):
        lanes = lanes_of(listing.parent) if (listing.parent / "batch.json").exists() else []
        for index in (index for index, lane in enumerate(lanes) if run.id in lane):
            logs += listing.parent.glob(f"*_{index}.log" if len(lanes) > 1 else "*.log")
    return sorted(logs, key=lambda path: path.stat().st_mtime)


def logs(run: Run, store: Store) -> list[Path]:
    """The logs of the failed ranks, the first cause first; then rank 0's, and the latest job's."""
    ranks = [failure.rank for failure in failures.recorded(run) if failure.rank is not None]
    paths = [
        path
        for rank in dict.fromkeys([*ranks, 0])
        for path in (log_path(run, rank), run.launch_folder / f"nccl-{rank}.log")
    ]
    return [path for path in paths if path.exists()] + job_logs(run, store)[-1:]
