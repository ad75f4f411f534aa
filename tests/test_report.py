"""Tables and figures from hand-written results folders."""

import csv
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from support import ROOT, cli

from largebatch import api, catalogue
from largebatch.errors import UserError
from largebatch.files import read_json, write_json
from largebatch.papers import TABLES
from largebatch.papers.table import Table
from largebatch.store import DataRecord, Store

IMAGENET = DataRecord("a" * 12, 1_281_167, 50_000, 1000)
SUBSET = DataRecord("b" * 12, 13_000, 500, 10)


def fake_run(results, spec, last_errors, state="finished", data=IMAGENET):
    run = Store(results).run(f"{spec.hash}-{data.fingerprint}")
    run.create(spec, data, None)
    errors = [90] * (spec.epochs - len(last_errors)) + last_errors if state == "finished" else last_errors
    rows = [f"{epoch},{error},{error - 1}\n" for epoch, error in enumerate(errors, 1)]
    run.metrics_csv.write_text("epoch,val_top1_error,train_top1_error\n" + "".join(rows))
    if state:
        run.finish({"state": state, "steps": 1})
    return run


def table_rows(results, table="goyal-table1", **options):
    paths = api.table([table], api.Options(results=results, **options))
    with paths[1].open(newline="") as file:
        return list(csv.DictReader(file)), paths[0].read_text(), paths[2].read_text()


@pytest.fixture
def results(tmp_path):
    baseline, unwarmed, constant, _ = TABLES["goyal-table1"]("paper").cells
    for seed, spec in enumerate(baseline.specs()):
        fake_run(tmp_path, spec, [1, 30, 23 + seed, 29, 22, 21])
    fake_run(tmp_path, unwarmed.specs()[0], [25] * 5)
    fake_run(tmp_path, unwarmed.specs()[1], [99], "diverged")
    fake_run(tmp_path, unwarmed.specs()[2], [50], None)
    for spec in constant.specs():
        fake_run(tmp_path, spec, [], "diverged")
    return tmp_path


def test_cells_show_the_metric_its_spread_and_what_is_not_finished(results):
    rows, markdown, _ = table_rows(results)
    assert [float(rows[0][name]) for name in ("mean", "std", "seeds", "published")] == pytest.approx(
        [25, 2.5**0.5, 5, 23.6], 1e-5
    )
    assert [row["state"] for row in rows] == [
        "finished",
        "1 finished, 1 diverged, 2 missing, 1 unfinished",
        "diverged",
        "missing",
    ]
    assert [row["mean"] for row in rows[1:]] == ["25", "", ""]
    assert "| 25.00 ± 1.58 (n=5) | 23.60 ± 0.12 |" in markdown and "| missing | 23.74 ± 0.09 |" in markdown


def test_the_peak_accuracy_is_the_best_epochs(tmp_path):
    fake_run(tmp_path, TABLES["you-table7"]("paper").cells[0].spec, [28, 27, 29])
    assert table_rows(tmp_path, "you-table7")[0][0]["mean"] == "73"


def test_runs_on_other_data_are_neither_averaged_nor_compared(tmp_path):
    specs = TABLES["goyal-table1"]("paper").cells[0].specs()
    for spec in specs[:2]:
        fake_run(tmp_path, spec, [10] * 5, data=SUBSET)
    rows, markdown, _ = table_rows(tmp_path)
    assert (rows[0]["mean"], rows[0]["published"]) == ("10", "") and "13,000 training images" in markdown
    fake_run(tmp_path, specs[2], [24] * 5)
    rows, markdown, _ = table_rows(tmp_path)
    assert (rows[0]["mean"], rows[0]["seeds"], rows[0]["published"]) == ("24", "1", "23.6") and "left out" in markdown


@pytest.mark.parametrize("scale", ["small", "smoke"])
def test_only_paper_scale_shows_published_values(tmp_path, scale):
    assert not any(row["published"] for row in table_rows(tmp_path, scale=scale)[0])
    assert (tmp_path / "tables" / f"goyal-table1-{scale}.tex").exists()


def test_runs_from_before_a_fix_are_marked(results, monkeypatch):
    monkeypatch.setitem(catalogue.REVISIONS, "model:resnet-50", 2)
    rows = table_rows(results)[0]
    assert (rows[0]["state"], rows[0]["mean"], rows[3]["state"]) == ("superseded", "", "missing")


def test_a_later_format_is_refused(results):
    for path in results.glob("runs/*/spec.json"):
        write_json(path, read_json(path) | {"format": 2})
    with pytest.raises(UserError, match="Upgrade"):
        table_rows(results)


def test_labels_stay_text(tmp_path):
    label = "=1+1 | <b>50% & $x^$ \\input{a}\nb_c"
    table = Table("labels", label, [replace(TABLES["demo"]("paper").cells[0], row=label, column="$\\frac$")])
    rows, markdown, latex = table_rows(tmp_path, table)
    assert rows[0]["row"] == "'" + label
    assert r"| =1+1 \| \<b\>50% \& \$x^\$ \\input{a} b\_c | missing |" in markdown
    assert r"\textless{}b\textgreater{}50\% \& \$x\textasciicircum{}\$ \textbackslash{}input\{a\} b\_c" in latex
    assert all(path.exists() for path in api.plot([table], api.Options(results=tmp_path)))
    with pytest.raises(UserError, match="file name"):
        replace(table, name="../up")


def test_a_figure_shows_the_tables_numbers(results):
    from largebatch.report.figures import batch_figure, curves_figure

    (scores,) = api.scores(["goyal-table1"], api.Options(results=results))
    axes = batch_figure(scores).axes[0]
    assert {25, 23.6, 23.74} <= {value for line in axes.lines for value in line.get_ydata()}
    assert any("diverged" in text.get_text() for text in axes.get_legend().get_texts())
    assert list(curves_figure(scores).axes[0].lines[1].get_ydata()[-4:]) == [25, 29, 22, 21]


def test_a_moved_folder_is_reported_with_no_torch_git_or_data(results, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.copytree(results, elsewhere / "results")
    for module in ("torch", "torchvision"):
        (elsewhere / f"{module}.py").write_text("raise ImportError")
    bare = {"cwd": elsewhere, "env": os.environ | {"PATH": "", "PYTHONPATH": str(elsewhere)}}
    assert "25.00 ± 1.58" in cli("table", "goyal-table1", **bare)
    cli("plot", "goyal-table1", **bare)
    figures = sorted((elsewhere / "results" / "figures").iterdir())
    assert [path.read_bytes()[:4] for path in figures] == [b"%PDF", b"\x89PNG"] * 2
    for script, folder in (("tables.py", "tables"), ("figures.py", "figures")):
        made = {path: path.read_bytes() for path in (elsewhere / "results" / folder).iterdir()}
        shutil.rmtree(elsewhere / "results" / folder)
        subprocess.run([sys.executable, ROOT / "analysis" / script], check=True, **bare)
        assert {path: path.read_bytes() for path in made} == made
