"""Timings: what they count, where they are stored, and how tables keep hardware apart."""

import csv
import os
import re
from dataclasses import replace

import pytest
from support import BASE, IMAGENET, cli, make_spec, runs_in, write_toml

from largebatch import api
from largebatch.cost import traffic
from largebatch.cost.model import StepTime
from largebatch.errors import UserError
from largebatch.launch import submit
from largebatch.placement import Placement
from largebatch.report.figure_data import figure_data
from largebatch.report.tables import markdown
from largebatch.store import read_rows

SITE = {"gpus_per_node": 8, "cpus_per_node": 128, "max_ranks": 16}


@pytest.fixture
def cluster_named(tmp_path, monkeypatch):
    def name(text):
        program = tmp_path / "bin" / "scontrol"
        program.parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\necho 'ClusterName   = {text}'\n" if text else "#!/bin/sh\nexit 1\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(program.parent))

    return name


def options_for(tmp_path, wishes=None, **changes):
    site = write_toml(tmp_path / "site.toml", SITE | changes)
    return api.Options(cluster=site, results=tmp_path, seeds=1, wishes=wishes or api.Wishes())


def fake_timings(options, compute_s, started, device="P100", up_to=16):
    """Each doubling of the ranks beyond a node adds a tenth of `compute_s`."""
    for planned in api.plan(["goyal-figure8"], options).runs:
        spec, placement = planned.task.spec, planned.task.placement
        if placement.ranks <= up_to:
            run = options.store.run(planned.task.run.id.replace("DATA", IMAGENET.fingerprint))
            run.create(spec, IMAGENET, setup=planned.setup)
            row = StepTime(compute_s, 0.1 * compute_s * (placement.nodes - 1), 0).columns(spec, placement.ranks, 100)
            run.log("timing").write_text(f"{','.join(row)}\n{','.join(map(str, row.values()))}\n")
            facts = {"devices": [device], "nodes": placement.nodes, "transport": "infiniband", "number_type": "float32"}
            chosen = {"micro_batch": 32, "shares": [], "all_reduce": "backend", "parallel": "data"}
            measured = {"shared_cores": False, "buckets": [], "footprint": vars(planned.footprint), "started": started}
            run.finish({"state": "finished", "steps": 1, **facts, **chosen, **measured})


def scored(options):
    (scores,) = api.scores(["goyal-figure8"], options)
    return scores


def test_a_timings_id_follows_its_hardware_and_placement_and_no_other_setting(tmp_path, cluster_named):
    def first_id(wishes=None, **changes):
        return api.plan(["goyal-figure8"], options_for(tmp_path, wishes, **changes)).runs[0].task.run.id

    cluster_named("north")
    ids = [first_id(), first_id(partition="old"), first_id(network_gbit=25), first_id(api.Wishes(compile=False))]
    assert first_id(api.Wishes(checkpoint_steps=5), account="mine", time_limit_minutes=90) == ids[0]
    cluster_named("south")
    assert len({*ids, first_id()}) == 5
    cluster_named("")
    assert "scontrol" in api.plan(["goyal-figure8"], options_for(tmp_path)).obstacles[-1]


def test_a_table_takes_one_clusters_timings_and_predicts_the_rest(tmp_path, cluster_named):
    options = options_for(tmp_path)
    cluster_named("north")
    fake_timings(options, 0.2, "2020")
    cluster_named("south")
    assert scored(options).cells[0].state == "missing"
    fake_timings(options, 0.1, "2021", "V100", up_to=8)
    south = scored(options)
    assert south.by_place["8 GPUs, batch 256", "images/s"].values == [2560]
    assert south.by_place["16 GPUs, batch 512", "images/s"].state == "predicted"
    assert "Timed on V100" in markdown(south) and "other hardware" in markdown(south)
    assert scored(replace(options, cluster=None)).cells[0].values == south.cells[0].values  # the latest

    cluster_named("north")
    north = scored(options)
    assert north.by_place["16 GPUs, batch 512", "efficiency (%)"].values == [pytest.approx(100 / 1.1)]
    last = north.cells[-1]
    assert (last.mean, last.published.value) == (None, 90) and 0 < last.predicted < 100
    assert "between nodes 10 Gbit/s and 100 µs, assumed" in markdown(north) and ": held" not in markdown(north)
    lines = {point.line for point in figure_data(north, north.table.plots[0]).points if point.x == 352}
    assert lines == {"predicted", "published"}


def test_timings_are_queued_last_on_whole_nodes_and_one_after_another(tmp_path, cluster_named):
    cluster_named("north")
    options = replace(options_for(tmp_path), scale="small", seeds=2)
    *_, everything = submit.write_scripts(api.plan(["you-table8"], options), api.Guards(), tmp_path / "scripts")
    texts = [path.read_text() for path in sorted((tmp_path / "scripts").glob("*.sbatch"))]
    kinds = [("--exclusive" in text, "--array" in text) for text in texts]
    assert kinds == [(False, True)] * 2 + [(True, False)] * 2
    assert sorted(re.findall(r":\${job(\d)}", everything.read_text().splitlines()[-1])) == ["1", "2", "3"]


def test_every_row_of_a_study_is_compiled_or_none_is(tmp_path, cluster_named):
    cluster_named("north")
    for name, compiled in (("goyal-figure8", True), ("krizhevsky-table1", False)):
        runs = api.plan([name], options_for(tmp_path, max_ranks=352)).runs
        assert {each.task.placement.compile for each in runs if each.setup} == {compiled}


def test_status_finds_a_timing_that_was_made_with_other_options(tmp_path, cluster_named):
    cluster_named("north")
    fake_timings(options_for(tmp_path, api.Wishes(micro_batch=64)), 0.1, "2020")
    assert {run.state for run in api.status(["goyal-figure8"], options_for(tmp_path))} == {"finished"}
    assert {run.state for run in api.status(["goyal-figure8"], options_for(tmp_path, partition="old"))} == {"missing"}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"timing": {"ranks": 6}}, "use 1 to 5"),
        ({"timing": {"ranks": 1}, "sync": {"name": "1-bit", "workers": 5}}, "the 5 workers"),
        ({"timing": {}, "noise_every": 3}, "no effect on a timing"),
        ({"parent": BASE | {"timing": {}}}, "leaves no weights"),
        ({"timing": {"rank": 2}}, "ranks"),
    ],
)
def test_a_timing_that_cannot_be_made_is_refused(changes, cause):
    with pytest.raises(UserError, match=cause):
        make_spec(**changes)


def test_real_ranks_send_the_bytes_that_the_model_counts_and_a_slowed_link_takes_their_time(tmp_path):
    base = {"model": "hoffer-f1", "data": "fashion-sample", "batch": 64, "epochs": 3, "optimizer": BASE["optimizer"]}
    timing = {"ranks": 2, "warmup_steps": 1, "steps": 2, "rounds": 1}
    ways = {
        "exact": {"timing": timing | {"link_mbit": 400}},
        "bits": {"timing": timing, "sync": {"name": "1-bit", "workers": 2}},
        "blocks": {"timing": timing, "sync": {"name": "model-averaging", "workers": 2, "every": 3}},
    }
    files = [write_toml(tmp_path / f"{name}.toml", base | changes) for name, changes in ways.items()]
    cli(
        "submit",
        *files,
        "--results",
        tmp_path,
        preexec_fn=lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    )
    assert len(runs_in(tmp_path)) == 3
    for run in runs_in(tmp_path):
        spec, (row,) = api.RunSpec.parse(run.record()["spec"]), read_rows(run.log("timing"))
        counted = traffic.of_step(spec, Placement(ranks=2), run.result()["footprint"]["parameters"]).inside.bytes
        assert float(row["sent_bytes"]) == pytest.approx(counted, rel=0.03)
        assert float(row["train_s"]) == pytest.approx(3 * 256 * float(row["step_s"]), rel=1e-4)
        (first, left), (last, _) = run.result()["buckets"]  # the last two dense layers fill DDP's first bucket
        assert (first, first + last, left) == pytest.approx((0.183, 1, 0.817), abs=0.003)
        assert run.result()["shared_cores"] and not run.checkpoints()
        if spec.timing.link_mbit:  # a floor that no machine can beat
            assert float(row["step_s"]) > 0.9 * counted * 8 / 400e6


def test_predict_measures_once_and_then_rests_on_the_timings(tmp_path):
    run = {"model": "resnet-tiny", "data": "fashion-sample", "batch": 64, "ghost_batch": 4, "epochs": 2}
    run |= {"adversarial": 0.01}
    path = write_toml(tmp_path / "run.toml", run | {"optimizer": {"lr": 0.1}})
    site = write_toml(tmp_path / "site.toml", {"scheduler": "local", "gpus_per_node": 0, "cpus_per_node": 1})
    arguments = ["predict", path, "--cluster", site, "--results", tmp_path]
    assert "compute and loading fitted" in cli(*arguments, "--measure")
    (prediction,) = api.predict([path], api.Options(cluster=site, results=tmp_path))
    assert [each.ranks for each in prediction.forecasts] == [1, 2, 4, 8, 16] and len(runs_in(tmp_path)) == 2
    assert "compute and loading fitted" in prediction.basis and prediction.recommended(0).ranks == 1
    assert "compute and loading assumed" in api.predict([path], api.Options(results=tmp_path / "new"))[0].basis


def test_what_needs_no_run_is_calculated(tmp_path):
    options = api.Options(results=tmp_path)
    (path,) = (each for each in api.table(["you-minutes-table2"], options) if each.suffix == ".csv")
    with path.open() as file:
        cells = {(row["row"], row["column"]): row for row in csv.DictReader(file)}
    steps = cells["8 GPUs, batch 4096", "iterations"]
    assert (steps["predicted"], steps["mean"], steps["state"], steps["published"]) == (
        "31200",
        "",
        "calculated",
        "31250",
    )
    assert float(cells["8 GPUs, batch 4096", "message rounds"]["predicted"]) == 31200 * 6
    assert cells["8 GPUs, batch 4096", "time (s)"]["state"] == "missing"
