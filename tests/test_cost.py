"""The cost model, on made-up hardware whose times are known, and against the algorithms' real messages."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, write_toml

from largebatch import api
from largebatch.catalogue import Footprint
from largebatch.cost import traffic
from largebatch.cost.buckets import buckets_of, exposed_s
from largebatch.cost.fit import Observation, fit
from largebatch.cost.model import Link, Model, StepTime, Work, kind_of, placed_on
from largebatch.errors import UserError
from largebatch.launch import submit
from largebatch.papers import goyal
from largebatch.placement import Placement
from largebatch.store import Setup

SETUP = Setup("site", "host", "cuda", "P100", 8, 4, 50.0, False, "")
RESNET = goyal.recipe("paper")
FOOTPRINT = Footprint(25_000_000, 1, 1)
SITE = {"gpus_per_node": 8, "cpus_per_node": 128, "gpu_model": "H100", "max_ranks": 64, "time_limit_minutes": 600}


def on(ranks, share=32):
    return RESNET.replace(batch=ranks * share)


def observe(truth, ranks, share):
    spec, placement = on(ranks, share), replace(placed_on(truth.setup, ranks), micro_batch=share)
    probes = [(size, truth.seconds(traffic.all_reduce(size, placement)), 0) for size in (4096, 1e8) if ranks > 1]
    step = truth.step(spec, placement, truth.works[kind_of(spec)])
    return Observation(spec, truth.setup, placement, FOOTPRINT, step, probes)


def hardware(gbit, overlap=0.6, latency_s=2e-5):
    work = Work(FOOTPRINT, 0.01, 0.005, 1e-4)
    links = Link.of_gbit(300, 5e-6), Link.of_gbit(0.8 * gbit, latency_s)
    return Model(replace(SETUP, network_gbit=gbit), *links, overlap, 2e-11, {kind_of(RESNET): work})


@given(st.floats(0, 1), st.floats(1e-6, 1e-3), st.floats(1, 400), st.integers(1, 512), st.integers(1, 16))
def test_a_fit_at_two_rates_predicts_any_rate_and_size(overlap, latency_s, gbit, nodes, groups):
    shapes = [(1, 32), (1, 256), (8, 32), (16, 32), (32, 64)]
    seen = [observe(hardware(rate, overlap, latency_s), *shape) for rate in (10, 100) for shape in shapes]
    truth = hardware(gbit, overlap, latency_s)
    model, wanted = fit(truth.setup, seen), observe(truth, 8 * nodes, 32 * groups)
    predicted = model.step(wanted.spec, wanted.placement, model.work(wanted.spec, None))
    assert vars(predicted) == pytest.approx(vars(wanted.step), rel=1e-4, abs=1e-7)


@pytest.mark.parametrize("other", [{"site": "other"}, {"host": "other"}, {"choices": "compile = False"}])
def test_timings_from_elsewhere_are_not_fitted(other):
    assert fit(replace(SETUP, **other), [observe(hardware(50), 16, 32)]) == Model.assumed(replace(SETUP, **other))


def test_a_timing_that_landed_on_another_device_is_not_fitted():
    usual = [observe(hardware(50), 1, share) for share in (32, 64)]
    stray = replace(usual[0], step=StepTime(9, 0, 0), devices=("K80",))
    assert fit(SETUP, [stray, *usual]) == fit(SETUP, usual)


def test_goyals_inputs_by_hand():
    """100 MB, a backward pass of 120 ms, and 50 Gbit/s, on 44 servers."""
    work, placement = Work(FOOTPRINT, 0, 0.180 / 32, 0), placed_on(SETUP, 352)
    model = Model(SETUP, Link(0, 0), Link.of_gbit(50))
    on_links = 2 * 351 / 352 * 1e8 * 8 / 50e9
    assert replace(model, overlap=0).step(on(352), placement, work) == StepTime(0.18, pytest.approx(on_links), 0)
    assert model.step(on(352), placement, work).communication_s == pytest.approx(on_links * (1 - (76 << 20) / 1e8))
    slow = replace(model, between=Link.of_gbit(5))
    busy_from_second_bucket = 10 * on_links * (1 - (1 << 20) / 1e8) - 0.120 * (1 - (26 << 20) / 1e8)
    assert slow.step(on(352), placement, work).communication_s == pytest.approx(busy_from_second_bucket)


def test_a_cpu_that_moves_the_bytes_itself_hides_less():
    work, placement = Work(FOOTPRINT, 0, 1, 0, buckets=[(1, 1)]), Placement("cpu", nodes=2, ranks=2, cores_per_rank=4)
    seen = Observation(
        on(2),
        replace(SETUP, device="cpu"),
        placement,
        FOOTPRINT,
        StepTime(32, 0, 0),
        [(1e8, 1, 0.25), (1e6, 0.01, 0.0025)],
    )
    model = replace(fit(seen.setup, [seen]), handling_byte_s=0)
    assert model.step(on(2), placement, work).communication_s == pytest.approx(0.25)
    assert model.step(on(2), replace(placement, device="cuda"), work).communication_s == pytest.approx(0)


def test_heavy_last_layers_hide_behind_the_backward_pass_and_heavy_first_ones_cannot():
    convolution, dense = (1e6, 9), (99e6, 1)
    assert exposed_s(buckets_of([convolution, dense]), 0.5, 1) == pytest.approx(0.005)
    assert exposed_s(buckets_of([convolution, dense]), 2, 1) == pytest.approx(2 - 0.9)
    assert exposed_s(buckets_of([dense, convolution]), 0.5, 1) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("algorithm", "ranks", "nodes", "inside", "between"),
    [
        ("ring", 4, 1, (6, 1.5), (0, 0)),
        ("halving-doubling", 8, 2, (0, 0), (6, 1.75)),
        ("halving-doubling", 6, 1, (6, 3.5), (0, 0)),
        ("hierarchical", 8, 4, (2, 2), (4, 1.5)),
        ("backend", 1, 1, (0, 0), (0, 0)),
    ],
)
def test_rounds_and_bytes_of_each_algorithm(algorithm, ranks, nodes, inside, between):
    assert traffic.all_reduce(1, Placement("cpu", nodes, ranks, all_reduce=algorithm)) == (inside, between)


def test_a_slower_network_lowers_the_recommended_number_of_gpus(tmp_path):
    def predicted(gbit):
        site = write_toml(tmp_path / "site.toml", SITE | {"network_gbit": gbit})
        options = api.Options(cluster=site, results=tmp_path, only="gradual")
        (prediction,) = api.predict(["goyal-table1"], options, [65536])
        return prediction

    fast, slow = predicted(400), predicted(2)
    assert (fast.recommended(0.8).ranks, slow.recommended(0.8).ranks) == (64, 8)
    last = fast.forecasts[-1]
    assert (last.ranks, last.nodes, last.available) == (2048, 256, False)
    assert last.train_s == pytest.approx(90 * 19 * last.step.total_s)
    assert last.efficiency == pytest.approx(fast.forecasts[0].gpu_hours / last.gpu_hours)


@pytest.mark.parametrize(("batch", "cause"), [(100, "does not divide"), (1 << 21, "above the 1281167"), (0, "batch")])
def test_a_batch_that_cannot_run_is_not_predicted(tmp_path, batch, cause):
    with pytest.raises(UserError, match=cause):
        api.predict(["goyal-table1"], api.Options(results=tmp_path), [batch])


def test_a_job_asks_for_its_predicted_time_with_a_margin_and_at_most_the_sites_limit(tmp_path):
    options = api.Options(cluster=write_toml(tmp_path / "site.toml", SITE), results=tmp_path, seeds=1, only="gradual")
    grid = api.plan(["goyal-table1"], options)
    (run,) = api.status(["goyal-table1"], options)
    ((_, script),) = submit.scripts(grid)
    assert 60 < run.seconds_left < 3600 and f"--time={int(3 * run.seconds_left / 60 + 35)}\n" in script.text
    grid.runs[0].task.run.path.mkdir(parents=True)
    grid.runs[0].task.run.metrics_csv.write_text("ranks,images_per_s\n64,1e9\n")  # from a faster cluster
    assert submit.scripts(grid)[0][1].text == script.text
    lab = replace(options, cluster=ROOT / "jobs" / "clusters" / "lab.toml", only="LB+LR+GBN+RA")
    grid = api.plan(["hoffer-table2"], lab)
    assert all(f"--time={grid.profile.time_limit_minutes}\n" in script.text for _, script in submit.scripts(grid))
