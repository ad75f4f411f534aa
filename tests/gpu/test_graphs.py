"""CUDA graphs against the CPU's run."""

import pytest
import torch
from support import make_spec, make_trainer
from test_cuda import CASES, connected, losses_without_waiting, same, trained

from largebatch.fast_paths import CUDA_GRAPHS, FAST_PATHS
from largebatch.train import compute

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(
    ("changes", "micro_batch", "compiled"),
    [(CASES[0], 40, False), (CASES[1], 8, False), (CASES[0], 16, False), (CASES[1], 8, True)],
    ids=["one pass", "accumulating", "passes of two sizes", "compiled"],
)
def test_replayed_steps_around_an_evaluation_are_the_cpus(changes, micro_batch, compiled, photo_pack):
    spec = make_spec(**changes | {"bn_update": "per-group", "noise_every": 4})
    expected = trained(spec, photo_pack, "cpu", steps=6)
    placement = {"compile": compiled, "micro_batch": micro_batch, "loader_workers": 2, "fast_paths": (CUDA_GRAPHS,)}
    trainer = make_trainer(spec, photo_pack, "cuda", **placement)
    assert trainer.compute.fast_paths == (CUDA_GRAPHS,)
    losses = []
    for _ in range(2):
        losses += [trainer.step()[0].item() for _ in range(3)]
        scores = trainer.evaluate()
    same((losses, scores, trainer.state_dict()["model"]), expected, 1e-6 if compiled else 1e-8)


def test_replays_beside_nccl_are_the_cpus(photo_pack, tmp_path):
    spec = make_spec(**CASES[0])
    expected = trained(spec, photo_pack, "cpu")
    with connected(tmp_path):
        same(trained(spec, photo_pack, "cuda", micro_batch=16, fast_paths=(CUDA_GRAPHS,)), expected)


def test_replays_follow_the_loss_scale_as_it_falls(photo_pack, monkeypatch):
    monkeypatch.setattr(compute, "autocast_type", lambda *_: torch.float16)
    spec, skips = make_spec(**CASES[0] | {"precision": "mixed", "epochs": 5}), []
    for paths in ((), (CUDA_GRAPHS,)):
        trainer = make_trainer(spec, photo_pack, "cuda", fast_paths=paths)
        trainer.loss_scale.state[0] = 2.0**26
        skips.append([trainer.step()[2].item() for _ in range(15)])
    assert skips[0] == skips[1] and skips[0][2] == 1 and skips[0][-1] == 0


def test_all_fast_paths_in_mixed_precision_follow_float32_and_never_wait(photo_pack):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no native bf16")
    spec = make_spec(**CASES[0] | {"precision": "mixed"})
    expected = trained(spec, photo_pack, "cpu", steps=5)[0]
    trainer = make_trainer(spec, photo_pack, "cuda", compile=True, fast_paths=FAST_PATHS)
    assert losses_without_waiting(trainer) == pytest.approx(expected, rel=0.03)
