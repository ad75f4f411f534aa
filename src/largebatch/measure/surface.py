"""The loss of a run's network as a function of its weights."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.data import draws
from largebatch.data.canvases import Canvases, Order
from largebatch.data.loader import Loader
from largebatch.data.pack import Split
from largebatch.models.probe import traits_of
from largebatch.pulse import Phase, Pulse, Stopped
from largebatch.store import Run
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.checkpoint import final_weights
from largebatch.train.classification import Classification
from largebatch.train.compute import choose, tune_process

Vector = NDArray[np.float64]


class Surface:
    """Whole splits, without augmentation or dropout. BN uses each group's own statistics, since the running
    ones fit the trained weights alone. The groups are the same at every call."""

    def __init__(self, task: Task, world: World, pulse: Pulse) -> None:
        spec = task.spec
        self.world, self.pulse = world, pulse
        self.steps_done = 0  # evaluations, for the attempt's record
        tune_process(spec, task.placement, world.device)
        splits = {
            "train": Split(task.pack, "train", spec.train_images),
            "val": Split(task.pack, "val", spec.val_images),
        }
        header = splits["train"].header
        traits = traits_of(spec, header)
        self.compute = choose(spec, task.placement, traits, world, steps=0)
        torch.set_num_threads(self.compute.threads)
        self.objective = Classification(spec, task.pack, len(header.classes), traits.form, self.compute, world.device)
        normalising = [layer for layer in self.objective.modules() if isinstance(layer, _BatchNorm) and layer.training]
        self.objective.eval()
        for layer in normalising:
            layer.training = True
        self._weights = [each for each in self.objective.network.parameters() if each.requires_grad]
        self._loaders = {
            name: self._loader(Canvases(split, spec.transform), spec.group) for name, split in splits.items()
        }

    def _loader(self, canvases: Canvases, group: int) -> tuple[Loader, int]:
        """Shuffled, since a pack may be sorted by class. The first images fill up the last group, and count once."""
        count, size = len(canvases.split), self.compute.micro_batch
        if count < group:
            group = size = max(count, 2)
        indices = np.resize(draws.shuffle(0, 0, count), -(-count // group) * group)
        orders = [Order(indices[at : at + size]) for at in range(0, len(indices), size)]
        return Loader(canvases, lambda: orders, self.world.device, False, self.compute.loader_workers), group

    def weights_of(self, run: Run) -> Vector:
        self.objective.network.load_state_dict(final_weights(run))
        return _flat([each.detach() for each in self._weights])

    @torch.no_grad()
    def _move_to(self, point: Vector) -> None:
        parts = torch.from_numpy(point).split([each.numel() for each in self._weights])
        for weight, part in zip(self._weights, parts, strict=True):
            weight.copy_(part.view(weight.shape))
            weight.grad = None

    def _passes(self, split: str) -> Iterator[tuple[Tensor, Tensor]]:
        """The logits and labels of each forward pass."""
        loader, self.objective.context.group = self._loaders[split]
        left = len(loader.canvases.split)
        for batch in loader:
            if self.pulse.stop_requested:
                raise Stopped
            self.pulse.beat()
            self.objective.context.begin(batch.keys)
            yield self.objective.logits(batch.canvases, None)[:left], batch.labels[:left]
            left -= len(batch.labels)
        self.pulse.beat(Phase.STARTING)  # the caller's arithmetic on all the weights can take minutes

    def loss_and_gradient(self, point: Vector) -> tuple[float, Vector]:
        """Of the mean loss over the training split."""
        self._move_to(point)
        count = len(self._loaders["train"][0].canvases.split)
        total = torch.zeros((), dtype=torch.float64, device=self.world.device)
        for logits, labels in self._passes("train"):
            loss = self.objective.losses(logits, labels).double().sum() / count
            loss.backward()
            total += loss.detach()
        return float(total), _flat(
            [torch.zeros_like(each) if each.grad is None else each.grad for each in self._weights]
        )

    @torch.no_grad()
    def score(self, point: Vector) -> dict[str, float]:
        self._move_to(point)
        row: dict[str, float] = {}
        for split in self._loaders:
            count, loss, errors, _ = torch.stack([self.objective.score(*each) for each in self._passes(split)]).sum(0)
            row |= {f"{split}_loss": float(loss / count), f"{split}_top1_error": float(100 * errors / count)}
        return row


def _flat(tensors: list[Tensor]) -> Vector:
    return torch.cat([each.reshape(-1) for each in tensors]).cpu().double().numpy()
