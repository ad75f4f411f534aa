"""Checkpoints written while training goes on, and compiled kernels kept for the next attempt."""

import errno
import shutil
import threading

import pytest
import torch
from support import cli, make_spec, make_trainer, only_run, run_file

from largebatch.placement import Placement
from largebatch.pulse import Pulse
from largebatch.store import Run
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train import checkpoint, compile_cache, loop
from largebatch.train.trainer import Trainer


@pytest.fixture
def task(tmp_path, photo_pack, monkeypatch):
    """Its clock always calls for a checkpoint."""
    monkeypatch.setattr(checkpoint, "INTERVAL_S", (0, 0))
    return Task(make_spec(), Run(tmp_path), photo_pack, Placement(loader_workers=0), stop_after=5)


def test_training_goes_on_while_a_checkpoint_of_an_earlier_step_is_written(task, monkeypatch):
    real_save, real_step, moved_on = checkpoint.save, Trainer.step, threading.Event()

    def slow_save(run, state):
        assert moved_on.wait(30)
        real_save(run, state)

    def step(trainer, meets=True):
        totals = real_step(trainer, meets)
        if trainer.steps_done == 5:
            moved_on.set()
        return totals

    monkeypatch.setattr(checkpoint, "save", slow_save)
    monkeypatch.setattr(Trainer, "step", step)
    assert loop.train(task, World(), Pulse()) == "paused"
    early, last = (checkpoint.load(task.run, path) for path in task.run.checkpoints())
    assert (early["step"], last["step"]) == (1, 5)
    reference = make_trainer(task.spec, task.pack)
    reference.step()
    expected = reference.state_dict()
    for part in ("model", "optimizer"):
        torch.testing.assert_close(early[part], expected[part], atol=0, rtol=0)


def test_a_failure_in_the_background_fails_the_run(task, monkeypatch):
    real_save = checkpoint.save

    def save(run, state):
        if state["step"] == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        real_save(run, state)

    monkeypatch.setattr(checkpoint, "save", save)
    with pytest.raises(OSError, match="No space"):
        loop.train(task, World(), Pulse())
    assert task.run.last_attempt()["outcome"] == "failed"


@pytest.mark.slow
def test_a_run_resumed_on_another_node_finds_its_graph_compiled(tmp_path, photo_pack, monkeypatch):
    file, node = run_file(tmp_path / "run.toml", photo_pack, model="dense-tiny", precision="float32"), tmp_path / "node"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(node))
    monkeypatch.setenv("TORCH_LOGS", "torch._inductor.codecache")
    cli("train", file, "--results", tmp_path, "--compile", "--stop-after", 2)
    run = only_run(tmp_path)
    logs = list(run.launch_folder.glob("*.log"))
    assert logs and not any("cache hit" in log.read_text() for log in logs)
    shutil.rmtree(node)
    cli("train", file, "--results", tmp_path, "--compile")
    assert any("cache hit" in log.read_text() for log in logs)
    assert run.result()["state"] == "finished" and not compile_cache.path_of(run).exists()
