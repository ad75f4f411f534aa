"""Detection as dependent jobs on the test cluster."""

import csv

import pytest
from coco_support import DETECTOR
from site_support import Grid
from support import run_file, write_toml

pytestmark = pytest.mark.slurm


def test_a_detector_waits_for_its_parent_and_says_if_that_diverged(tmp_path, photo_pack, coco_pack):
    run_file(tmp_path / "base.toml", photo_pack, optimizer={"lr": 1e300})
    orphan = write_toml(tmp_path / "orphan.toml", DETECTOR | {"data": str(coco_pack), "parent": "base.toml"})
    options = ["--scale", "smoke", "--only", "2 GPUs", f"--data=imagenet={photo_pack}", f"--data=coco={coco_pack}"]
    grid = Grid([orphan, "goyal-table3b", *options], tmp_path).site()
    grid.command("submit")
    grid.wait()

    diverged, failed, parent, child = sorted(
        grid.status(), key=lambda run: ("GPUs" in run["label"], run["label"][0] != "p")
    )
    assert (failed["state"], failed["reason"]) == ("failed", f"its parent {diverged['run']} diverged")
    assert (parent["state"], child["state"], child["ranks"]) == ("finished", "finished", 2)
    Grid(grid.files[1:], tmp_path).command("table")
    with (grid.results / "tables" / "goyal-table3b-smoke.csv").open() as file:
        scored = [row["column"] for row in csv.DictReader(file) if row["mean"]]
    assert scored == ["box AP", "mask AP"]
