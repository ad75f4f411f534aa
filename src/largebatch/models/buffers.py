"""Buffers that a model updates for itself: those of a BN subclass, a hand-written norm layer, spectral norm.

Such a model runs one BN group per pass. Every group starts from the buffers as the step found them, as if it had a
worker of its own, and the step ends with the mean over the groups. With one group, that is plain PyTorch.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from largebatch.spec import RunSpec

UPDATE_COUNT = "num_batches_tracked"


@dataclass(frozen=True)
class Buffer:
    name: str
    owner: nn.Module
    attribute: str
    tensor: Tensor  # the model may bind another one to the attribute


class Buffers:
    """The buffers that a checkpoint holds and that can be averaged, as one float64 vector."""

    def __init__(self, network: nn.Module) -> None:
        self.members = [
            Buffer(f"{path}.{attribute}".lstrip("."), owner, attribute, tensor)
            for path, owner in network.named_modules()
            for attribute, tensor in owner.named_buffers(recurse=False)
            if attribute not in owner._non_persistent_buffers_set
            if tensor.is_floating_point() or attribute == UPDATE_COUNT
        ]
        self.sizes = [buffer.tensor.numel() for buffer in self.members]

    def read(self) -> Tensor:
        tensors = [getattr(buffer.owner, buffer.attribute) for buffer in self.members]
        return torch.cat([tensor.detach().flatten().double() for tensor in tensors] or [torch.zeros(0)])

    def write(self, values: Tensor) -> None:
        for buffer, part in zip(self.members, values.split(self.sizes), strict=True):
            setattr(buffer.owner, buffer.attribute, buffer.tensor)
            buffer.tensor.data.copy_(part.view(buffer.tensor.shape))  # unseen by a graph that has saved the buffer

    def differ_from(self, values: Tensor) -> bool:
        return not torch.equal(self.read().nan_to_num(), values.nan_to_num())

    @contextmanager
    def preserved(self) -> Iterator[None]:
        before = self.read()
        yield
        self.write(before)


class AveragedBuffers:
    """`add_up` sums a tensor over the ranks."""

    def __init__(self, buffers: Buffers, spec: RunSpec, add_up: Callable[[Tensor], Tensor]) -> None:
        self.buffers, self.add_up = buffers, add_up
        self.groups, self.per_group = spec.groups, spec.bn_update == "per-group"
        self._is_count = self._for_each_value(lambda buffer: buffer.attribute == UPDATE_COUNT).bool()

    def begin_step(self) -> None:
        self._start = self.buffers.read()
        self._origin = self._start.nan_to_num(0, 0, 0)  # the change of an infinite value would be NaN
        self._change = torch.zeros_like(self._start)

    def end_pass(self, group: int, counts: bool) -> None:
        """Undo what the pass of this group did to the buffers. If it `counts`, that goes into the step's update."""
        if counts:
            weights: Tensor | float = 1 / self.groups
            if self.per_group:
                weights = self._for_each_value(lambda buffer: self._weight_in_turn(buffer, group))
            self._change += weights * (self.buffers.read() - self._origin)
        self.buffers.write(self._start)

    def end_step(self) -> None:
        """All ranks must call it. A layer that only some groups ran counts as updated."""
        values = self._origin + self.add_up(self._change)
        self.buffers.write(torch.where(self._is_count, (values - 1e-6).ceil(), values))

    def _weight_in_turn(self, buffer: Buffer, group: int) -> float:
        """What is left of a group's change, if the groups update a norm layer one after the other."""
        layer = buffer.owner
        if buffer.attribute == UPDATE_COUNT:
            return 1.0
        if not isinstance(layer, _NormBase):
            return 1 / self.groups
        if layer.momentum is None:  # torch's cumulative average
            updates = int(self._start[self._positions[layer]]) if layer in self._positions else 0
            return (updates + 1) / (updates + self.groups)
        return (1 - layer.momentum) ** (self.groups - 1 - group)

    @cached_property
    def _positions(self) -> dict[nn.Module, int]:
        """Where each layer's count of updates stands in the vector."""
        starts = itertools.accumulate(self.buffers.sizes, initial=0)
        pairs = zip(self.buffers.members, starts, strict=False)
        return {buffer.owner: start for buffer, start in pairs if buffer.attribute == UPDATE_COUNT}

    def _for_each_value(self, of_buffer: Callable[[Buffer], float]) -> Tensor:
        members = self.buffers.members
        values = torch.tensor([of_buffer(buffer) for buffer in members], dtype=torch.float64)
        return values.repeat_interleave(torch.tensor(self.buffers.sizes)).to(members[0].tensor.device)
