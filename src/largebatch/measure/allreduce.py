"""Timing the all-reduce algorithms against the backend's own."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from largebatch.placement import ALGORITHMS
from largebatch.sync.allreduce import AllReduce, all_reduce_by
from largebatch.sync.world import World


@dataclass(frozen=True)
class AlgorithmTime:
    algorithm: str
    bytes: int
    median_s: float
    lowest_s: float
    highest_s: float


def time_once(all_reduce: AllReduce, values: torch.Tensor, world: World) -> float:
    """The slowest rank's time. The sum is checked."""
    values.fill_(world.rank + 1)
    world.read_sum(values.new_zeros(1))  # all start together
    started = time.perf_counter()
    all_reduce(values)
    float(values[0])  # waits for the device
    seconds = time.perf_counter() - started
    if not bool((values == world.size * (world.size + 1) // 2).all()):
        raise RuntimeError(f"rank {world.rank} got a wrong sum")
    return max(world.gather(seconds))


def time_algorithms(world: World, sizes: Sequence[int], rounds: int) -> list[AlgorithmTime]:
    """On float32 values. The algorithms take turns, and each one's first round is discarded."""
    algorithms = {name: all_reduce_by(name, world) for name in ALGORITHMS}
    timings = []
    for size in sizes:
        values = torch.empty(max(1, size // 4), device=world.device)
        times = [[time_once(each, values, world) for each in algorithms.values()] for _ in range(rounds + 1)][1:]
        for name, own in zip(algorithms, zip(*times, strict=True), strict=True):
            timings.append(AlgorithmTime(name, values.nbytes, statistics.median(own), min(own), max(own)))
    return timings
