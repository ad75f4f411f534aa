"""What a trial is about: the run's own pass, the fast paths that apply to it, and the key of its verdicts."""

import hashlib
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

import largebatch
from largebatch.data.pack import Split
from largebatch.fast_paths import CUDA_GRAPHS, FAST_PATHS, SPACE_TO_DEPTH, TRITON, FastPath
from largebatch.models.build import build_model
from largebatch.models.convolution import strided_stems
from largebatch.models.probe import Traits, traits_of
from largebatch.placement import passes
from largebatch.recipe import Schedule
from largebatch.store import digest
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.alone import task_alone
from largebatch.train.attempt import device_name
from largebatch.train.compute import Compute, choose, eager_step_s, passes_are_alike
from largebatch.trial.verdicts import Key

FAST_PATH_CODE = ("models/**/*.py", "train/graphs.py", "data/finish.py")  # an edit to these calls for a new trial


def versions() -> dict[str, str | None]:
    """Of all the software that a fast path rests on."""
    package, code = Path(largebatch.__file__).parent, hashlib.sha256()
    for pattern in FAST_PATH_CODE:
        for path in sorted(package.glob(pattern)):
            code.update(path.read_bytes())
    triton = None
    with suppress(metadata.PackageNotFoundError):  # torch's CPU builds have none, and AMD's pin their own
        triton = metadata.version("triton")
    return {
        "torch": str(torch.__version__),
        "triton": triton,
        "cuda": torch.version.cuda or torch.version.hip,
        "cudnn": str(torch.backends.cudnn.version()),
        "kernels": code.hexdigest()[:12],
    }


def ranks_are_alike(world: World) -> bool:
    """Whether all have one GPU model and the same versions, so that what holds for rank 0 holds for all."""
    return len(set(world.gather(digest([device_name(world.device), versions()])))) == 1


@dataclass(frozen=True)
class Subject:
    """A rank's passes in a run, as its trainer will take them."""

    task: Task
    device: torch.device
    traits: Traits
    compute: Compute
    classes: int
    steps: int
    pass_sizes: tuple[int, ...]  # in one step

    @classmethod
    def of(cls, task: Task, world: World) -> "Subject":
        """All ranks must call it."""
        spec, train = task.spec, Split(task.pack, "train", task.spec.train_images)
        traits, steps = traits_of(spec, train.header), len(train) // spec.batch * spec.epochs
        compute = choose(spec, task.placement, traits, world, steps)
        own_passes = passes(spec, world.rank, world.size, compute.micro_batch, task.placement.shares)
        return cls(task, world.device, traits, compute, len(train.header.classes), steps, tuple(map(len, own_passes)))

    @property
    def run_s(self) -> float:
        """Roughly how long the whole run would take, uncompiled and on the stock path."""
        step_s = eager_step_s(self.task.spec, self.traits.footprint, sum(self.pass_sizes), max(self.pass_sizes))
        return self.steps * step_s

    def applicable_paths(self) -> tuple[FastPath, ...]:
        """Those that would change anything in this pass."""
        spec = self.task.spec
        if spec.detects:  # its BN is frozen, and its shapes change with every pass
            return ()
        model = build_model(spec, self.classes, self.traits.form)
        pools = bool(spec.network) and any(isinstance(layer, nn.MaxPool2d) for layer in model.network.modules())
        applies = {
            CUDA_GRAPHS: passes_are_alike(spec) and self.task.placement.parallel == "data",
            TRITON: bool(model.norm_layers) or pools,
            SPACE_TO_DEPTH: self.compute.autocast_type is not None and bool(strided_stems(model.network)),
        }
        return tuple(path for path in FAST_PATHS if applies[path])

    def key(self, paths: tuple[FastPath, ...]) -> Key:
        """It leaves out the batch, the ranks, the rates and the seed, so a table's runs share few trials."""
        spec = self.task.spec
        network: dict[str, Any] = {"model": spec.model, "arguments": spec.arguments, "classes": self.classes}
        network |= {"loss": spec.loss, "adversarial": bool(spec.adversarial), "bn_update": spec.bn_update}
        if spec.own_model:
            network["source"] = self.task.run.source_digests()[-1:]
        return {
            "gpu": device_name(self.device),
            "versions": versions(),
            "network": network,
            "shape": {
                "images": max(self.pass_sizes),
                "group": spec.group,
                "accumulates": len(self.pass_sizes) > 1,
                "number_type": str(self.compute.number_type).removeprefix("torch."),
                "compiled": self.compute.compile,
                "channels": self.traits.form.channels,
                "transform": asdict(spec.transform),
            },
            "paths": list(paths),
        }

    def candidate(self, paths: tuple[FastPath, ...]) -> Task:
        """A task whose step is one of the run's passes with these paths, or two if the run accumulates."""
        images = max(self.pass_sizes)
        return task_alone(
            self.task,
            replace(self.compute, micro_batch=images, fast_paths=paths),
            batch=images * min(2, len(self.pass_sizes)),
            epochs=max(2, self.task.spec.epochs),  # so that there is a second batch
            schedule=Schedule(),
            dense_batch=None,
            conservative=None,
            noise_every=None,
        )

    def reference(self) -> Task:
        """The same step in a wider number type, uncompiled. It takes one BN group at a time, to fit the memory."""
        stock = self.candidate(())
        spec = stock.spec.replace(precision="float32" if self.compute.autocast_type else "float64")
        return replace(stock, spec=spec, placement=replace(stock.placement, micro_batch=spec.group, compile=False))
