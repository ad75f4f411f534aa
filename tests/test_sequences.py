"""Whatever a user does, in whatever order, a number that is shown is the one that a fresh run would give."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from projects import write, write_grid, write_net, write_run

from largebatch import api
from largebatch.errors import UserError
from largebatch.store import last_row

ROWS = {"small": {"batch": 4}, "large": {"batch": 8}}
COMMANDS = 40


class Project:
    """A model in two files, a pack, a table of two cells, and a run file for one of them."""

    def __init__(self, cluster, packs, fresh_results):
        self.cluster, self.packs, self.fresh_results = cluster, packs, fresh_results
        self.code, self.text, self.pack, self.revision = 1, 1, 0, 1
        self.numbers_checked = 0
        self.write()

    def write(self):
        write_net(f"{self.code} + int(open('width.txt').read())")
        write("width.txt", self.text)
        shutil.copytree(self.packs[self.pack], "pack", dirs_exist_ok=True)
        write_grid(rows=ROWS, data="pack", revision=self.revision)
        write_run(data="pack", revision=self.revision, **ROWS["large"])

    def fresh(self):
        """By row, the last line of metrics.csv from a new results folder. The revision changes no arithmetic."""
        key = (self.code + self.text, self.pack)
        if key not in self.fresh_results:
            waiting, self.cluster.jobs = self.cluster.jobs, []
            folder = Path("fresh", str(key))
            self.cluster.train("grid.py", results=folder)
            runs = api.plan("grid.py", api.Options(results=folder)).runs
            self.fresh_results[key] = {
                row: last_row(run.task.run.metrics_csv) for row, run in zip(ROWS, runs, strict=True)
            }
            self.cluster.jobs = waiting
        return self.fresh_results[key]

    def edit(self, name):
        other_value = {
            "code": 3 - self.code,
            "text": 3 - self.text,
            "pack": 1 - self.pack,
            "revision": self.revision + 1,
        }
        setattr(self, name, other_value[name])
        self.write()

    def submit(self, chance):
        target, only = chance.choice(
            [("run.toml", None), ("grid.py", None), ("grid.py", "small"), ("grid.py", "large")]
        )
        with suppress(UserError):  # a refusal shows no number
            self.cluster.submit(target, only=only, stop_after=chance.choice([None, None, 1]))

    def train(self):
        """It either is refused, or ends with a result."""
        grid = api.plan("run.toml", self.cluster.options())
        with suppress(UserError):
            _, runs = api.run(grid, api.Guards(), lambda runs: self.cluster.drain())
            api.require_done(grid, runs)
            assert runs[0].val_top1_error == float(self.fresh()["large"]["val_top1_error"])
            assert last_row(grid.runs[0].task.run.metrics_csv)["val_loss"] == self.fresh()["large"]["val_loss"]

    def look(self):
        options = self.cluster.options()
        (table,) = (scores for scores, _ in api.written_tables("grid.py", options))
        for score in table.cells:
            for value in score.values:
                assert value == float(self.fresh()[score.cell.row]["val_loss"])
                self.numbers_checked += 1
        (status,) = self.cluster.status("run.toml")
        if status.state == "finished":
            shown = last_row(options.store.run(status.run).metrics_csv)
            assert shown["val_loss"] == self.fresh()["large"]["val_loss"]

    def do_something(self, chance):
        commands = [
            (2, lambda: self.edit(chance.choice(["code", "text"]))),
            (1, lambda: self.edit("pack")),
            (1, lambda: self.edit("revision")),
            (4, lambda: self.submit(chance)),
            (3, lambda: self.cluster.jobs and self.cluster.run_next()),
            (1, lambda: api.cancel(chance.choice(["run.toml", "grid.py"]), self.cluster.options())),
            (1, self.train),
        ]
        weights, actions = zip(*commands, strict=True)
        chance.choices(actions, weights)[0]()


@pytest.fixture(scope="module")
def fresh_results():
    return {}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_commands_shows_another_experiments_number(cluster, two_packs, fresh_results, seed):
    chance, project = random.Random(seed), Project(cluster, two_packs, fresh_results)
    for _ in range(COMMANDS):
        project.do_something(chance)
        project.look()

    # There is always a way on: a new revision trains whatever is there now.
    project.edit("revision")
    cluster.train("grid.py")
    checked_before = project.numbers_checked
    project.look()
    assert checked_before and project.numbers_checked == checked_before + len(ROWS)
