"""CUDA graphs against the CPU's run. `make gpu-check` runs these."""

import pytest
import torch
from support import make_spec, make_trainer
from test_cuda import CASES, losses_without_waiting, same, trained

from largebatch.fast_paths import CUDA_GRAPHS, FAST_PATHS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.parametrize(("changes", "compiled"), [(CASES[0], False), (CASES[1], False), (CASES[1], True)])
def test_replayed_steps_around_an_evaluation_are_the_cpus(changes, compiled, photo_pack, monkeypatch):
    spec = make_spec(**changes | {"bn_update": "per-group"})
    expected = trained(spec, photo_pack, "cpu", steps=6)
    monkeypatch.setenv(opt_in.VARIABLE, opt_in.CUDA_GRAPHS)
    trainer = make_trainer(spec, photo_pack, "cuda", compile=compiled, loader_workers=2)
    assert trainer.compute.graphed
    losses = []
    for _ in range(2):
        losses += [trainer.step()[0].item() for _ in range(3)]
        scores = trainer.evaluate()
    same((losses, scores, trainer.state_dict()["model"]), expected, 1e-6 if compiled else 1e-8)


@pytest.mark.parametrize("paths", [(CUDA_GRAPHS,), FAST_PATHS])
def test_replays_in_mixed_precision_follow_float32_and_never_wait(paths, photo_pack, monkeypatch):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("no native bf16")
    spec = make_spec(**CASES[0] | {"precision": "mixed"})
    expected = trained(spec, photo_pack, "cpu", steps=5)[0]
    monkeypatch.setenv(opt_in.VARIABLE, ",".join(paths))
    trainer = make_trainer(spec, photo_pack, "cuda", compile=True)
    assert trainer.compute.graphed
    assert losses_without_waiting(trainer) == pytest.approx(expected, rel=0.03)
