"""The experiments that are timed, their data, and largebatch's side of them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from photos import class_folders

from largebatch.data.decoded import best_pack
from largebatch.data.pack import Entry, write_pack
from largebatch.data.prepare import prepare, prepare_decoded
from largebatch.measure.timing import Timed
from largebatch.papers import goyal, hoffer
from largebatch.papers.you_recipes import Setting
from largebatch.placement import Placement
from largebatch.profile import usable_cores
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.store import Run
from largebatch.sync.world import World
from largebatch.task import Task

# The papers' runs are long enough to be compiled on a GPU. Over a benchmark's few images, that takes more epochs.
LONG_RUN_EPOCHS = 100_000


@dataclass(frozen=True)
class Experiment:
    title: str
    spec: RunSpec
    images: int  # enough that largebatch streams them if it would stream the real ones
    chunked_pass: int  # the images in a pass of a peer that loops BN over chunks

    def at_batch(self, batch: int, group: int, images: int) -> "Experiment":
        spec = self.spec.replace(batch=batch, ghost_batch=group)
        return replace(self, spec=spec, images=images, chunked_pass=min(batch, self.chunked_pass))


@dataclass(frozen=True)
class Data:
    description: str
    pack: Path
    for_peers: Path  # class folders of the same JPEGs, or the same decoded pack


def _long(spec: RunSpec) -> RunSpec:
    return spec.replace(epochs=LONG_RUN_EPOCHS, interpolation="bilinear", optimizer={"lr": 0.01})


_RESNET = goyal.recipe("paper")
_CIFAR = hoffer.methods(hoffer.networks("paper")["ResNet-44"], 4096)
_ALEXNET = Setting("AlexNet-BN", 4096, "lars", 10, 0, 100).spec("paper")
EXPERIMENTS = {
    "resnet-50": Experiment("ResNet-50 from JPEGs", _long(_RESNET.replace(batch=2048)), 16384, 256),
    "resnet-50-32": Experiment("ResNet-50 from JPEGs", _long(_RESNET.replace(batch=32)), 16384, 32),
    "alexnet": Experiment("AlexNet-BN with LARS from a decoded pack", _long(_ALEXNET), 16384, 4096),
    "cifar-128": Experiment("Hoffer's ResNet-44 on CIFAR", _long(_CIFAR["SB"]), 50_000, 128),
    "cifar-4096": Experiment("Hoffer's ResNet-44 on CIFAR", _long(_CIFAR[hoffer.ADAPTED]), 50_000, 4096),
}


def device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def sized(experiment: Experiment, tiny: bool) -> Experiment:
    """The batch that this machine can step through in seconds."""
    spec = experiment.spec
    if tiny and device().type == "cuda":  # a simulated GPU interprets our kernels, at minutes a pass of the real ones
        model = "alexnet-tiny" if "alexnet" in spec.model else "resnet-tiny"
        experiment = replace(experiment, spec=spec.replace(model=model, model_args={}, image_size=32))
    if tiny:
        return experiment.at_batch(4, 2 if spec.groups > 1 else 4, 16)
    if device().type == "cpu":
        return experiment.at_batch(2 * spec.group, spec.group, 1024)
    if torch.cuda.get_device_capability() < (8, 0):
        return experiment.at_batch(min(spec.batch, 1024), spec.group, min(experiment.images, 8192))
    return experiment


def make_data(experiment: Experiment, photos: Path | None, folder: Path) -> Data:
    transform, pack = experiment.spec.transform, folder / "pack"
    if transform.augmentation == "pad-crop":
        pixels = np.random.default_rng(0).integers(256, size=(experiment.images, 32, 32, 3), dtype=np.uint8)
        entries = [
            Entry(str(number), number % 10, image.tobytes(), image.shape, None) for number, image in enumerate(pixels)
        ]
        write_pack(pack, list("0123456789"), {"train": entries, "val": entries[:10]}, decoded=True)
        return Data(f"{len(pixels)} random images of 32x32", pack, pack)
    description = class_folders(photos, folder, experiment.images)
    prepare(folder, pack)
    if transform.augmentation == "resized-crop":
        return Data(description, pack, folder / "train")
    prepare_decoded(pack)
    return Data(description, best_pack(pack, transform), best_pack(pack, transform))


def our_task(spec: RunSpec, pack: Path, folder: Path, **placed: Any) -> Task:
    return Task(spec, Run(folder), pack, Placement(device().type, cores_per_rank=usable_cores(), **placed))


def our_trainer(task: Task) -> Timed:
    return Timed(task, World(device=device()), Pulse())
