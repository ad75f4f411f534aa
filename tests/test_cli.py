"""The commands and scripts, as users type them."""

import csv
import json
import os
import subprocess
import sys

import pytest
from support import ROOT, cli, column, run_file, runs_in

from largebatch.papers import TABLES

SITE = ROOT / "jobs" / "clusters" / "infiniband.toml"


@pytest.fixture
def login_node(tmp_path):
    """No SLURM, and nothing heavy to import."""
    for module in ("torch", "torchvision", "pandas", "matplotlib", "pyarrow"):
        (tmp_path / f"{module}.py").write_text("raise ImportError")
    return {"cwd": tmp_path, "env": os.environ | {"PATH": "", "PYTHONPATH": str(tmp_path)}}


def test_looking_needs_no_heavy_import_and_writes_nothing(login_node):
    assert [line.split()[0] for line in cli("list", **login_node).splitlines()] == list(TABLES)
    assert "reproduce" in cli("--help", **login_node)
    assert "#SBATCH --nodes=32" in cli("plan", *TABLES, "--cluster", SITE, **login_node)
    assert {run["state"] for run in json.loads(cli("status", "goyal-table1", "--json", **login_node))} == {"missing"}
    assert not (login_node["cwd"] / "results").exists()


def test_paper_scale_says_what_is_missing(tmp_path, photo_pack):
    output = cli("reproduce", "goyal-table1", cwd=tmp_path, ok=False)
    assert all(advice in output for advice in ("--cluster", "--scale small", "largebatch prepare", "--data imagenet="))
    output = cli("submit", "goyal-table1", "--data", f"imagenet={photo_pack}", cwd=tmp_path, ok=False)
    assert "130 training images" in output
    assert not (tmp_path / "results").exists()


def test_mistakes_get_a_message_and_start_nothing(tmp_path, photo_pack):
    for arguments, advice in (
        (["plan", "goyal-tabel1"], "did you mean 'goyal-table1'"),
        (["plan", "demo", "--only", "batch 1042"], "did you mean 'batch 1024'"),
        (["plan", "demo", "--data", "imagenet"], "NAME=PACK"),
        (["submit", "demo", "--max-gpu-hours", "0"], "above --max-gpu-hours"),
        (["train", "absent.toml"], "cannot read absent.toml"),
        (["train", run_file(tmp_path / "a.toml", photo_pack, batch=160)], "nearest valid choice is 128"),
        (["train", run_file(tmp_path / "b.toml", photo_pack, model="absent:build")], "no module 'absent'"),
    ):
        output = cli(*arguments, cwd=tmp_path, ok=False)
        assert advice in output and "Traceback" not in output
    assert not runs_in(tmp_path / "results")


@pytest.mark.parametrize("script", sorted(path.name for path in (ROOT / "jobs").glob("*.py")))
def test_the_generators_plan(script, login_node):
    command = [sys.executable, ROOT / "jobs" / script, "plan", "--cluster", SITE]
    assert (
        "#SBATCH --nodes=" in subprocess.run(command, capture_output=True, text=True, check=True, **login_node).stdout
    )


def test_make_reproduces_a_table_and_then_trains_nothing(tmp_path):
    results = tmp_path / "it's $(a) `b` $c"
    variables = ["TABLE=demo", "SCALE=smoke", "ONLY=batch 1024", f"RESULTS={results}"]
    command = ["make", "-o", "install", "reproduce-table", f"ENVIRONMENT={sys.prefix}", *variables]
    outputs = [subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout for _ in range(2)]
    assert ["Nothing was left to train" in output for output in outputs] == [False, True]
    with (results / "tables" / "demo-smoke.csv").open() as file:
        assert {row["state"] for row in csv.DictReader(file) if row["row"] == "batch 1024"} == {"finished"}
    assert (results / "figures" / "demo-smoke.png").exists()


def test_the_example_run_file_learns(tmp_path):
    cli("train", ROOT / "jobs" / "example.toml", cwd=tmp_path)
    (run,) = runs_in(tmp_path / "results")
    assert run.result()["val_top1_error"] < 25 and run.result()["val_count"] == 4096
    assert column(run.steps_csv, "step") == list(range(1, 65))
    assert not run.last_attempt()["compiled"]


@pytest.mark.slow
def test_alexnets_weight_norms_at_the_first_step_are_the_published_ones(tmp_path):
    cli("reproduce", "you-table4", "--scale", "small", "--seeds", 1, "--results", tmp_path)
    with (tmp_path / "tables" / "you-table4-small.csv").open() as file:
        ours = {row["row"]: float(row["mean"]) for row in csv.DictReader(file) if row["metric"] == "weight_norm"}
    cells = [cell for cell in TABLES["you-table4"]("paper").cells if cell.metric.name == "weight_norm"]
    assert len(ours) == 16 and ours == pytest.approx({cell.row: cell.published.value for cell in cells}, rel=0.015)
