"""The simulated GPU catches planted faults, and its graphs behave as CUDA's. `make test-gpu` runs these."""

import copy
import multiprocessing
import subprocess
import sys

import pytest
import simulator
import torch
from simulator import state
from support import make_spec, make_trainer
from test_cuda import CASES, connected, losses_without_waiting
from torch import distributed

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not simulator.active(), reason="needs tests/gpu/simulate")]


def test_a_buffer_left_on_the_cpu_is_caught(photo_pack):
    trainer = make_trainer(make_spec(), photo_pack, "cuda")
    trainer.step()
    trainer.objective.finish.cpu()
    with pytest.raises(RuntimeError, match=r"on the same device.*data/finish\.py"):
        trainer.step()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs --gpus 2")
def test_tensors_of_two_gpus_do_not_mix():
    with torch.cuda.device(1):
        second = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
        torch.ones(2, device="cuda") + second
    assert (second + torch.tensor(2.0)).device == torch.device("cuda", 1)


def test_a_cpu_tensor_in_a_collective_is_caught(tmp_path):
    with connected(tmp_path) as world:
        assert distributed.get_backend() == "nccl"
        assert world.read_sum(torch.ones(2, device="cuda")) == [1, 1]
        with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
            world.sum(torch.ones(2))


@pytest.mark.parametrize(
    "wait",
    [
        lambda logits: logits.sum().item(),
        lambda logits: logits.cpu(),
        lambda logits: logits[logits > 0],
        lambda logits: torch.tensor([1.0], device=logits.device),
        lambda logits: torch.cuda.synchronize(),
    ],
    ids=["item", "copy", "mask", "tensor", "synchronize"],
)
def test_a_host_wait_in_a_steady_step_is_caught(wait, photo_pack):
    trainer = make_trainer(make_spec(**CASES[1]), photo_pack, "cuda")

    def waiting(module, inputs, logits):
        wait(logits)

    trainer.network.register_forward_hook(waiting)
    with pytest.raises(RuntimeError, match="called a synchronizing CUDA operation"):
        losses_without_waiting(trainer)


def test_lists_of_unlike_layouts_are_seen_to_leave_the_fast_path():
    values = [torch.ones(2, 3, device="cuda")]
    with state.watch() as activity:
        torch._foreach_add_(values, [torch.ones(2, 3, device="cuda")])
        assert not activity.slow_lists
        torch._foreach_add_(values, [torch.ones(3, 2, device="cuda").T])
    assert len(activity.slow_lists) == 1


def test_cuda_cannot_be_used_after_a_fork():
    values = torch.ones(1, device="cuda")

    def child():
        with pytest.raises(RuntimeError, match="forked subprocess"):
            values + 1

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0


def test_tensors_can_be_copied_resized_saved_and_loaded(tmp_path):
    values = torch.arange(6.0, device="cuda")
    copied = copy.deepcopy(values)
    values.resize_(1000)[6:] = 7
    torch.save(values, tmp_path / "values.pt")
    loaded = torch.load(tmp_path / "values.pt")
    assert loaded.is_cuda and copied.is_cuda
    assert loaded.tolist() == copied.tolist() + [7] * 994


def test_the_device_has_random_numbers_of_its_own():
    torch.manual_seed(1)
    on_cpu, on_gpu = torch.rand(3), torch.rand(3, device="cuda")
    torch.manual_seed(1)
    assert torch.rand(3, device="cuda").equal(on_gpu) and torch.rand(3).equal(on_cpu)


def test_a_process_that_needs_no_torch_imports_none():
    subprocess.run([sys.executable, "-c", "import sys, largebatch.api; sys.exit('torch' in sys.modules)"], check=True)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def test_a_capture_computes_nothing_and_a_replay_reads_the_present_memory():
    inputs, total, factor = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"), torch.tensor(2.0)
    graph, result = captured(lambda: total.add_(inputs * factor) + 1)
    assert total.tolist() == [0, 0] and result.isnan().all()
    graph.replay()
    inputs.fill_(10)
    factor.fill_(100)  # a number on the CPU keeps the value that it had in the capture
    graph.replay()
    assert total.tolist() == [22, 22] and result.tolist() == [23, 23]


def test_a_graph_whose_input_was_freed_is_caught():
    held = [torch.ones(2, device="cuda")]
    graph, _ = captured(lambda: held[0] * 2)
    graph.replay()
    held[0] = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="freed after its capture"):
        graph.replay()


def test_a_capture_refuses_waits_and_collectives(tmp_path):
    values = torch.ones(1, device="cuda")
    with connected(tmp_path) as world:
        for work in (values.item, lambda: world.sum(values)):
            with pytest.raises(RuntimeError, match="not permitted when stream is capturing"):
                captured(work)
    with pytest.raises(RuntimeError, match="non-default stream"):
        torch.cuda.CUDAGraph().capture_begin()
