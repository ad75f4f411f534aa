"""What a worker makes of its GPU: the size of its passes, whether to compile, and what an error means."""

import pytest
import torch
from support import make_spec

from largebatch.errors import UserError
from largebatch.launch import failures
from largebatch.launch.rank_setup import device_for
from largebatch.launch.seat import Seat
from largebatch.models.build import Form
from largebatch.models.probe import Traits
from largebatch.placement import Placement, passes
from largebatch.sync.world import World
from largebatch.train import compute


@pytest.fixture
def h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (79 << 30,) * 2)
    monkeypatch.setattr(compute, "can_compile", lambda device: True)


def choose(spec, ranks, steps=1, **placement):
    traits = Traits(Form(3), spec.network.footprint(spec.transform.image_size))
    world = World(0, ranks, torch.device("cuda"))
    return compute.choose(spec, Placement("cuda", ranks=ranks, **placement), traits, world, steps)


def resnet_50(batch):
    return make_spec(model="resnet-50", image_size=224, precision="mixed", batch=batch, ghost_batch=32)


@pytest.mark.parametrize(
    ("batch", "ranks", "given", "sizes"),
    [
        (8192, 1, None, {256}),
        (8192, 8, None, {256}),
        (32768, 8, None, {256}),
        (8192, 40, None, {224}),
        (32 * 251, 1, None, {320, 352}),  # a prime number of groups
        (8192, 1, 352, {320, 352}),
    ],
)
def test_passes_are_equal_unless_that_makes_them_small(batch, ranks, given, sizes, h100):
    spec = resnet_50(batch)
    micro_batch = choose(spec, ranks, micro_batch=given).micro_batch
    assert set(map(len, passes(spec, 0, ranks, micro_batch))) == sizes


def test_goyals_256_gpus_and_hoffers_ghost_rows_compile(h100):
    assert choose(resnet_50(8192), 256, steps=14_040).compile
    for model in ("hoffer-c1", "resnet-44", "vgg-cifar", "wrn-16-4"):
        spec = make_spec(model=model, image_size=32, augmentation="pad-crop", batch=4096, ghost_batch=128)
        assert choose(spec, 1, steps=2400).compile and not choose(spec, 1, steps=24).compile


def test_only_an_nvidia_gpu_can_be_too_old_for_torch(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "set_device": None, "get_device_name": "K80"}
    for name, answer in (answers | {"get_device_capability": (3, 7)}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["gfx90a", "gfx942"])
    assert device_for(Placement("cuda"), Seat("launch")) == torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    with pytest.raises(UserError, match="no kernels for the K80"):
        device_for(Placement("cuda"), Seat("launch"))


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "memory"),
        ("CUDA error: out of memory", "memory"),
        ("Triton Error [CUDA]: out of memory", "memory"),
        (
            "ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nCuda failure 2 'out of memory'",
            "memory",
        ),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nLast error:\nFailed to CUDA calloc 8 bytes", "memory"),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", "crash"),
        ("ncclSystemError: Call to ibv_reg_mr failed with error Cannot allocate memory", "crash"),
    ],
)
def test_a_librarys_failed_allocation_on_the_device_counts_as_lack_of_memory(message, kind):
    assert failures.from_exception(RuntimeError(message), 0).kind == kind
