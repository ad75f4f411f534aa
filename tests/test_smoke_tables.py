"""Every table, trained at smoke scale on its real networks."""

import csv
import shutil
import subprocess
import time
from itertools import groupby

import pytest
from support import CLI, runs_in

from largebatch.catalogue import DATA_SETS
from largebatch.data.prepare import prepare
from largebatch.papers import TABLES

VAL_IMAGES = 4  # smoke scale would take 16, which is a third of a ResNet's run
OTHER_STATES = {"you-minutes-table2": {"finished", "calculated"}, "you-figure-epochs": {"short of the target"}}
# One command a paper, since each takes seconds to start.
PAPERS = {paper: list(names) for paper, names in groupby(sorted(TABLES), lambda name: name.partition("-")[0])}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data_options(photo_folder, coco_pack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("few-photos")
    shutil.copytree(photo_folder, folder / "photos")
    for path in folder.glob("photos/val/*/*.jpg"):
        if int(path.stem) >= VAL_IMAGES:
            path.unlink()
    prepare(folder / "photos", folder / "pack")
    names = [name for name, data in DATA_SETS.items() if not data.embedded]
    return [f"--data={name}={coco_pack if name == 'coco' else folder / 'pack'}" for name in names]


def delete_weights(runs):
    for run in runs:
        for path in run.checkpoints():
            path.unlink()


def reproduce(names, options, results):
    """All the checkpoints would come to 30 GB. AlexNet's, which no other run needs, go as soon as they are written."""
    with subprocess.Popen([*CLI, "reproduce", *names, "--scale", "smoke", *options, "--results", results]) as process:
        while process.poll() is None:
            time.sleep(1)
            finished = (run for run in runs_in(results) if run.checkpoints() and run.result())
            delete_weights(run for run in finished if "alexnet" in run.record()["resolved"]["model"])
    delete_weights(runs_in(results))
    assert process.returncode == 0


@pytest.mark.parametrize("paper", PAPERS)
def test_every_table_runs_at_smoke_scale(paper, data_options, tmp_path):
    reproduce(PAPERS[paper], data_options, tmp_path)
    for name in PAPERS[paper]:
        with (tmp_path / "tables" / f"{name}-smoke.csv").open() as file:
            states = {row["state"] for row in csv.DictReader(file)}
        assert states == OTHER_STATES.get(name, {"finished"}), name
    for run in runs_in(tmp_path):
        if run.metrics_csv.exists():
            assert (run.result()["steps"], run.result()["val_count"]) == (2, min(16, run.data().val_images))
