"""The bytes and kernels of a training pass on an H100, counted and not timed. `make gpu-budget` runs it."""

import argparse
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import simulator
import torch
from counting import Count, count_compiled, count_uncompiled

from largebatch.data.header import read_header
from largebatch.data.images import canvas_side
from largebatch.data.pack import Entry, write_pack
from largebatch.fast_paths import SPACE_TO_DEPTH, TRITON
from largebatch.models.probe import traits_of
from largebatch.papers import goyal, hoffer
from largebatch.papers.you_recipes import Setting
from largebatch.placement import Placement, passes
from largebatch.sync.world import World
from largebatch.train.classification import Classification
from largebatch.train.compute import choose

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

from stock import stock_network

GPU = torch.device("cuda", 0)
NETWORKS = {
    "resnet-44": hoffer.methods(hoffer.networks("paper")["ResNet-44"], 4096)[hoffer.ADAPTED],
    "alexnet-bn": Setting("AlexNet-BN", 4096, "lars", 10, 0, 100).spec("paper"),
    "resnet-50": goyal.recipe("paper").replace(batch=8192),
}


@dataclass(frozen=True)
class Way:
    description: str
    compiled: bool
    fast_paths: tuple | None  # None: torch's own layers, with one BN over the whole pass


WAYS = {
    "plain": Way("plain PyTorch, compiled, with no ghost BN", True, None),
    "no-triton": Way("compiled, without our Triton kernels", True, (SPACE_TO_DEPTH,)),
    "uncompiled": Way("uncompiled, with our kernels", False, (TRITON, SPACE_TO_DEPTH)),
    "default": Way("the default path: compiled, with our kernels", True, (TRITON, SPACE_TO_DEPTH)),
}


@dataclass(frozen=True)
class Cost:
    count: Count
    images: int  # in the pass
    pass_sizes: int  # in a step. Each is compiled.

    @property
    def megabytes(self):
        """Per image."""
        return self.count.moved.total() / self.images / 1e6

    @property
    def kernels(self):
        return self.count.kernels.total()

    def __str__(self):
        return f"{self.megabytes:.{0 if self.megabytes >= 100 else 1}f} MB per image, {self.kernels} kernels"


def _write_blank_pack(spec, pack):
    side, classes = canvas_side(spec.transform), spec.data_set.counts[2]
    image = np.zeros((side, side, 3), np.uint8)
    entries = [Entry("blank", 0, image.tobytes(), image.shape, None)]
    write_pack(pack, [f"{number:04}" for number in range(classes)], {"train": entries, "val": entries}, decoded=True)


def cost_of(network, way_name):
    """Of the pass that the product chooses for the whole batch on one GPU."""
    spec, way = NETWORKS[network], WAYS[way_name]
    with tempfile.TemporaryDirectory() as folder:
        pack = Path(folder) / "pack"
        _write_blank_pack(spec, pack)
        header = read_header(pack)
        traits, classes = traits_of(spec, header), len(header.classes)
        compute = choose(spec, Placement("cuda", compile=False), traits, World(device=GPU), steps=1)
        compute = replace(compute, compile=way.compiled, fast_paths=way.fast_paths or ())
        objective = Classification(spec, pack, classes, traits.form, compute, GPU)
    if way.fast_paths is None:
        objective.network = stock_network(spec, classes, False).to(GPU, memory_format=torch.channels_last)
    sizes = {len(part) for part in passes(spec, 0, 1, compute.micro_batch, ())}
    images, side = max(sizes), canvas_side(spec.transform)
    table = torch.empty(images, 7, dtype=torch.int64, device=GPU)
    canvases = torch.empty(images, side, side, 3, dtype=torch.uint8, device=GPU)
    batch = canvases, table[:, 1], table[:, 2:6], table[:, 6]
    return Cost((count_compiled if way.compiled else count_uncompiled)(objective, batch), images, len(sizes))


def report(network, way_names, details):
    """Prints each count as it is made, and returns them by way."""
    costs = {}
    for name in way_names:
        cost = cost_of(network, name)
        if not costs:
            print(f"{network}, BN over {NETWORKS[network].group}, {cost.images} images a pass")
        costs[name] = cost
        compilations = f", {cost.pass_sizes} compilation(s)" if name == "default" else ""
        print(f"  {WAYS[name].description:46}{cost}{compilations}", flush=True)
        for kind, moved in cost.count.moved.most_common() if details else ():
            print(f"      {kind:42}{moved / cost.images / 1e6:7.2f} MB {cost.count.kernels[kind]:4} kernels")
    return costs


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--network", action="append", choices=NETWORKS, help="repeatable (default: all)")
    parser.add_argument("--way", action="append", choices=WAYS, help="repeatable (default: all)")
    parser.add_argument("--details", action="store_true", help="list the bytes by the kind of kernel")
    arguments = parser.parse_args()
    if not simulator.active():
        parser.error("run it under tests/gpu/simulate, as `make gpu-budget` does")
    found = {name: report(name, arguments.way or WAYS, arguments.details) for name in arguments.network or NETWORKS}
    print()
    for name, costs in found.items():
        if "default" in costs:
            print(f"{name}: {costs['default']}")
