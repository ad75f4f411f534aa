"""What several GPUs do together: exchanges that keep the device busy, and the doctor's check of CUDA graphs."""

import pytest
import simulator
import torch
from simulator import state
from support import cli, make_spec, make_trainer, only_run, run_file
from test_cuda import connected, losses_without_waiting, same, trained

from largebatch.placement import Placement
from largebatch.profile import Site
from largebatch.store import Store
from largebatch.sync import allreduce
from largebatch.train.graphs import GraphedPasses
from largebatch.trial.graphs_check import check_graphs
from largebatch.trial.graphs_on_ranks import Clearance, cluster_key

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
needs_simulator = pytest.mark.skipif(not simulator.active(), reason="needs tests/gpu/simulate")


def test_our_all_reduce_runs_beside_the_backward_pass(photo_pack, tmp_path, monkeypatch):
    streams = set()

    def double_and_halve(tensor, members):
        streams.add(torch.cuda.current_stream())
        tensor.mul_(2).div_(2)

    monkeypatch.setattr(allreduce, "ring", double_and_halve)
    expected = trained(make_spec(), photo_pack, "cpu")
    with connected(tmp_path):
        same(trained(make_spec(), photo_pack, "cuda", all_reduce="ring"), expected)
    assert streams and torch.cuda.current_stream() not in streams


def test_the_parameter_server_never_waits_for_the_device(photo_pack, tmp_path):
    spec = make_spec(sync={"name": "parameter-server"})
    expected = trained(spec, photo_pack, "cpu", steps=5)[0]
    with connected(tmp_path):
        same(losses_without_waiting(make_trainer(spec, photo_pack, "cuda")), expected)


@needs_simulator
def test_one_bit_takes_all_gradients_in_one_kernel(photo_pack, tmp_path):
    spec = make_spec(sync={"name": "1-bit", "workers": 5, "exact_steps": 0})
    with connected(tmp_path):
        trainer = make_trainer(spec, photo_pack, "cuda")
        trainer.step()
        with state.watch() as activity:
            trainer.step()
    assert any("alltoall" in name for name in activity.launches) and not activity.slow_lists + activity.waits


def test_wrong_graphs_take_back_the_doctors_earlier_pass(tmp_path, monkeypatch):
    store, hand_over = Store(tmp_path), GraphedPasses.hand_over
    with connected(tmp_path) as world:
        key = cluster_key(Site(), world.device)
        assert check_graphs(world, Placement("cuda"), Site(), store, tmp_path / "first") is None
        assert Clearance.find(store, key)
        monkeypatch.setattr(GraphedPasses, "hand_over", lambda graphs, all_reduce, _: hand_over(graphs, all_reduce, 2))
        assert "other weights" in check_graphs(world, Placement("cuda"), Site(), store, tmp_path / "second")
    assert not Clearance.find(store, key)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_ranks_take_graphs_only_after_doctor(photo_pack, tmp_path, monkeypatch):
    monkeypatch.setenv("LARGEBATCH_FAST_PATHS", "cuda-graphs")
    train = ["train", run_file(tmp_path / "run.toml", photo_pack), "--ranks", 2, "--results", tmp_path]
    assert "Fast paths not used: cuda-graphs (with several ranks" in cli(*train, "--stop-after", 1)
    assert only_run(tmp_path).last_attempt()["fast_paths"] == []
    assert "ranks equal ungraphed ones" in cli("doctor", "--results", tmp_path)
    assert "Fast paths not used" not in cli(*train)
    assert only_run(tmp_path).last_attempt()["fast_paths"] == ["cuda-graphs"]
