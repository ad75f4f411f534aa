"""A program that takes a few steps of the real trainer, and saves what they computed and how long a pass took."""

import itertools
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from largebatch.process import die_with_parent
from largebatch.pulse import Pulse
from largebatch.sync.combiner import Combiner, Turn, flatten
from largebatch.task import Task
from largebatch.train.alone import Alone
from largebatch.train.trainer import WARM_STEPS, Batch, Trainer

ROUNDS, ROUND_S = 7, 0.2
MAX_OVERFLOWS = 24  # fp16's loss scale halves at each


@dataclass(frozen=True)
class Measurement:
    values: dict[str, Tensor]  # the loss, and each layer's gradient and BN statistics, under names for the user
    pass_s: float


class _NoUpdate(Combiner):
    """It leaves the weights as they are, and holds on to the step's gradients."""

    latest: dict[str, Tensor]

    def update(self, turn: Turn) -> None:
        slots = self.optimizer.slots.items()
        self.latest = {name: slot.weight.grad for name, slot in slots if slot.weight.grad is not None}


class Candidate(Trainer):
    """A trainer that repeats one batch."""

    combiner: _NoUpdate

    def __init__(self, task: Task, device: torch.device) -> None:
        super().__init__(task, Alone(device=device), Pulse())
        self.combiner = _NoUpdate(self.world, self.optimizer, self.world.sum)
        self.logs_layers = False
        self.load_batch()

    def load_batch(self) -> None:
        load = super()._next_batch
        self._at_hand = itertools.cycle([load() for _ in self.passes])

    def _next_batch(self) -> Batch:
        return next(self._at_hand)

    def values(self) -> dict[str, Tensor]:
        """What a step computes. Its batch and its weights are new, so a graph that replays old ones is found out."""
        for _ in range(WARM_STEPS + 1):
            self.step()
        self.load_batch()
        self._change_weights()
        for _ in range(MAX_OVERFLOWS):
            self.steps_done = 0  # which seeds an outside model's draws
            for _, buffer in self._statistics():
                buffer.zero_()
            loss, _, overflowed = self.step()
            if not overflowed:
                break
        return {
            "the loss": loss.cpu(),
            **_by_layer("the gradient", self.combiner.latest.items()),
            **_by_layer("the statistics", self._statistics()),
        }

    def _statistics(self) -> list[tuple[str, Tensor]]:
        buffers = self.network.named_buffers()
        return [(name, buffer) for name, buffer in buffers if name.endswith(("running_mean", "running_var"))]

    @torch.no_grad()
    def _change_weights(self) -> None:
        """To weights at which every layer counts, and at which rounding is amplified little.

        A BN scale of zero would hide its whole branch. Scales of one and shifts of zero, on the other hand, make a
        deep network chaotic: its bf16 gradients then have little in common with the exact ones, and would hide a fault.
        """
        generator = torch.Generator().manual_seed(0)

        def uniform(like: Tensor, low: float, high: float) -> Tensor:
            return torch.empty(like.shape).uniform_(low, high, generator=generator).to(like)

        for weight in self.network.parameters():
            weight.mul_(uniform(weight, 0.75, 1.25))
            if not weight.any():
                weight.copy_(uniform(weight, -0.05, 0.05))
        for layer, _ in self.objective.norm_layers:
            if layer.weight is not None and layer.bias is not None:
                layer.weight.copy_(uniform(layer.weight, 0.2, 0.4))
                layer.bias.copy_(uniform(layer.bias, 0.4, 0.8))

    def pass_s(self) -> float:
        """The median of several rounds. The host runs ahead of the device within a round, as it does in training."""
        steps = math.ceil(ROUND_S / self._step_s(2))
        return statistics.median(self._step_s(steps) for _ in range(ROUNDS)) / len(self.passes)

    def _step_s(self, steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            totals = self.step()
        totals.tolist()  # reading a value waits for the device
        return (time.perf_counter() - started) / steps


def _by_layer(what: str, tensors: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """A layer's tensors are joined: alone, the gradient of a bias before BN is nothing but rounding."""
    layers = defaultdict(list)
    for name, tensor in tensors:
        layers[name.rpartition(".")[0] or name].append(tensor)
    return {f"{what} of {layer}": flatten(parts).cpu() for layer, parts in layers.items()}


def measure(task: Task, device: torch.device, timed: bool) -> Measurement:
    candidate = Candidate(task, device)
    return Measurement(candidate.values(), candidate.pass_s() if timed else math.nan)


if __name__ == "__main__":
    parent, task_file, device_text, timed_text, output = sys.argv[1:]
    die_with_parent(int(parent))
    measured = measure(Task.from_json(Path(task_file).read_text()), torch.device(device_text), timed_text == "True")
    torch.save(vars(measured), output)
    os._exit(0)  # an orderly exit waits for the compiler's workers
