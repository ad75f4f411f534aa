"""Tables and figures from hand-written results folders."""

import csv
import math
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from matplotlib.legend import Legend
from support import ROOT, cli, fake_run, make_spec, runs_in

from largebatch import api, catalogue
from largebatch.errors import UserError
from largebatch.files import read_json, write_json, write_text
from largebatch.papers import TABLES
from largebatch.papers.table import Table
from largebatch.report import figures
from largebatch.store import DataRecord, Store

SUBSET = DataRecord("b" * 12, 13_000, 500, 10)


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
    assert "| 25.00 ± 1.58 (n=5) | 23.60 ± 0.12 (agrees) |" in markdown and "| missing | 23.74 ± 0.09 |" in markdown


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
    page = api.report([table], api.Options(results=tmp_path)).read_text()
    assert "<b>" not in page and "&lt;b&gt;50% &amp;" in page
    with pytest.raises(UserError, match="file name"):
        replace(table, name="../up")


def test_a_figure_shows_the_tables_numbers(results):
    (scores,) = api.scores(["goyal-table1"], api.Options(results=results))
    points, curves = map(figures.draw, figures.sheets(scores))
    assert {25, 23.6, 23.74} <= {value for line in points.axes[0].lines for value in line.get_ydata()}
    assert "Diverged in some or all seeds: batch 8192, no warm-up" in points.get_supxlabel().replace("\n", " ")
    assert list(curves.axes[0].lines[0].get_ydata()[-4:]) == [25, 29, 22, 21]


def test_the_distance_is_fitted_against_log_steps_at_the_first_rate(tmp_path):
    cells = TABLES["hoffer-figure2"]("small").cells
    rows = [
        f"{10 * epoch},{0.1 if epoch < 9 else 0.01},{3 * math.log(10 * min(epoch, 8)) + 1}" for epoch in range(1, 13)
    ]
    fake_run(tmp_path, cells[0].spec, []).metrics_csv.write_text("\n".join(["step,lr,distance", *rows, ""]))
    assert [float(row["mean"]) for row in table_rows(tmp_path, "hoffer-figure2", scale="small")[0][:2]] == [3, 1]
    (scores,) = api.scores(["hoffer-figure2"], api.Options("small", results=tmp_path))
    line = [(point.x, point.mean) for point in figures.sheets(scores)[0].data.points if point.line == "fit"]
    assert line == [(step, pytest.approx(3 * math.log(step) + 1)) for step in (10, 80)] * 2  # one run, in both panels


def test_a_cut_log_gives_no_value(results):
    run = Store(results).find(TABLES["goyal-table1"]("paper").cells[0].spec.hash)[0]
    run.metrics_csv.write_text(run.metrics_csv.read_text()[:-9])
    assert table_rows(results)[0][0]["state"] == "4 finished, 1 with a damaged log"


def test_only_tables_that_add_something_are_rebuilt(results):
    assert [table.name for table in api.tables_with_runs(api.Options(results=results))] == ["goyal-table1"]


def test_an_export_rebuilds_its_table_and_holds_nothing_private(results, tmp_path_factory):
    for run in runs_in(results):
        private = {"hosts": ["SECRET"], "job_id": "SECRET", "later_field": "SECRET"}
        write_json(run.path / "attempts" / "0001.json", {"commit": "abc", **private})
        for name in ("attempts/0001.diff", "checkpoint-000000001.pt", "launch/rank-0.log", "model/net.py", "notes.csv"):
            write_text(run.path / name, "SECRET")
    elsewhere = tmp_path_factory.mktemp("reviewer")
    cli("export", "goyal-table1", "--seeds", 2, "--results", results)
    shutil.unpack_archive(results / "exports" / "goyal-table1.zip", elsewhere)
    folder = elsewhere / "goyal-table1"
    texts = {path: path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert not any("SECRET" in text or str(results) in text for text in texts.values())
    assert len(runs_in(folder)) == 6 and runs_in(folder)[0].last_attempt() == {"commit": "abc"}
    shutil.rmtree(folder / "tables")
    command = next(line for line in texts[folder / "README.txt"].splitlines() if "largebatch table" in line)
    assert "23.50 ± 0.71 (n=2)" in cli(*command.split()[1:], cwd=folder)
    assert {path: path.read_text() for path in texts} == texts
    spec = make_spec(model="net:build", model_args={"from": "hub:timm/resnet", "files": ["/home/alice/start.pt"]})
    fake_run(results, spec, [1])
    with pytest.raises(UserError, match="holds '/home/alice"):
        api.export([Table("own", "", [api.Cell("a", "b", spec)])], api.Options(results=results))
    with pytest.raises(UserError, match="no run of"):
        api.export(["keskar-table2"], api.Options(results=results))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_every_tables_latex_compiles_and_fits_the_page(results):
    cell = TABLES["demo"]("paper").cells[0]
    starts = (0, 0x80, 0x100, 0x380, 0x2000, 0x2200)
    signs = [Table(f"signs{start}", " ".join(map(chr, range(start, start + 0x80))), [cell]) for start in starts]
    paths = api.table([*TABLES, *signs], api.Options(results=results))
    inputs = "".join(rf"\input{{tables/{path.name}}}\clearpage" for path in paths if path.suffix == ".tex")
    preamble = r"\documentclass{article}\usepackage{geometry}"
    (results / "all.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=results, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0 and "Float too large" not in done.stdout, done.stdout[-3000:]
    assert all(float(points) < 20 for points in re.findall(r"Overfull .hbox \((.*?)pt", done.stdout)), done.stdout


@pytest.mark.slow
def test_every_figure_draws_its_published_values_without_runs(tmp_path):
    assert all(path.stat().st_size for path in api.plot(list(TABLES), api.Options(results=tmp_path)))


def test_a_moved_folder_is_reported_with_no_torch_git_or_data(results, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("elsewhere")
    shutil.copytree(results, elsewhere / "results")
    for module in ("torch", "torchvision"):
        (elsewhere / f"{module}.py").write_text("raise ImportError")
    bare = {"cwd": elsewhere, "env": os.environ | {"PATH": "", "PYTHONPATH": str(elsewhere)}}
    assert "25.00 ± 1.58" in cli("table", "goyal-table1", **bare)
    cli("plot", "goyal-table1", **bare)
    figures = sorted((elsewhere / "results" / "figures").iterdir())
    assert [path.read_bytes()[:4] for path in figures] == [b"pane", b"%PDF", b"\x89PNG"] * 2
    for script, folder in (("tables.py", "tables"), ("figures.py", "figures")):
        made = {path: path.read_bytes() for path in (elsewhere / "results" / folder).iterdir()}
        shutil.rmtree(elsewhere / "results" / folder)
        subprocess.run([sys.executable, ROOT / "analysis" / script], check=True, **bare)
        assert {path: path.read_bytes() for path in made} == made
    cli("report", **bare)
    page = (elsewhere / "results" / "report.html").read_text()
    assert "25.00 ± 1.58" in page and "closes the gap" in page
    assert [address[:5] for address in re.findall(r'(?:src|href)="(.*?)"', page)] == ["#goya", "data:", "data:"]


def test_a_series_has_one_colour_in_all_figures_of_a_table(tmp_path):
    """At the demo's smallest batch three methods are one run, so its curves meet the series in another order."""
    for spec in {cell.spec.hash: cell.spec for cell in TABLES["demo"]("paper").cells}.values():
        fake_run(tmp_path, spec, [20], data=SUBSET)
    (scores,) = api.scores(["demo"], api.Options(results=tmp_path))
    legends = [legend for sheet in figures.sheets(scores) for legend in figures.draw(sheet).findobj(Legend)]
    colours = {}
    for legend in legends:
        for text, line in zip(legend.get_texts(), legend.get_lines(), strict=True):
            assert colours.setdefault(text.get_text(), line.get_color()) == line.get_color()
    assert len(legends) > 1 and len(set(colours.values())) == len(colours) == 4


def test_the_report_lists_the_demo_as_small(tmp_path):
    fake_run(tmp_path, TABLES["demo"]("paper").cells[0].spec, [20], data=SUBSET)
    page = api.report(["demo"], api.Options(results=tmp_path)).read_text()
    assert "<h2>Small scale</h2>" in page and "Full-size" not in page
