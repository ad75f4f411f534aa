"""Sweeps: their search on made-up results, and one from a run file to its report."""

import csv
import json
import math
import shutil
from dataclasses import replace

import pytest
from support import ROOT, cli, fake_run, run_file

from largebatch import api
from largebatch.errors import UserError
from largebatch.report.figure_data import figure_data
from largebatch.store import DataRecord

SEED_NOISE = (0, 0.2, -0.2, 0.1, -0.1, 0.05, -0.05, 0.15)


def sweep(folder, error_of, seeds=8, run=None, **search):
    """`error_of` gives a spec's final error, or None if it diverges. Returns the table's text and what was run."""
    usual = {"batch": 64, "ghost_batch": 32, "epochs": 5, "augmentation": "none"}
    file, trained = run_file(folder / "my run.toml", "fashion-sample", **usual | (run or {})), []

    def train(grid):
        for task in (planned.task for planned in grid.runs if not planned.task.run.result()):
            error, data = error_of(task.spec), DataRecord(task.run.id.partition("-")[2], 16384, 4096, 10)
            errors = [] if error is None else [error + SEED_NOISE[task.spec.seed]] * 2
            made = fake_run(folder, task.spec, errors, "finished" if errors else "diverged", data)
            made.log("noise").write_text("step,signal,noise\n1,3,100\n300,-1,900\n1200,0.001,9999\n")
            trained.append(task.spec)

    search = api.Search(**{"batches": (128, 512), "rules": ("linear",), "optimizers": {"sgd": None}} | search)
    options = api.Options(results=folder)
    table = api.sweep(file, options, search, seeds, train)
    return api.table([table], options)[0].read_text(), trained


def rates(trained, batch):
    return sorted({round(spec.rates.peak, 6) for spec in trained if spec.batch == batch})


def test_the_largest_batch_is_found_and_its_cost_shown(tmp_path):
    text, trained = sweep(tmp_path, lambda spec: 10 + (spec.batch > 128) * (5 + abs(spec.rates.peak - 0.4)))
    assert "within 0.27 points: 128, sgd, linear, rate 0.1. Lost: 512." in text
    assert rates(trained, 128) == [0.1] and rates(trained, 512) == [0.2, 0.4, 0.8]
    assert {spec.group for spec in trained} == {32} and {spec.rates.warmup_from for spec in trained} == {None, 0.05}
    with (tmp_path / "tables" / "sweep-my-run.csv").open() as file:
        cells = [row for row in csv.DictReader(file) if row["batch"] == "128"]
    assert [float(row["mean"]) for row in cells[1:]] == pytest.approx([4, 4 * 128, 4 * 9, 4 * 9 * 2 / 3600])
    assert "short of the target" in text and "critical batch: 500 " in text
    assert sweep(tmp_path, None) == (text, [])


def test_a_batch_is_not_rejected_for_a_rate_that_is_too_high(tmp_path):
    def error_of(spec):
        return None if spec.rates.peak > 0.25 else 10 + 4 * max(0, math.log2(spec.rates.peak / 0.1))

    text, trained = sweep(tmp_path, error_of)
    assert rates(trained, 512) == [0.1, 0.2, 0.4, 0.8]
    assert "points: 512, sgd, searched, rate 0.1. It is the largest that was tried." in text


@pytest.mark.parametrize(
    ("seeds", "error_of", "words"),
    [
        (2, lambda spec: 10 + spec.batch / 64, "undecided, because seed noise needs at least 3"),
        (3, lambda spec: 10 + 0.35 * (spec.batch > 64), "Undecided: 128, 512. More --seeds"),
        (3, lambda spec: 10 + 70 * (spec.seed == 2), "own seeds deviate"),
        (3, lambda spec: 90, "not clearly above chance"),
        (3, lambda spec: None, "the run itself diverges"),
    ],
)
def test_too_little_evidence_is_undecided(tmp_path, seeds, error_of, words):
    text, trained = sweep(tmp_path, error_of, seeds)
    assert words in text and "Lost" not in text and len(trained) == 3 * seeds


def test_a_search_that_is_still_climbing_rejects_nothing(tmp_path):
    text, _ = sweep(tmp_path, lambda spec: 10 + (spec.batch > 64) * (30 + math.log2(spec.rates.peak)), 3)
    assert "the best rate was the last one tried: 128, 512" in text and "Lost" not in text


def test_equal_results_keep_the_accuracy_without_any_seed_noise(tmp_path):
    assert "0.02 points: 512" in sweep(tmp_path, lambda spec: 10 - SEED_NOISE[spec.seed], 3)[0]


def test_sweeps_of_one_spec_on_two_packs_stay_apart_and_share_their_parent(tmp_path, photo_pack):
    other = shutil.copytree(photo_pack, tmp_path / "other")
    (other / "pack.json").write_text(
        json.dumps(json.loads((other / "pack.json").read_text()) | {"fingerprint": "f" * 12})
    )
    run_file(tmp_path / "first.toml", photo_pack, epochs=1)
    options, parents = api.Options(results=tmp_path), set()
    for name, pack, error in (("a", photo_pack, 10), ("b", other, 50)):

        def train(grid, error=error):
            for planned in grid.runs:
                parents.update(parent.hash for parent in planned.task.spec.parents)
                fake_run(tmp_path, planned.task.spec, [error], data=planned.data)

        file = run_file(tmp_path / f"{name}.toml", pack, parent="first.toml")
        api.table([api.sweep(file, options, api.Search((80,)), 3, train)], options)
    assert [scores.cells[0].values for scores in api.scores(["sweep-a", "sweep-b"], options)] == [[90] * 3, [50] * 3]
    assert len(parents) == 1
    assert {run.task.spec.batch for run in api.plan(["sweep-a"], replace(options, scale="smoke")).runs} == {8}


def test_rules_start_from_the_runs_own_rate_and_keep_its_warm_up(tmp_path):
    schedule = {"scaling": "linear", "base_batch": 32, "warmup": "gradual", "warmup_epochs": 3}
    search = {"rules": ("linear", "sqrt", "none"), "optimizers": {"sgd": None, "lars": 3}, "batches": (256,)}
    _, trained = sweep(tmp_path, lambda spec: 10, 1, {"schedule": schedule}, **search)
    assert rates(trained, 256) == [0.1, 0.2, 0.4, 3, 6, 12]
    assert {(spec.rates.warmup_epochs, spec.optimizer.weight_decay) for spec in trained} == {(3, 1e-3)}


@pytest.mark.parametrize(
    ("search", "words"),
    [
        ({"batches": (64,)}, "not above"),
        ({"batches": (100,)}, "does not divide"),
        ({"batches": (1 << 15,)}, "above the 16384"),
        ({"rules": ("lineer",)}, "'linear'"),
        ({"optimizers": {"lamb": None}}, "unknown optimizer"),
    ],
)
def test_a_wrong_search_is_refused_before_any_run(tmp_path, search, words):
    with pytest.raises(UserError, match=words):
        sweep(tmp_path, None, **search)


def test_a_model_and_pack_of_ones_own_go_from_a_sweep_to_a_report(tmp_path, photo_pack):
    file = run_file(tmp_path / "mine" / "net.toml", photo_pack, model="user_models:Classic", batch=64, epochs=1)
    shutil.copy(ROOT / "tests" / "user_models.py", file.parent)
    output = cli("sweep", file, "--batches", 128, "--rules", "sqrt", "--optimizers", "sgd", "--seeds", 1, cwd=tmp_path)
    assert "undecided" in output and (tmp_path / "results" / "figures" / "sweep-net-noise.pdf").exists()
    shutil.rmtree(file.parent)
    page = api.report(["sweep-net"], api.Options(results=tmp_path / "results")).read_text()
    assert "batch 128, sgd, sqrt" in page and "missing</td>" not in page


def test_an_optimizer_at_chance_is_tuned_although_another_keeps_the_accuracy(tmp_path):
    def error_of(spec):
        return 90 if spec.optimizer.name == "lars" and spec.rates.peak > 2 else 10

    _, trained = sweep(tmp_path, error_of, 3, batches=(128,), optimizers={"sgd": None, "lars": 4})
    assert rates(trained, 128) == [0.1, 2, 4, 8, 16]


def test_the_figure_sets_apart_a_target_that_few_seeds_reached(tmp_path):
    sweep(tmp_path, lambda spec: 10 if spec.batch == 64 or (spec.batch, spec.seed) == (128, 0) else 30, 3)
    (scores,) = api.scores(["sweep-my-run"], api.Options(results=tmp_path))
    data = figure_data(scores, scores.table.plots[0])
    costs = {(point.x, point.line, point.seeds) for point in data.points if "accuracy" not in point.quantity}
    assert costs == {(64, "measured", 3), (128, "measured in some seeds", 1)}
    (remark,) = data.remarks
    assert remark.endswith("cells have no value: short of the target.")
