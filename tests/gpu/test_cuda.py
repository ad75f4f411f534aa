"""The CUDA path against the CPU's, and NCCL. `make gpu-check` runs these on a GPU, `make test-gpu` on a
simulated one."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import assert_same_run, cli, make_spec, make_trainer, only_run, run_file
from torch import distributed

from largebatch.sync.world import LOOPBACK, World, connect, meet
from largebatch.train import compute, probes
from largebatch.train.reports import Reports

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

CASES = [
    {"model_args": {"zero_gamma": False}, "optimizer": {"lr": 0.05, "nesterov": True, "clip_norm": 1}},
    {"model": "alexnet-tiny", "augmentation": "pad-crop", "optimizer": {"name": "lars", "lr": 5, "weight_decay": 1e-3}},
    {"model": "user_models:Classic", "bn_update": "per-group", "optimizer": {"name": "adam", "lr": 1e-3, "eps": 1e-4}},
]


def trained(spec, pack, device, steps=4, **placement):
    trainer = make_trainer(spec, pack, device, **placement)
    losses = [trainer.step()[0].item() for _ in range(steps)]
    return losses, trainer.evaluate(), trainer.state_dict()["model"]


def losses_without_waiting(trainer):
    """Five steps. After two of warm-up, any wait for the device raises.

    LARS logs its layers' norms at 32 steps of a run, and waits for them. In a run this short that is every step.
    """
    totals = [trainer.step() for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with mock.patch.object(probes, "samples_layers", return_value=False):
            totals += [trainer.step() for _ in range(3)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return [each[0].item() for each in totals]


@contextmanager
def connected(folder):
    """A world of one rank, joined through NCCL."""
    world = World(device=torch.device("cuda", 0))
    connect(world, meet(world, folder / "address.json", LOOPBACK))
    try:
        yield world
    finally:
        distributed.destroy_process_group()


def same(ours, theirs, tolerance=1e-8):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0, check_device=False)


@pytest.mark.parametrize("changes", CASES)
def test_float64_on_the_gpu_is_the_cpus(changes, photo_pack):
    spec = make_spec(**changes)
    same(trained(spec, photo_pack, "cuda", micro_batch=24, loader_workers=2), trained(spec, photo_pack, "cpu"))


def test_compiled_float64_is_the_cpus(photo_pack):
    if not compute.can_compile(torch.device("cuda")):
        pytest.skip("torch.compile does not work on this GPU")
    spec = make_spec(**CASES[1])
    same(trained(spec, photo_pack, "cuda", compile=True), trained(spec, photo_pack, "cpu"), 1e-6)


@pytest.mark.parametrize(
    ("half", "compiled"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float16, False)]
)
def test_mixed_precision_follows_float32_and_never_waits_for_the_device(half, compiled, photo_pack, monkeypatch):
    if half == torch.bfloat16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no native bf16")
    spec = make_spec(**CASES[1] | {"precision": "mixed"})
    expected = trained(spec, photo_pack, "cpu", steps=5)[0]
    monkeypatch.setattr(compute, "autocast_type", lambda *_: half)
    trainer = make_trainer(spec, photo_pack, "cuda", compile=compiled)
    if trainer.loss_scale:
        trainer.loss_scale.state[0] = 2.0**10
    assert losses_without_waiting(trainer) == pytest.approx(expected, rel=0.03)


def test_an_fp16_overflow_skips_the_update(photo_pack, monkeypatch):
    monkeypatch.setattr(compute, "autocast_type", lambda *_: torch.float16)
    trainer = make_trainer(make_spec(**CASES[1] | {"precision": "mixed"}), photo_pack, "cuda")
    trainer.loss_scale.state[0] = 2.0**40
    before = copy.deepcopy(list(trainer.network.parameters()))
    assert trainer.step()[2] == 1
    same(list(trainer.network.parameters()), before, 0)


def test_a_step_through_nccl(photo_pack, tmp_path):
    spec = make_spec(**CASES[0])
    expected = trained(spec, photo_pack, "cpu")
    with connected(tmp_path) as world:
        same(trained(spec, photo_pack, "cuda", micro_batch=16), expected)
        reports = Reports(world)
        for step in (1, 2):
            reports.send(step, torch.tensor([step, 0, 0], dtype=torch.float64, device="cuda"), False, False)
        assert [report.loss_sum for report in reports.receive(everything=False)] == [1]
        assert [report.loss_sum for report in reports.receive(everything=True)] == [2]


def test_the_default_path_of_many_gpus_compiled_split_into_buckets_and_in_mixed_precision(photo_pack, tmp_path):
    spec = make_spec(precision="mixed", model_args={"width": 192, "zero_gamma": False}, optimizer={"lr": 0.002})
    expected = trained(spec, photo_pack, "cpu", steps=5)[0]
    with connected(tmp_path):
        trainer = make_trainer(spec, photo_pack, "cuda", compile=True, micro_batch=8)
        if trainer.loss_scale:
            trainer.loss_scale.state[0] = 2.0**10
        assert losses_without_waiting(trainer) == pytest.approx(expected, rel=0.03)


def test_a_run_paused_on_one_gpu_and_resumed_on_all_is_the_cpus(photo_pack, tmp_path, monkeypatch):
    file = run_file(tmp_path / "run.toml", photo_pack, **CASES[1])
    cli("train", file, "--results", tmp_path / "gpu", "--ranks", 1, "--stop-after", 2)
    cli("train", file, "--results", tmp_path / "gpu", "--ranks", min(torch.cuda.device_count(), 5))
    assert only_run(tmp_path / "gpu").last_attempt()["devices"] == [torch.cuda.get_device_name()]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    cli("train", file, "--results", tmp_path / "cpu")
    assert_same_run(only_run(tmp_path / "gpu"), only_run(tmp_path / "cpu"), 1e-8)
