"""`doctor`'s check of CUDA graphs on several ranks: a tiny network takes the same steps with and without them."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from largebatch.data.writer import Entry, write_pack
from largebatch.fast_paths import CUDA_GRAPHS, FastPath
from largebatch.placement import Placement
from largebatch.profile import Site
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.store import Run, Store
from largebatch.sync.combiner import flatten
from largebatch.sync.network import bus_gb_per_s
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.trainer import Trainer
from largebatch.trial.graphs_on_ranks import Clearance, clearance_path, cluster_key
from largebatch.trial.subject import ranks_are_alike

GROUP, SIDE, CLASSES = 4, 16, 3
PASSES = 2  # in a step, so that gradients accumulate
STEPS = 6  # one that warms up, one that records, and replays
TOLERANCE = 1e-8  # in float64


def check_graphs(world: World, placement: Placement, site: Site, store: Store, folder: Path) -> str | None:
    """Record a pass in the results folder, or return what is wrong. All ranks must call it.

    `folder` is shared by the ranks, for a tiny pack.
    """
    key, pack = cluster_key(site, world.device), folder / "graphs-pack"
    spec = _spec(world.size)
    if world.leader:
        clearance_path(store, key).unlink(missing_ok=True)  # a hang from here on must leave no earlier pass standing
        _write_noise(pack, 2 * spec.batch)
    if not ranks_are_alike(world):
        return "not tried, since the ranks differ in GPU model or versions"

    task = Task(spec, Run(folder), pack, replace(placement, micro_batch=GROUP, compile=False, loader_workers=0))
    graphed, ungraphed = _trained(task, world, (CUDA_GRAPHS,)), _trained(task, world, ())
    gaps = world.gather(float((graphed - ungraphed).abs().max()))
    if wrong := [gap for gap in gaps if not gap <= TOLERANCE]:
        return f"on {len(wrong)} of {world.size} ranks, graphed steps gave other weights, by {wrong[0]:.2g}"

    inside = bus_gb_per_s(world, range(placement.ranks_per_node))
    between = bus_gb_per_s(world, range(world.size)) if placement.nodes > 1 else None
    if world.leader:
        Clearance(key, inside, between).write(store)
    world.gather(None)  # no rank leaves, and so ends the job, before that is on disk
    return None


def _spec(ranks: int) -> RunSpec:
    network = {"model": "resnet-tiny", "model_args": {"zero_gamma": False}, "precision": "float64"}
    data = {"data": "noise", "augmentation": "pad-crop", "image_size": SIDE}
    steps = {"batch": ranks * PASSES * GROUP, "ghost_batch": GROUP, "epochs": STEPS, "optimizer": {"lr": 0.05}}
    return RunSpec.parse(network | data | steps)


def _write_noise(pack: Path, count: int) -> None:
    pixels = np.random.default_rng(0).integers(256, size=(count, SIDE, SIDE, 3), dtype=np.uint8)
    entries = [
        Entry.of(str(number), number % CLASSES, image.tobytes(), Image.fromarray(image), "train")
        for number, image in enumerate(pixels)
    ]
    write_pack(pack, list(map(str, range(CLASSES))), {"train": entries, "val": entries[:1]}, decoded=True)


def _trained(task: Task, world: World, paths: tuple[FastPath, ...]) -> Tensor:
    """This rank's weights and BN statistics after the steps."""
    trainer = Trainer(replace(task, placement=replace(task.placement, fast_paths=paths)), world, Pulse())
    for _ in range(STEPS):
        world.read_sum(trainer.step())  # as in training, other collectives come between the replays
    return flatten([values for values in trainer.state_dict()["model"].values() if values.is_floating_point()])
