"""The worker's choices for its device: number type, micro-batch, compilation and loader workers."""

import warnings
from dataclasses import dataclass
from pathlib import Path

import torch

from largebatch.catalogue import Footprint
from largebatch.cost.model import largest_share
from largebatch.data.images import canvas_side
from largebatch.fast_paths import CUDA_GRAPHS, FastPath
from largebatch.models.probe import Traits
from largebatch.placement import Placement, check_group_fits, equal_micro_batch
from largebatch.process import keep_freed_memory
from largebatch.spec import RunSpec
from largebatch.sync.world import World

# Activations in one forward pass: what a CPU keeps near its cache, and beyond which a GPU gains nothing.
PASS_ACTIVATIONS = {"cpu": 3_000_000, "cuda": 8_000_000_000}
PASS_PIXEL_BYTES = 128 << 20  # each loader worker holds three passes
THREAD_ACTIVATIONS = 1_000_000  # in a pass, to make a further CPU thread worth its barriers
USABLE_MEMORY = 0.8
# A GPU's rough eager speed, which decides only whether a run lasts long enough to repay its compilation.
GPU_ACTIVATIONS_PER_S = 5e10
GPU_PASS_S = 0.005
FOLDING_SLOWDOWN = 1.7  # uncompiled ghost BN copies its input and output when a pass holds several groups
COMPILE_ABOVE_S = 50.0


@dataclass(frozen=True)
class Compute:
    weight_type: torch.dtype
    autocast_type: torch.dtype | None
    micro_batch: int
    compile: bool
    loader_workers: int
    threads: int
    fast_paths: tuple[FastPath, ...] = ()

    @property
    def number_type(self) -> torch.dtype:
        return self.autocast_type or self.weight_type


def autocast_type(precision: str, capability: tuple[int, int] | None) -> torch.dtype | None:
    """bf16 is native from compute capability 8.0, and fp16 tensor cores exist from 7.0. None is a CPU."""
    if precision != "mixed" or capability is None or capability < (7, 0):
        return None
    return torch.bfloat16 if capability >= (8, 0) else torch.float16


def choose(spec: RunSpec, placement: Placement, traits: Traits, world: World, steps: int) -> Compute:
    """The choice rests on sizes and never on a timing, so a repeated run rounds in the same way. All ranks must
    call it: they take the number type of the oldest GPU among them."""
    device = world.device
    cuda, footprint = device.type == "cuda", traits.footprint
    split = placement.parallel != "data"
    weight_type = torch.float64 if spec.precision == "float64" else torch.float32
    autocast = autocast_type(
        spec.precision, min(world.gather(torch.cuda.get_device_capability(device))) if cuda else None
    )
    if autocast == torch.float16 and (spec.dense_rates or spec.adversarial or spec.sync or split):
        autocast = None  # these take gradients to which one loss scale does not apply
    width = (autocast or weight_type).itemsize
    memory = _memory(device)
    check_group_fits(spec, footprint, memory, width)

    share = largest_share(spec, placement)
    fixed = footprint.bytes_needed(0, width)
    fitting = int(USABLE_MEMORY * memory - fixed) // (footprint.bytes_needed(1, width) - fixed)
    canvas_bytes = 3 * canvas_side(spec.transform) ** 2
    useful = min(PASS_ACTIVATIONS[device.type] // footprint.activations, PASS_PIXEL_BYTES // canvas_bytes)
    images = placement.micro_batch or min(useful, fitting)
    micro_batch = spec.group if traits.form.one_group else max(1, min(images, share) // spec.group) * spec.group
    if cuda and not placement.micro_batch:
        micro_batch = equal_micro_batch(spec, placement, world.rank, micro_batch)

    if split:  # the ranks exchange activations in every pass
        micro_batch = min(world.gather(micro_batch))

    step_s = eager_step_s(spec, footprint, share, micro_batch)
    # On a CPU, compiled BN is slower than the stock kernels.
    wanted = cuda and step_s * steps > COMPILE_ABOVE_S if placement.compile is None else placement.compile
    workers = placement.loader_workers
    if workers is None:  # on a CPU, training needs the cores more than loading does
        workers = min(placement.cores_per_rank - 1, 32) if cuda else placement.cores_per_rank // 16
    # Compiled code would draw other random numbers than eager code, and cannot take a gradient in its forward pass.
    compiled = (
        wanted and not (traits.form.one_group or spec.adversarial or spec.measure or split) and can_compile(device)
    )
    threads = (
        1 if cuda else min(placement.cores_per_rank, 1 + micro_batch * footprint.activations // THREAD_ACTIVATIONS)
    )
    usable = (path for path in placement.fast_paths or () if path != CUDA_GRAPHS or passes_are_alike(spec))
    return Compute(weight_type, autocast, micro_batch, compiled, workers, threads, tuple(usable) if cuda else ())


def eager_step_s(spec: RunSpec, footprint: Footprint, share: int, micro_batch: int) -> float:
    """Roughly how long a GPU takes over `share` images, uncompiled and on the stock path."""
    kernels_s = share * footprint.activations / GPU_ACTIVATIONS_PER_S
    if micro_batch > spec.group:
        kernels_s *= FOLDING_SLOWDOWN
    return max(kernels_s, GPU_PASS_S * share / micro_batch)


def passes_are_alike(spec: RunSpec) -> bool:
    """Whether one recording can stand for them all. An outside model may decide things in Python."""
    unusual = spec.detects or spec.adversarial or spec.conservative or spec.dense_rates or spec.sync
    return bool(spec.network) and not unusual


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return int(Path("/proc/meminfo").read_text().split()[1]) * 1024


def can_compile(device: torch.device) -> bool:
    """Try it: Triton, a C++ compiler and Python's headers may each be missing or unfit for the device."""
    try:
        torch.compile(lambda values: values.cos() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        warnings.warn(f"training without torch.compile, which fails here: {error}", stacklevel=1)
        return False
    return True


def tune_process(spec: RunSpec, placement: Placement, device: torch.device) -> None:
    torch.set_num_threads(placement.cores_per_rank)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = not spec.detects  # whose shapes change with every group
        torch.backends.cudnn.allow_tf32 = spec.precision == "mixed"
    else:
        keep_freed_memory()
