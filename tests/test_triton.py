"""The Triton kernels against the stock ones: on a GPU (`make gpu-check`), or else in Triton's interpreter."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from support import make_spec, make_trainer

from largebatch.models import ghost

ghost_triton = pytest.importorskip("largebatch.models.ghost_triton")
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"


def runs_kernels(test):
    return pytest.mark.gpu(
        pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU")(test)
    )


def stock(inputs, groups, weight, bias, eps, shortcut, relu):
    outputs, statistics = ghost.by_chunks(inputs, groups, weight, bias, eps)
    outputs = outputs if shortcut is None else outputs + shortcut
    return outputs.relu() if relu else outputs, statistics


def results(form, groups, relu, upstream, inputs, weight, bias, shortcut):
    leaves = [each.requires_grad_() for each in (inputs, weight, bias, shortcut) if each is not None]
    outputs, statistics = form(inputs, groups, weight, bias, 1e-5, shortcut, relu)
    return [outputs, statistics, *torch.autograd.grad(outputs, leaves, upstream)]


@runs_kernels
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5), (torch.float16, 2e-3)])
@pytest.mark.parametrize(
    ("shape", "groups", "affine", "add", "relu"),
    [
        ((6, 70, 9, 11), 2, True, True, True),  # ragged in rows, channels and parts
        ((4, 16, 24, 24), 1, True, False, True),
        ((15, 130), 3, False, False, False),
        ((4, 3, 5, 5), 2, True, True, False),
    ],
)
def test_the_kernels_are_the_stock_ones(shape, groups, affine, add, relu, dtype, tolerance):
    torch.manual_seed(0)

    def images(mean=0):
        return (torch.randn(shape) + mean).movedim(1, -1).contiguous().movedim(-1, 1).to(DEVICE, dtype)

    weight, bias = (
        torch.randn(2, shape[1]).to(DEVICE, torch.promote_types(dtype, torch.float32)) if affine else [None] * 2
    )
    given = images(), images(mean=30), weight, bias, images() if add else None
    exact = results(stock, groups, relu, *(each if each is None else each.cpu().double().clone() for each in given))
    ours = results(ghost_triton.by_triton, groups, relu, *given)
    assert ours[0].dtype == dtype and ours[0].stride() == given[1].stride()
    for one, other in zip(ours, exact, strict=True):
        assert (one.cpu() - other).norm() < tolerance * other.norm()


@runs_kernels
def test_a_nan_passes_the_relu():
    inputs = torch.randn(8, 4, device=DEVICE)
    inputs[5, 2] = torch.nan
    outputs, _ = ghost_triton.by_triton(inputs, 2, None, None, 1e-5, None, True)
    assert outputs.isnan().nonzero().tolist() == [[row, 2] for row in range(4, 8)]


@runs_kernels
@pytest.mark.parametrize("compiled", [False, True])
def test_training_with_the_kernels_is_the_same_run(compiled, photo_pack, monkeypatch):
    spec = make_spec(model_args={"zero_gamma": False}, bn_update="per-group")
    plain = make_trainer(spec, photo_pack)
    monkeypatch.setenv(opt_in.VARIABLE, opt_in.TRITON)
    fused = make_trainer(spec, photo_pack, DEVICE, compile=compiled)
    assert DEVICE in fused.network.block[4].kernels
    for _ in range(2):
        torch.testing.assert_close(fused.step().cpu(), plain.step(), atol=1e-8, rtol=0)
    states = [each.state_dict()["model"] for each in (fused, plain)]
    torch.testing.assert_close(*states, atol=1e-8, rtol=0, check_device=False)


@pytest.mark.slow
def test_all_of_that_in_the_interpreter(tmp_path):
    """Triton reads the variable as it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--basetemp", tmp_path, __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "half"), [(90, "bf16"), (75, "fp16")])
def test_the_kernels_compile_for_a_gpu(capability, half, monkeypatch, tmp_path):
    """Triton's compiler needs no device, and refuses much that its interpreter takes."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    binaries = []

    def build(kernel, *arguments, grid, warmup, **constants):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | constants
        constants = {name: value for name, value in given.items() if not torch.is_tensor(value)}
        pointers = {torch.float32: "*fp32", torch.bfloat16: f"*{half}"}
        types = {name: "constexpr" if name in constants else pointers[given[name].dtype] for name in kernel.arg_names}
        compiled = triton.compile(ASTSource(kernel, types, constants), GPUTarget("cuda", capability, 32))
        binaries.append(compiled.asm["cubin"])

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for kernel in (ghost_triton._sum_inputs, ghost_triton._normalise, ghost_triton._differentiate):
        monkeypatch.setattr(kernel, "run", partial(build, kernel))
    images = torch.zeros(64, 256, 14, 14, dtype=torch.bfloat16)
    for shortcut in (None, images.clone()):
        results(ghost_triton.by_triton, 2, True, images, images.clone(), torch.ones(256), torch.ones(256), shortcut)
    assert len(binaries) == 8 and all(binaries)
