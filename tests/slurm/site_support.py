"""Driving the test cluster that with-cluster.sh started."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from support import ROOT, cli, only_run, processes_mentioning, run_file, runs_in, wait_until, write_toml

from largebatch.launch.watchdog import log_path
from largebatch.store import read_rows

# One rank per node, so that two span two. Python has no PATH, as in a container that lacks SLURM's commands.
SITE = {
    "partition": "main",
    "gpus_per_node": 0,
    "cpus_per_node": 1,
    "max_ranks": 2,
    "time_limit_minutes": 30,
    "python": ["/usr/bin/env", "PATH=/nowhere", sys.executable],
    "environment": {"PASS_SLEEP_S": "0.3"},
}
RUN = {"model": "user_models:Slow", "epochs": 10}  # 30 steps


def slurm(*command):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout.strip()


def cluster(action, *arguments):
    slurm(ROOT / "tests" / "slurm" / "cluster.sh", action, os.environ["LARGEBATCH_TEST_CLUSTER"], *arguments)


def queue(fields="%i"):
    return slurm("squeue", "--noheader", "--array", f"--format={fields}").splitlines()


def slow_run_file(folder, pack, name="run", **changes):
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests" / "user_models.py", folder)
    return run_file(folder / f"{name}.toml", pack, **RUN | changes)


def rank_process(run, rank):
    """The training process: it holds the rank's log, and its parent, the watchdog, does not."""
    holders = processes_mentioning(log_path(run, rank))
    for pid in holders:
        if int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]) not in holders:
            return pid
    return None


def attempts(run):
    return [run.attempt(path) for path in run.attempt_paths()]


@dataclass
class Grid:
    """Run files, a profile and a results folder."""

    files: list[Path]
    folder: Path

    @property
    def results(self):
        return self.folder / "results"

    @property
    def run(self):
        return only_run(self.results)

    def site(self, **changes):
        write_toml(self.folder / "site.toml", SITE | changes)
        return self

    def command(self, name, *options, **keywords):
        common = ["--cluster", self.folder / "site.toml", "--results", self.results]
        return cli(name, *self.files, *common, *options, **keywords)

    def submit(self, *options, **keywords):
        return self.command("submit", "--loader-workers", 1, *options, **keywords)

    def status(self):
        return json.loads(self.command("status", "--json"))

    def start(self, *options):
        """Submit, and return the job's id once some steps are logged."""
        self.submit(*options)
        wait_until(lambda: len(read_rows(self.run.steps_csv)) >= 3, 300)
        return self.run.last_attempt()["job_id"]

    def wait(self):
        """Until the queue is empty. By then no process may be left."""
        wait_until(lambda: not queue(), 900, 1)
        wait_until(lambda: not processes_mentioning(self.results), 15)
        return runs_in(self.results)
