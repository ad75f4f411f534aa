"""Measurements that are taken while a run trains, and leave its result as it is."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from largebatch.data import draws
from largebatch.data.canvases import Canvases, Order
from largebatch.data.loader import Loader
from largebatch.files import csv_text
from largebatch.models.build import seed_generators
from largebatch.optim.optimizer import Optimizer
from largebatch.placement import split_evenly
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.sync.world import World
from largebatch.train.classification import Classification

LAYER_SAMPLES = 32
NOISE_GROUPS = 32

Row = dict[str, object]


def samples_layers(step: int, total_steps: int) -> bool:
    return step == 1 or step % -(-total_steps // LAYER_SAMPLES) == 0


def layer_rows(optimizer: Optimizer, lr: float) -> Iterator[Row]:
    """Each tensor's norms, as LARS is about to see them."""
    for name, (weight, gradient, trust) in optimizer.layer_norms(lr).items():
        if math.isfinite(gradient):  # fp16 skips a step that overflowed
            ratio = f"{weight / gradient:.5g}" if gradient else ""
            norms = {"weight_norm": f"{weight:.5g}", "grad_norm": f"{gradient:.5g}", "trust_ratio": f"{trust:.5g}"}
            yield {"tensor": csv_text(name), "weight_to_grad_ratio": ratio, **norms}


def noise_row(spec: RunSpec, step: int, objective: Classification, data: Canvases, world: World, pulse: Pulse) -> Row:
    """Unbiased estimates of |G|^2 and tr(Sigma), whose ratio is the simple noise scale (McCandlish et al. 2018).

    They come from the gradients of m groups of b images, drawn apart from the step's batch, so that neither
    the batch nor the placement limits them: E|g|^2 = |G|^2 + tr(Sigma) / b, and m b in place of b for their mean.
    """
    images, size = len(data.split), spec.group
    chosen = draws.uniform(spec.seed, draws.Stream.NOISE, step, range(NOISE_GROUPS), size) * images
    epoch = spec.epochs + step  # its augmentation is no training epoch's
    orders = [
        Order(chosen[group].astype(np.intp), spec.seed, epoch, range(group * size, (group + 1) * size))
        for group in split_evenly(range(NOISE_GROUPS), world.size)[world.rank]
    ]
    weights = [each for each in objective.parameters() if each.requires_grad]
    total = weights[0].new_zeros(sum(each.numel() for each in weights))
    squares = torch.zeros(1, dtype=torch.float64, device=world.device)
    for batch in Loader(data, lambda: orders, world.device, training=True, workers=0, may_hold=False):
        pulse.beat()
        seed_generators(int(batch.keys[0]))  # for a model that draws for itself
        with objective.own_buffers.preserved():
            parts = torch.autograd.grad(objective.forward(*batch)[0], weights, materialize_grads=True)
        gradient = (
            torch.cat([part.reshape(-1) for part in parts]) / size
        )  # divided late, so that fp16 keeps small values
        total += gradient
        squares += gradient.double().square().sum()
    small = world.read_sum(squares)[0] / NOISE_GROUPS
    large = float(world.sum(total).double().square().sum()) / NOISE_GROUPS**2
    return {
        "signal": (NOISE_GROUPS * large - small) / (NOISE_GROUPS - 1),
        "noise": size * (small - large) * NOISE_GROUPS / (NOISE_GROUPS - 1),
    }
