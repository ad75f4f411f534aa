"""A run on the simulated GPU gives its results to tables, and its times to nothing."""

import pytest
from simulator.cards import CARDS
from support import fake_run, runs_in
from test_scaling import add_run, table_of, values
from test_timing import fake_timings, options_for, scored

from largebatch import api
from largebatch.errors import UserError
from largebatch.files import write_json
from largebatch.launch import budget
from largebatch.papers import TABLES
from largebatch.papers.metrics import FINAL_ERROR, to_target
from largebatch.report.reading import Logs
from largebatch.report.tables import markdown

SIMULATED = CARDS["h100"].name


def ran_on(run, *devices):
    for number, device in enumerate(devices, 1):
        write_json(run.path / "attempts" / f"{number:04d}.json", {"devices": [device]})


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_one_simulated_attempt_takes_away_a_runs_times_and_leaves_its_error(card, tmp_path):
    run = fake_run(tmp_path, TABLES["goyal-table1"]("paper").cells[0].spec, [30])
    metrics = [FINAL_ERROR, to_target("seconds", 50), to_target("gpu_hours", 50)]
    ran_on(run, card.model, card.model)
    assert [Logs(run).value(metric) for metric in metrics] == pytest.approx([30, 810, 0.45])
    ran_on(run, card.name, card.model)
    assert [Logs(run).value(metric) for metric in metrics] == [30, None, None]
    (scores,) = api.scores(["goyal-table1"], api.Options(results=tmp_path))
    assert "simulated GPU" in markdown(scores)


def test_simulated_timings_reach_no_table_and_no_prediction(tmp_path):
    options = options_for(tmp_path, scheduler="local", max_ranks=8)
    fake_timings(options, 0.2, "2020", SIMULATED, up_to=8)
    plan = api.plan(["goyal-figure8"], options)
    assert scored(options).cells[0].values and budget.model_of(plan).works
    for run in runs_in(tmp_path):
        ran_on(run, SIMULATED)
    assert not any(score.values or score.predicted for score in scored(options).cells)
    assert not budget.model_of(plan).works


def test_a_simulated_epoch_forecasts_no_runs_time(tmp_path):
    plan = api.plan(["demo"], api.Options(results=tmp_path))
    run = plan.runs[0].task.run
    run.path.mkdir(parents=True)
    run.metrics_csv.write_text("ranks,images_per_s\n1,7\n")
    assert budget.speeds(plan)[run.id] == budget.Speed(7, measured=True)
    ran_on(run, SIMULATED)
    assert not budget.speeds(plan)[run.id].measured


def test_a_scaling_plot_leaves_simulated_runs_out(tmp_path):
    add_run(tmp_path, [(2, 7)], [{"devices": [SIMULATED]}], seed=1)
    with pytest.raises(UserError, match="on real hardware"):
        table_of(tmp_path)
    add_run(tmp_path, [(1, 100)])
    assert values(table_of(tmp_path), "images_per_s") == [[100]]
