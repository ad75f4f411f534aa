"""Estimates of a run's time and disk space, for when no run of its kind has been measured."""

import re

from largebatch.catalogue import Footprint
from largebatch.placement import Placement
from largebatch.recipe import Adam
from largebatch.spec import RunSpec

# Dense 16-bit TFLOP/s from NVIDIA's data sheets; float32 for cards without tensor cores.
PEAK_TFLOPS = {
    "h200": 989,
    "h100": 989,
    "l40s": 362,
    "a100": 312,
    "a40": 150,
    "v100": 125,
    "2080": 54,
    "p100": 10,
    "1080": 11,
}
DEFAULT_GPU = "v100"
# NVIDIA's PyTorch example trains ResNet-50 at 2,470 images/s on an A100, which is this share of its peak.
UTILISATION = 0.19
CORE_FLOPS = 5e10
CORE_IMAGES_PER_S = 600  # decoding photographs
MIN_GPU_STEP_S = 0.005


def estimated_images_per_s(spec: RunSpec, placement: Placement, footprint: Footprint, gpu_model: str | None) -> float:
    """Of the whole run, ignoring communication."""
    if placement.device == "cpu":
        return placement.ranks * placement.cores_per_rank * CORE_FLOPS / max(1, footprint.flops)
    words = re.split(r"[^a-z0-9]|ti\b|rtx|gtx", (gpu_model or "").lower())
    peak = next((PEAK_TFLOPS[word] for word in words if word in PEAK_TFLOPS), PEAK_TFLOPS[DEFAULT_GPU])
    per_rank = UTILISATION * peak * 1e12 / max(1, footprint.flops)
    if spec.transform.augmentation in ("resized-crop", "fixed-crop"):
        per_rank = min(per_rank, placement.cores_per_rank * CORE_IMAGES_PER_S)
    return min(placement.ranks * per_rank, spec.batch / MIN_GPU_STEP_S)


def checkpoint_bytes(spec: RunSpec, footprint: Footprint) -> int:
    tensors = 3 if isinstance(spec.optimizer, Adam) else 2
    return tensors * footprint.parameters * (8 if spec.precision == "float64" else 4)
