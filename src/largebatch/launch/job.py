"""A program that tells job.sh what to do next: `train RUN`, `resume`, `done` or `failed`."""

import sys
from pathlib import Path

from largebatch.launch import failures
from largebatch.launch.batch import lanes_of, task_path
from largebatch.launch.failures import Failure
from largebatch.launch.retry import blocked_by_parent, judge
from largebatch.task import Task

GAVE_UP = "gave up"


class Starts:
    """The checkpoint from which each of a submission's starts of a run began."""

    def __init__(self, task: Task, first_job: str) -> None:
        self.task, self.path = task, task.run.launch_folder / f"starts-{first_job}"
        self.lines = self.path.read_text().splitlines() if self.path.exists() else []

    def add(self, line: str) -> None:
        self.lines.append(line)
        with self.path.open("a") as file:
            file.write(line + "\n")

    def exhausted(self) -> bool:
        """Whether to give up on the run. If so, that is recorded."""
        count = self.lines.count(str(self.task.run.saved_step()))
        if count > self.task.site.max_retries and GAVE_UP not in self.lines:
            cause = failures.first_cause(self.task.run) or "no rank gave a reason; see `largebatch logs`"
            Failure("fatal", f"{cause} (gave up after {count} starts without progress)").record(self.task.run)
            self.add(GAVE_UP)
        return GAVE_UP in self.lines


def next_action(tasks: list[Task], first_job: str, just_ended: str, terminated: bool) -> str:
    position = next((index for index, task in enumerate(tasks) if task.run.id == just_ended), 0)
    for task in tasks[position:]:
        starts = Starts(task, first_job)
        if task.run.has_writer() and task.run.id == just_ended:  # it was submitted twice
            continue
        if task.run.id == just_ended:
            verdict = judge(task)
            if verdict == "failed":
                starts.add(GAVE_UP)
            elif verdict == "resume" and not starts.exhausted():
                return "resume"
            elif verdict == "again" and not terminated:
                failures.clear(task.run)
                return f"train {task.run.id}"
        if task.settled or starts.exhausted() or blocked_by_parent(task):
            continue
        if terminated:
            return "resume"
        starts.add(str(task.run.saved_step()))
        if not task.run.has_writer():
            failures.clear(task.run)
        return f"train {task.run.id}"
    return "done" if all(task.settled or task.run.has_writer() for task in tasks) else "failed"


if __name__ == "__main__":
    batch, lane, first_job, just_ended, terminated = sys.argv[1:]
    paths = [task_path(Path(batch), run_id) for run_id in lanes_of(Path(batch))[int(lane)]]
    print(next_action([Task.from_json(path.read_text()) for path in paths], first_job, just_ended, bool(terminated)))
