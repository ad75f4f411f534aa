"""A queue that stands in for SLURM. Its jobs wait until a test runs them, and then train with the real worker."""

import importlib
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from largebatch import api
from largebatch.launch import code, own_model, sbatch, slurm, submit
from largebatch.launch.batch import lanes_of, task_path
from largebatch.launch.job import next_action
from largebatch.launch.seat import Seat
from largebatch.launch.worker import run_rank
from largebatch.task import Task


def _import_torch():
    for module in ("largebatch.launch.model_check", "largebatch.launch.local_pool", "safetensors.torch"):
        importlib.import_module(module)
    sys.dont_write_bytecode = True


def _adopt(environment):
    os.environ.clear()
    os.environ.update(environment)


def _check(task, folder, path, environment):
    from largebatch.launch.model_check import write_answer

    sys.path[:] = path
    _adopt(environment)
    write_answer(task, folder)


def _train(text, environment):
    _adopt(environment)
    rank = multiprocessing.get_context("fork").Process(target=run_rank, args=(Task.from_json(text), Seat("fake")))
    rank.start()
    rank.join()


@pytest.fixture(scope="session")
def warm_process():
    """It imports torch once and only ever forks, so a check or a job starts in a moment."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_torch) as process:
        yield process


@dataclass
class FakeJob:
    id: str
    folder: Path
    lane: int
    after: list[str]
    state: str = "PENDING"


class FakeCluster:
    def __init__(self, folder, process):
        self.process, self.jobs, self.last_id = process, [], 0
        self.profile = folder / "site.toml"
        self.profile.write_text("gpus_per_node = 0\ncpus_per_node = 1\n")

    def options(self, stop_after=None, **changes):
        wishes = api.Wishes(loader_workers=0, stop_after=stop_after)
        return api.Options(**{"cluster": self.profile, "wishes": wishes} | changes)

    def submit(self, *targets, same_model=False, **options):
        return api.submit(api.plan(targets, self.options(**options)), api.Guards(same_model=same_model))

    def status(self, target, **options):
        return api.status([target], self.options(**options))

    def train(self, *targets, **options):
        self.submit(*targets, **options)
        self.drain()

    def send(self, script):
        self.last_id += 1
        after = re.findall(r"--dependency=afterany:(\S+)", script.text)
        lanes = len(lanes_of(script.folder))
        for lane in range(lanes):
            job_id = f"{self.last_id}_{lane}" if lanes > 1 else str(self.last_id)
            self.jobs.append(FakeJob(job_id, script.folder, lane, after[0].split(":") if after else []))
        return str(self.last_id)

    def call(self, program, *arguments):
        if program == "scancel":
            for job in self.jobs:
                job.state = "COMPLETING" if job.id in arguments else job.state
            return ""
        assert program == "squeue"
        if "--me" in arguments:
            return "".join(f"{job.id}\n" for job in self.jobs)
        names = arguments[-1].removeprefix("--name=").split(",")
        listed = (job for job in self.jobs if job.folder.name in names)
        return "".join(f"{job.folder.name}|{job.id}|{job.state}|None\n" for job in listed)

    def run_next(self):
        job, ended = self.jobs[0], ""
        while job.state == "PENDING":
            action, _, ended = next_action(job.folder, job.lane, job.id, job.id, ended, False).partition(" ")
            if action in ("done", "failed"):
                break
            if action == "train":
                self.process.submit(_train, task_path(job.folder, ended).read_text(), dict(os.environ)).result()
        self.jobs.pop(0)

    def drain(self):
        while self.jobs:
            self.run_next()


@pytest.fixture
def cluster(tmp_path, monkeypatch, warm_process):
    """The test runs in its own folder, with `results` below it."""
    fake = FakeCluster(tmp_path, warm_process)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slurm, "available", lambda: True)
    monkeypatch.setattr(slurm, "call", fake.call)
    monkeypatch.setattr(sbatch.Script, "send", lambda script: fake.send(script))
    monkeypatch.setattr(submit, "_check_partition", lambda *_: None)
    monkeypatch.setattr(code, "freeze", lambda store: None)
    monkeypatch.setattr(
        own_model, "_run_check", lambda *given: warm_process.submit(_check, *given, sys.path, dict(os.environ)).result()
    )
    monkeypatch.setattr(api, "POLL_S", (0, 0))
    return fake
