"""1-bit SGD (Seide et al. 2014, as in CNTK).

Each worker adds its residual to its gradient, and sends one bit for each value and two means for each column. The
owner of a stripe of columns averages what it gets, and returns that in the same way, with a residual of its own.
"""

import itertools
from functools import cache
from typing import Any

import torch
from torch import Tensor, distributed

from largebatch.methods import ONE_BIT_COLUMN as COLUMN
from largebatch.methods import OneBit
from largebatch.optim.optimizer import Optimizer
from largebatch.sync.allreduce import AllReduce
from largebatch.sync.combiner import Combiner, Turn, fill, flatten
from largebatch.sync.world import World

GATHER_BITS = 0x0102040810204080  # eight bytes of 0 or 1, times this, have their bits in the top byte


@cache
def _bits_of_bytes(device: torch.device, dtype: torch.dtype) -> Tensor:
    return (torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1).to(dtype)


def encode(columns: Tensor, lengths: Tensor) -> Tensor:
    """A row of bytes for each column: the means of its values below zero and above, then which are above.

    A column holds zeros after its length.
    """
    above = columns > 0
    count, high, total = above.sum(1), columns.clamp(min=0).sum(1), columns.sum(1)
    means = torch.stack([(total - high) / (lengths - count).clamp(min=1), high / count.clamp(min=1)], 1)
    bits = (above.view(torch.int64) * GATHER_BITS >> 56).to(torch.uint8)
    return torch.cat([means.view(torch.uint8), bits], 1)


def decode(rows: Tensor, dtype: torch.dtype) -> Tensor:
    low, high = rows[:, : 2 * dtype.itemsize].contiguous().view(dtype).split(1, 1)
    bits = _bits_of_bytes(rows.device, dtype).index_select(0, rows[:, 2 * dtype.itemsize :].flatten().int())
    return bits.view(len(rows), COLUMN).mul_(high - low).add_(low)


class OneBitExchange(Combiner):
    def __init__(self, settings: OneBit, world: World, optimizer: Optimizer, all_reduce: AllReduce) -> None:
        super().__init__(world, optimizer, all_reduce)
        self.exact_steps = settings.exact_steps
        sizes = [weight.numel() for weight in self.weights]
        lengths = [min(COLUMN, size - start) for size in sizes for start in range(0, size, COLUMN)]
        self.lengths = torch.tensor(lengths + [0] * (-len(lengths) % world.size), device=world.device)
        self.present = torch.arange(COLUMN, device=world.device) < self.lengths[:, None]
        stripe = len(self.lengths) // world.size
        self.stripe = slice(world.rank * stripe, (world.rank + 1) * stripe)
        self.residual = self.weights[0].new_zeros(len(self.lengths), COLUMN)
        self.stripe_residual = torch.zeros_like(self.residual[self.stripe])

        # Columns follow a tensor's logical order, and a channels-last filter lies otherwise in memory. One kernel can
        # copy all gradients only between like layouts, so they pass through `flat`, whose values have their `places`.
        self.flat = self.weights[0].new_empty(sum(sizes))
        self.flat_parts = self._laid_out_as_weights(self.flat)
        self.places = torch.empty_like(self.flat, dtype=torch.int32)
        starts = itertools.accumulate((-(-size // COLUMN) * COLUMN for size in sizes), initial=0)
        for part, start in zip(self._laid_out_as_weights(self.places), starts, strict=False):
            part.copy_(torch.arange(start, start + part.numel()).view(part.shape))

    def _laid_out_as_weights(self, flat: Tensor) -> list[Tensor]:
        spans = flat.split([weight.numel() for weight in self.weights])
        return [
            span.as_strided(weight.shape, weight.stride()) for span, weight in zip(spans, self.weights, strict=True)
        ]

    def _quantise(self, residual: Tensor, rows: slice) -> Tensor:
        """The message for these columns. What it leaves out stays in `residual`."""
        message = encode(residual, self.lengths[rows])
        residual.sub_(decode(message, residual.dtype)).mul_(self.present[rows])
        return message

    def update(self, turn: Turn) -> None:
        gradients, dtype = self.gradients(), self.residual.dtype
        if turn.step <= self.exact_steps:
            self.all_reduce(flat := flatten(gradients))
            fill(gradients, flat / self.world.size)
        else:
            torch._foreach_copy_(self.flat_parts, gradients)
            self.residual.view(-1).index_add_(0, self.places, self.flat)
            message = self._quantise(self.residual, slice(None))
            distributed.all_to_all_single(received := torch.empty_like(message), message)
            mean = decode(received, dtype).view(self.world.size, -1, COLUMN).mean(0)
            self.stripe_residual.add_(mean.mul_(self.present[self.stripe]))
            distributed.all_gather(
                list(message.chunk(self.world.size)), self._quantise(self.stripe_residual, self.stripe)
            )
            torch.index_select(decode(message, dtype).view(-1), 0, self.places, out=self.flat)
            torch._foreach_copy_(gradients, self.flat_parts)
        super().update(turn)

    def own_state(self) -> dict[str, Any]:
        return {"residual": self.residual, "stripe_residual": self.stripe_residual}

    def load_own_state(self, saved: dict[str, Any]) -> None:
        self.residual.copy_(saved["residual"])
        self.stripe_residual.copy_(saved["stripe_residual"])
