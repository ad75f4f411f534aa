"""A program that tells job.sh what to do next: `train RUN`, `resume`, `done` or `failed`."""

import sys
from pathlib import Path

from largebatch.launch import failures
from largebatch.launch.batch import lanes_of, task_path
from largebatch.launch.failures import Failure
from largebatch.launch.retry import blocked_by_parent, judge
from largebatch.task import Task

GAVE_UP = "gave up"
EXCUSED = "excused"  # job.sh writes it after a start that SLURM cut short


class Starts:
    """A line for each time that a job, or its successors, started a run: the step that it started from."""

    def __init__(self, task: Task, batch: Path, first_job: str) -> None:
        self.task, self.path = task, batch / f"{task.run.id}.{first_job}.starts"
        self.lines = self.path.read_text().splitlines() if self.path.exists() else []

    def add(self, line: str) -> None:
        self.lines.append(line)
        with self.path.open("a") as file:
            file.write(line + "\n")

    def exhausted(self) -> bool:
        """Whether to give up on the run. If so, that is recorded."""
        step = str(self.task.run.saved_step())
        following = [*self.lines[1:], None]
        count = sum(line == step and after != EXCUSED for line, after in zip(self.lines, following, strict=False))
        if count > self.task.site.max_retries and GAVE_UP not in self.lines:
            cause = failures.first_cause(self.task.run) or "no rank gave a reason"
            Failure("fatal", f"{cause} (gave up after {count} starts without progress)").record(self.task.run)
            self.add(GAVE_UP)
        return GAVE_UP in self.lines


def next_action(batch: Path, lane: int, first_job: str, job: str, just_ended: str, terminated: bool) -> str:
    """`just_ended` is the run whose ranks have just exited, if any. `terminated`: the job is being ended."""
    run_ids = lanes_of(batch)[lane]
    tasks = [Task.from_json(task_path(batch, run_id).read_text()) for run_id in run_ids]
    for task in tasks[run_ids.index(just_ended) if just_ended else 0 :]:
        starts = Starts(task, batch, first_job)
        if task.run.id == just_ended:
            if task.run.duplicate_mark(job).exists():
                continue
            verdict = judge(task)
            if verdict == "failed":
                starts.add(GAVE_UP)
            elif verdict == "resume" and not starts.exhausted():
                return "resume"
            elif verdict == "again":
                starts.add(EXCUSED)
        if task.settled or starts.exhausted() or blocked_by_parent(task):
            continue
        if terminated:
            return "resume"
        starts.add(str(task.run.saved_step()))
        task.run.duplicate_mark(job).unlink(missing_ok=True)
        failures.clear(task.run)
        return f"train {task.run.id}"
    return "done" if all(task.settled or task.run.duplicate_mark(job).exists() for task in tasks) else "failed"


if __name__ == "__main__":
    folder, index, first, this, ended, ending = sys.argv[1:]
    print(next_action(Path(folder), int(index), first, this, ended, bool(ending)))
