import math

import pytest

from largebatch.papers import TABLES
from largebatch.recipe import Schedule
from largebatch.schedule import learning_rate
from largebatch.train.logs import MAX_STEP_ROWS, logs_step

STEPS = 1_281_167 // 8192


def rates_of(spec):
    return [learning_rate(spec.rates, step, STEPS, spec.epochs) for step in range(spec.epochs * STEPS)]


@pytest.mark.parametrize(("row", "warmup"), [(1, "none"), (2, "constant"), (3, "gradual")])
def test_goyals_schedule_against_a_loop_that_follows_the_paper(row, warmup):
    expected, lr = [], 3.2 if warmup == "none" else 0.1
    for epoch in range(90):
        if epoch == 5:
            lr = 3.2
        if epoch in (30, 60, 80):
            lr /= 10
        for _ in range(STEPS):
            expected.append(lr)
            if warmup == "gradual" and epoch < 5:
                lr += (3.2 - 0.1) / (5 * STEPS)
    assert rates_of(TABLES["goyal-table1"]("paper").cells[row].spec) == pytest.approx(expected, rel=1e-11)


def test_the_polynomial_counts_from_step_zero_as_in_caffe():
    rates = rates_of(TABLES["you-table5"]("paper").cells[2].spec)
    assert rates[0] == 1
    assert rates[STEPS] == pytest.approx(1 + 13 / 2)
    assert rates[2 * STEPS] == pytest.approx(14 * 0.98**2)
    assert rates[50 * STEPS] == pytest.approx(14 / 4)


@pytest.mark.parametrize(("scaling", "peak"), [("none", 0.1), ("linear", 3.2), ("sqrt", 0.1 * math.sqrt(32))])
def test_scaling_rules(scaling, peak):
    assert Schedule(scaling=scaling).resolve(0.1, 8192).peak == pytest.approx(peak)


@pytest.mark.parametrize("total", [5, 2000, 2001, 450_360])
def test_only_long_runs_thin_their_step_log(total):
    logged = [step for step in range(1, total + 1) if logs_step(step, total)]
    assert logged[-1] == total
    assert len(logged) == total if total <= 2000 else 1000 < len(logged) <= MAX_STEP_ROWS + 1
