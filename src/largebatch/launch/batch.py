"""A batch: one sbatch submission, of runs that have the same shape.

Its folder is written before it is submitted, and its job carries the folder's name. So the queue alone tells
which runs are under way, even after a crash in mid-submission.
"""

import hashlib
import itertools
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

from largebatch.files import read_json, write_json, write_text
from largebatch.placement import Placement
from largebatch.profile import Profile
from largebatch.store import Store
from largebatch.task import Task

PREFIX = "largebatch-"


@dataclass(frozen=True)
class Batch:
    lanes: list[list[Task]]  # one job each, which trains its runs in turn
    store: Store

    @cached_property
    def name(self) -> str:
        contents = str([[task.to_json() for task in lane] for lane in self.lanes])
        return PREFIX + hashlib.sha256(contents.encode()).hexdigest()[:10]

    @property
    def folder(self) -> Path:
        return self.store.launch_folder / self.name

    @property
    def placement(self) -> Placement:
        return self.lanes[0][0].placement

    @property
    def tasks(self) -> list[Task]:
        return list(itertools.chain(*self.lanes))

    @property
    def timed(self) -> bool:
        return self.lanes[0][0].spec.timing is not None

    def write(self) -> None:
        for task in self.tasks:
            write_text(task_path(self.folder, task.run.id), task.to_json(), private=bool(task.site.environment))
        listing = {
            "lanes": [[task.run.id for task in lane] for lane in self.lanes],
            "results": str(self.store.root),
            "stop_after": self.tasks[0].stop_after,
        }
        write_json(self.folder / "batch.json", listing)


@dataclass(frozen=True)
class Submitted:
    """A batch, as its folder tells it."""

    folder: Path
    lanes: list[list[str]]
    results: Path  # the results folder in which it was submitted, and in which its jobs work
    stop_after: int | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        listing = read_json(folder / "batch.json")
        if "results" not in listing:  # version 0.1.0 has these only in its tasks
            task = read_json(task_path(folder, listing["lanes"][0][0]))
            listing |= {"results": Path(task["run"]).parents[1], "stop_after": task["stop_after"]}
        return cls(folder, listing["lanes"], Path(listing["results"]), listing["stop_after"])

    @cached_property
    def place(self) -> Literal["original", "copied", "moved"]:
        """How this folder stands to the one that the jobs know."""
        original = Store(self.results).launch_folder / self.folder.name
        if not os.path.exists(original):  # noqa: PTH110 (Path's method raises in another account's closed folder)
            return "moved"
        return "original" if original.samefile(self.folder) else "copied"


def task_path(folder: Path, run_id: str) -> Path:
    return folder / f"{run_id}.json"


def lanes_of(folder: Path) -> list[list[str]]:
    return list(read_json(folder / "batch.json")["lanes"])


def make_batches(tasks: list[Task], profile: Profile, store: Store, room: int | None = None) -> list[Batch]:
    """In the order in which to submit them. `room` is how many more jobs the queue takes.

    With more runs than room, jobs take several runs each. Only with more shapes than room are runs left out.
    Timings come last, and those of one shape share a job, since they must not run beside each other.
    """
    crowded = room is not None and len(tasks) > room
    first_seed = min((task.spec.seed for task in tasks), default=0)
    groups: dict[tuple[int, object, object], list[Task]] = {}
    for task in tasks:
        shape = (task.placement.nodes, task.placement.ranks, task.placement.cores_per_rank)
        waits_for = tuple(parent for parent in task.parents if not parent.result())
        turn = 2 if task.spec.timing else int(task.spec.seed > first_seed and not crowded)
        groups.setdefault((turn, shape, waits_for), []).append(task)
    ordered = [groups[key] for key in sorted(groups, key=lambda key: key[0])]
    ordered = _parents_first(ordered)[:room]
    most = [1 if group[0].spec.timing else len(group) for group in ordered]
    jobs = [1 if crowded else count for count in most]
    for _ in range(min(room or 0, sum(most)) - sum(jobs) if crowded else 0):
        jobs[max(range(len(jobs)), key=lambda index: most[index] / jobs[index])] += 1
    batches = []
    for group, count in zip(ordered, jobs, strict=True):
        lanes = [group[lane::count] for lane in range(count)]
        batches += [
            Batch(lanes[at : at + profile.max_array_size], store) for at in range(0, count, profile.max_array_size)
        ]
    return batches


def _parents_first(groups: list[list[Task]]) -> list[list[Task]]:
    home = {task.run: index for index, group in enumerate(groups) for task in group}
    order: dict[int, None] = {}

    def visit(index: int) -> None:
        for parent in groups[index][0].parents:
            if parent in home:
                visit(home[parent])
        order[index] = None

    for index in range(len(groups)):
        visit(index)
    return [groups[index] for index in order]
