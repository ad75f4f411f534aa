"""The Triton kernels against the stock layers: on a GPU (`make gpu-check`), or else in Triton's interpreter."""

import copy
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import make_spec
from torch import distributed, nn

from largebatch.fast_paths import TRITON
from largebatch.models import ghost
from largebatch.models.build import Form, build_model
from largebatch.models.context import PassContext

triton = pytest.importorskip("triton")
from largebatch.models.fusion import use_kernels  # noqa: E402
from largebatch.models.kernels import expansion, norm, pool, tiles  # noqa: E402

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
HALF = torch.float16 if INTERPRETED else torch.bfloat16  # the interpreter has no arithmetic in bf16
SHARED_BYTES = 99 << 10  # what every GPU from compute capability 8.0 has for a program
TYPES = [(torch.float64, 1e-11), (HALF, 4 * torch.finfo(HALF).eps)]


def runs_kernels(test):
    return pytest.mark.gpu(
        pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="needs a GPU")(test)
    )


@pytest.fixture(autouse=True)
def several_tiles_for_a_program(monkeypatch):
    for name in ("SUMMING", "MAPPING", "POOLING"):
        monkeypatch.setattr(tiles, name, replace(getattr(tiles, name), max_turns=3, min_programs=4))
    torch.manual_seed(0)


def random_images(shape, dtype, mean=0):
    return (torch.randn(shape) + mean).movedim(1, -1).contiguous().movedim(-1, 1).to(dtype)


def results(function, inputs, device, dtype=None):
    """The outputs and the gradients. The first two outputs each get a gradient of their own."""
    leaves = [None if each is None else each.to(device, dtype, copy=True).requires_grad_() for each in inputs]
    outputs = function(*leaves)
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in outputs[:2]]
    return [*outputs, *torch.autograd.grad(outputs[:2], [each for each in leaves if each is not None], upstream)]


def assert_same(ours, stock, inputs, tolerance):
    exact = results(stock, inputs, "cpu", torch.float64)
    for number, (one, other) in enumerate(zip(results(ours, inputs, DEVICE), exact, strict=True)):
        assert one.shape == other.shape
        assert (one.cpu() - other).norm() <= tolerance * other.norm(), f"result {number}"


def affine_pair(channels, dtype):
    """With negative weights, which turn pooling's order, and one of zero, which makes ties."""
    weight, bias = torch.randn(2, channels).to(torch.promote_types(dtype, torch.float32))
    weight[1], bias[1] = 0, 1
    return weight, bias


@runs_kernels
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(
    ("shape", "groups", "affine", "relu", "add", "pooling", "twins"),
    [
        ((6, 70, 9, 11), 2, True, True, True, None, True),  # ragged in rows, channels and parts
        ((4, 16, 24, 24), 1, True, True, False, None, False),
        ((30, 130), 10, False, False, False, None, False),
        ((4, 3, 5, 5), 2, True, False, True, None, False),
        ((4, 64, 12, 9), 2, True, True, False, nn.MaxPool2d(3, 2, 1), True),
        ((2, 12, 8, 8), 1, True, True, False, nn.MaxPool2d(3, 2, ceil_mode=True), False),
    ],
)
def test_ghost_norm_is_the_stock_layers(shape, groups, affine, relu, add, pooling, twins, dtype, tolerance):
    def ours(inputs, shortcut, weight, bias):
        window = pooling and pool.window_of(pooling, inputs)
        outputs, twin, statistics = norm.ghost_norm(inputs, groups, weight, bias, 1e-5, relu, shortcut, window)
        assert outputs.dtype == dtype
        return outputs, twin if twins else outputs, statistics

    def stock(inputs, shortcut, weight, bias):
        outputs, statistics = ghost.by_chunks(inputs, groups, weight, bias, 1e-5)
        outputs = pooling(outputs) if pooling else outputs + shortcut if add else outputs
        outputs = outputs.relu() if relu else outputs
        return outputs, outputs, statistics

    parameters = affine_pair(shape[1], dtype) if affine else (None, None)
    inputs = random_images(shape, dtype, mean=30), random_images(shape, dtype) if add else None, *parameters
    assert_same(ours, stock, inputs, tolerance)


@runs_kernels
@pytest.mark.parametrize(("dtype", "tolerance"), TYPES)
@pytest.mark.parametrize(
    "layer",
    [nn.MaxPool2d(3, 2), nn.MaxPool2d(2), nn.MaxPool2d(3, 1, 1), nn.MaxPool2d(2, 3, 1, ceil_mode=True)],
    ids=["overlapping", "tiling", "dense", "with gaps"],
)
def test_max_pooling_is_torchs_with_ties_too(layer, dtype, tolerance):
    images = random_images((3, 24, 11, 8), dtype).round()
    assert_same(lambda x: [pool.max_pool(x, layer)], lambda x: [layer(x)], [images], tolerance)


@runs_kernels
@pytest.mark.parametrize(("narrow", "wide", "add"), [(16, 64, True), (64, 256, False), (256, 512, True)])
def test_an_expansion_is_the_stock_layers(narrow, wide, add):
    dtype, tolerance = TYPES[0] if INTERPRETED and narrow < 256 else TYPES[1]

    def ours(images, shortcut, filters, weight, bias):
        return expansion.expand(images, 2, filters, weight, bias, 1e-5, shortcut)

    def stock(images, shortcut, filters, weight, bias):
        outputs, statistics = ghost.by_chunks(nn.functional.conv2d(images, filters), 2, weight, bias, 1e-5)
        outputs = (outputs + shortcut).relu() if add else outputs
        return outputs, outputs, statistics

    weight, bias = affine_pair(wide, dtype)
    filters = (torch.randn(wide, narrow, 1, 1) / narrow**0.5).to(dtype).to(weight.dtype)
    images, shortcut = random_images((4, narrow, 7, 5), dtype).relu(), random_images((4, wide, 7, 5), dtype)
    assert_same(ours, stock, (images, shortcut if add else None, filters, weight, bias), tolerance)


@runs_kernels
def test_a_nan_passes_relu_and_pooling():
    images, layer = torch.randn(4, 4, 2, 2, device=DEVICE), nn.MaxPool2d(2)
    images[3, 2, 0, 1] = torch.nan
    assert pool.max_pool(images, layer).isnan().nonzero().tolist() == [[3, 2, 0, 0]]
    outputs = norm.ghost_norm(images, 2, None, None, 1e-5, True, None, pool.window_of(layer, images)).outputs
    assert outputs.isnan().nonzero().tolist() == [[2, 2, 0, 0], [3, 2, 0, 0]]


def one_pass(spec, images, fast_paths, compiled=False):
    """The loss, the gradients and BN's statistics."""
    model = build_model(spec, 7, Form(3, channels_last=not spec.own_model), fast_paths)
    network = model.network.to(images.device, images.dtype)
    images = images.contiguous() if spec.own_model else images
    model.context.begin(torch.arange(len(images), device=images.device))
    loss = (torch.compile(network, fullgraph=True, dynamic=False) if compiled else network)(images).logsumexp(1).sum()
    gradients = torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)
    return loss, gradients, dict(model.context.statistics)


@runs_kernels
@pytest.mark.parametrize(
    ("model", "side", "arguments", "compiled"),
    [
        ("resnet-tiny", 16, {"zero_gamma": False}, True),
        ("alexnet-tiny", 28, {}, True),
        ("keskar-c1", 32, {}, False),
        ("resnet18", 33, {}, False),
        ("user_models:Classic", 16, {}, False),
    ],
)
def test_a_network_is_the_same_through_the_kernels(model, side, arguments, compiled):
    spec = make_spec(model=model, image_size=side, model_args=arguments, batch=6, ghost_batch=3)
    images = random_images((6, 3, side, side), torch.float64)
    ours = one_pass(spec, images.to(DEVICE), (TRITON,), compiled)
    torch.testing.assert_close(ours, one_pass(spec, images, ()), atol=1e-8, rtol=1e-8, check_device=False)


@runs_kernels
def test_bottlenecks_are_the_same_when_ddp_cuts_the_compiled_graph_between_twins(monkeypatch):
    from torchvision.models.resnet import Bottleneck

    if not INTERPRETED:
        pytest.skip("on a GPU an expansion takes only 16 bits, which would hide a fine fault")
    for name, value in {"TYPES": (torch.float64,), "MIN_VALUES": 0, "MIN_ROWS_PER_CHANNEL": 0}.items():
        monkeypatch.setattr(expansion, name, value)
    projection = nn.Sequential(nn.Conv2d(16, 64, 1, 2, bias=False), nn.BatchNorm2d(64))
    stem = [nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.MaxPool2d(3, 2, 1), nn.ReLU()]
    stock = nn.Sequential(*stem, Bottleneck(16, 16, 2, projection), Bottleneck(64, 16), nn.Flatten(), nn.Linear(256, 5))
    ours, images = copy.deepcopy(stock.double()), random_images((4, 3, 10, 10), torch.float64)
    for network in (stock, ours):
        ghost.use_ghost_norm(network, PassContext(2, keys=torch.arange(4)))
    use_kernels(ours, across_layers=True)
    ours.compile(dynamic=False, backend="aot_eager")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with mock.patch.object(distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1):
            parallel = nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=0.02)
            for network in (stock, parallel):
                network(images).logsumexp(1).sum().backward()
    finally:
        distributed.destroy_process_group()
    gradients = [[weight.grad for weight in network.parameters()] for network in (ours, stock)]
    torch.testing.assert_close(*gradients, atol=1e-10, rtol=0)


@pytest.mark.slow
def test_all_of_that_in_the_interpreter(tmp_path):
    """Triton reads the variable as it is imported, so this takes a process of its own."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--basetemp", tmp_path, __file__]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_of_the_papers_networks_builds_without_spills(capability, monkeypatch, tmp_path):
    """Triton's compiler needs no device, and refuses much that its interpreter takes."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    launches = {}
    pointers = {torch.float32: "*fp32", torch.bfloat16: "*bf16", torch.uint8: "*u8"}

    def note(kernel, *arguments, grid, warmup, num_warps=4, num_stages=3, **named):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        types, constants, aligned = {}, {}, {}
        for parameter in kernel.params:
            value = given[parameter.name]
            if parameter.is_constexpr or value is None:
                types[parameter.name], constants[parameter.name] = "constexpr", value
                continue
            types[parameter.name] = pointers[value.dtype] if torch.is_tensor(value) else "i32"
            if torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                aligned[(parameter.num,)] = [["tt.divisibility", 16]]
        options = {"num_warps": num_warps, "num_stages": num_stages}
        launches[repr((kernel.__name__, types, constants, options))] = (
            ASTSource(kernel, types, constants, aligned),
            options,
        )

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.JITFunction, "run", note)
    monkeypatch.setattr(expansion, "MIN_VALUES", 0)
    monkeypatch.setattr(expansion, "MIN_ROWS_PER_CHANNEL", 0)
    for name, side in (("resnet-50", 224), ("alexnet-bn", 227), ("resnet-44", 32)):
        with torch.autocast("cpu", torch.bfloat16):
            one_pass(make_spec(model=name, image_size=side, ghost_batch=2), torch.zeros(2, 3, side, side), (TRITON,))

    assert len({source.name for source, _ in launches.values()}) == 10
    faults = []
    for key, (source, options) in launches.items():
        built = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        (binary := tmp_path / "kernel.cubin").write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary], text=True)
        if "STACK:0 " not in usage or built.metadata.shared > SHARED_BYTES:
            faults.append((key, usage, built.metadata.shared))
    assert not faults
