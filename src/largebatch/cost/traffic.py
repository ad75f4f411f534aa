"""What the ranks exchange in a step. Its time on a link is rounds x alpha + bytes x beta."""

import math
from typing import NamedTuple

from largebatch import methods
from largebatch.placement import Placement
from largebatch.spec import RunSpec


class Traffic(NamedTuple):
    rounds: float = 0.0  # of messages, each of which waits for the one before
    bytes: float = 0.0  # that pass one way over the busiest link

    def times(self, factor: float) -> "Traffic":
        return Traffic(self.rounds * factor, self.bytes * factor)


class Exchange(NamedTuple):
    inside: Traffic = Traffic()  # a node
    between: Traffic = Traffic()


def gradient_bytes(spec: RunSpec, parameters: int) -> int:
    return parameters * (8 if spec.precision == "float64" else 4)


def _ring(size: float, ranks: int) -> Traffic:
    return Traffic(2 * (ranks - 1), 2 * size * (ranks - 1) / ranks)


def _halving_doubling(size: float, ranks: int) -> Traffic:
    halvings = ranks.bit_length() - 1
    extra = ranks > 1 << halvings
    return Traffic(2 * (halvings + extra), _ring(size, 1 << halvings).bytes + 2 * size * extra)


def _on_slowest_link(traffic: Traffic, placement: Placement) -> Exchange:
    return Exchange(between=traffic) if placement.nodes > 1 else Exchange(inside=traffic)


def all_reduce(size: float, placement: Placement) -> Exchange:
    """gloo's own is a ring. NCCL's has a ring's bytes, and is taken to have the rounds of its trees."""
    ranks = placement.ranks
    if placement.all_reduce == "hierarchical":
        others = placement.ranks_per_node - 1
        return Exchange(Traffic(2 * others, 2 * others * size), _halving_doubling(size, placement.nodes))
    traffic = (_halving_doubling if placement.all_reduce == "halving-doubling" else _ring)(size, ranks)
    if (placement.all_reduce, placement.device) == ("backend", "cuda"):
        traffic = traffic._replace(rounds=2 * math.ceil(math.log2(ranks)))
    return _on_slowest_link(traffic, placement)


def of_step(spec: RunSpec, placement: Placement, parameters: int) -> Exchange:
    """The mean over steps. Split layers are counted as if they were not split."""
    size, ranks = gradient_bytes(spec, parameters), placement.ranks
    match spec.sync:
        case methods.Compression():
            return all_reduce(2 * parameters, placement)
        case methods.OneBit():
            packed = parameters / 8 + 2 * size / methods.ONE_BIT_COLUMN
            return _on_slowest_link(_ring(packed, ranks), placement)
        case methods.ModelAveraging(every=every) | methods.BlockMomentum(every=every):
            return Exchange(*(traffic.times(1 / every) for traffic in all_reduce(size, placement)))
        case methods.Server() | methods.AsynchronousServer():
            return _on_slowest_link(Traffic(2, 2 * size * (ranks - 1)), placement)
    return all_reduce(size, placement)
