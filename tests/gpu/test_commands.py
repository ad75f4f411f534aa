"""Whole commands on simulated GPUs: two ranks through NCCL's branches, each way to combine them, and other cards."""

import os

import pytest
import simulator
from coco_support import DETECTOR
from simulator import cards
from support import assert_same_run, cli, column, only_run, run_file, runs_in, write_toml
from test_cuda import CASES

from largebatch.store import Run

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not simulator.active(), reason="needs tests/gpu/simulate")]

METHODS = [
    {"name": "16-bit"},
    {"name": "parameter-server"},
    {"name": "model-averaging", "workers": 2, "every": 2},
    {"name": "block-momentum", "workers": 2, "every": 2},
    {"name": "1-bit", "workers": 2, "exact_steps": 1},
]
MIXED = CASES[1] | {"precision": "mixed"}


def machine(card="h100", gpus=2):
    return os.environ | {cards.CARD_VARIABLE: card, cards.COUNT_VARIABLE: str(gpus)}


def without_gpus():
    return {name: value for name, value in os.environ.items() if name != cards.CARD_VARIABLE} | {
        "CUDA_VISIBLE_DEVICES": ""
    }


def assert_same_as_on_the_cpu(files, folder, *options):
    """On two ranks each, with a pause on the GPUs."""
    submit = ["submit", *files, "--ranks", 2, *options, "--results"]
    cli(*submit, folder / "gpu", "--stop-after", 2, env=machine())
    cli(*submit, folder / "gpu", env=machine())
    cli(*submit, folder / "cpu", env=without_gpus())
    runs = runs_in(folder / "gpu")
    assert len(runs) == len(files)
    for run, reference in zip(runs, runs_in(folder / "cpu"), strict=True):
        attempt = run.last_attempt()
        assert (attempt["transport"], attempt["ranks"], attempt["first_step"]) == ("nccl", 2, 2)
        assert run.was_simulated() and not reference.was_simulated()
        assert_same_run(run, reference)


def test_each_way_to_combine_two_ranks_gives_the_cpus_run(photo_pack, tmp_path):
    cases = [CASES[1] | {"noise_every": 3}, *({"sync": method} for method in METHODS)]
    files = [run_file(tmp_path / f"{number}.toml", photo_pack, batch=32, **case) for number, case in enumerate(cases)]
    assert_same_as_on_the_cpu(files, tmp_path)


@pytest.mark.parametrize("options", [("--all-reduce", "ring"), ("--parallel", "hybrid")], ids=" ".join)
def test_our_own_exchanges_give_the_cpus_run(options, photo_pack, tmp_path):
    file = run_file(tmp_path / "run.toml", photo_pack, model="alexnet-tiny", batch=32)
    assert_same_as_on_the_cpu([file], tmp_path, *options)


def test_an_asynchronous_server_applies_each_workers_gradient(photo_pack, tmp_path):
    """The order of its updates differs from run to run."""
    file = run_file(tmp_path / "run.toml", photo_pack, batch=32, sync={"name": "asynchronous", "workers": 2})
    cli("train", file, "--results", tmp_path, env=machine())
    run = only_run(tmp_path)
    assert run.last_attempt()["transport"] == "nccl" and run.result()["state"] == "finished"
    assert sorted(column(run.log("updates"), "worker")) == [0] * 8 + [1] * 8


def test_a_detector_trains_alike_on_one_gpu_and_on_two(coco_pack, tmp_path):
    """A CPU would draw other samples."""
    file = write_toml(tmp_path / "run.toml", DETECTOR | {"data": str(coco_pack), "epochs": 1})
    for ranks in (1, 2):
        cli("train", file, "--ranks", ranks, "--results", tmp_path / str(ranks), env=machine())
    one, two = only_run(tmp_path / "1"), only_run(tmp_path / "2")
    assert two.last_attempt()["transport"] == "nccl"
    assert_same_run(two, one, scores=["val_box_ap", "val_mask_ap"])


def test_sharpness_on_a_gpu_is_the_cpus(photo_pack, tmp_path):
    run_file(tmp_path / "parent.toml", photo_pack, epochs=1)
    measure = {"parent": "parent.toml", "train_images": 40, "measure": {"name": "sharpness", "iterations": 2}}
    file = write_toml(tmp_path / "measure.toml", measure)
    cli("submit", file, "--results", tmp_path / "gpu", env=machine(gpus=1))
    cli("submit", file, "--results", tmp_path / "cpu", env=without_gpus())
    ours, reference = (Run(next(tmp_path.glob(f"{side}/runs/*/measure.csv")).parent) for side in ("gpu", "cpu"))
    assert ours.was_simulated()
    assert column(ours.measure_csv, "sharpness") == pytest.approx(column(reference.measure_csv, "sharpness"), rel=1e-6)


@pytest.fixture(scope="module")
def float32_losses(photo_pack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cpu")
    cli("train", run_file(folder / "run.toml", photo_pack, **MIXED), "--results", folder, env=without_gpus())
    return column(only_run(folder).steps_csv, "loss")


@pytest.mark.parametrize(
    ("card", "number_type"), [("h100", "bfloat16"), ("t4", "float16"), ("mi300x", "bfloat16")], ids=str
)
def test_each_card_trains_two_ranks_in_its_own_half_type(card, number_type, float32_losses, photo_pack, tmp_path):
    site = tmp_path / "site.toml"
    site.write_text('scheduler = "local"\ngpus_per_node = 2\ncpus_per_node = 2\n')
    file = run_file(tmp_path / "run.toml", photo_pack, **MIXED)
    cli("submit", file, "--ranks", 2, "--cluster", site, "--results", tmp_path, env=machine(card))
    run = only_run(tmp_path)
    attempt = run.last_attempt()
    assert attempt["devices"] == [cards.CARDS[card].name]
    assert (attempt["number_type"], attempt["transport"]) == (number_type, "nccl")
    assert column(run.steps_csv, "loss") == pytest.approx(float32_losses, rel=0.05)
