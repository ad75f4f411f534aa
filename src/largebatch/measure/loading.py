"""Images per CPU-second of loading pipelines, side by side, with workers and hand-over counted."""

import ctypes
import io
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler

from largebatch.catalogue import IMAGENET_MEAN, IMAGENET_STD
from largebatch.data.loader import Canvases, Loader, training_orders
from largebatch.data.pack import Split
from largebatch.errors import UserError
from largebatch.spec import CAFFE_CANVAS, RunSpec

BATCH = 64
WARM_BATCHES = 5  # in which buffers are first touched
ENDLESS = 1 << 40
OURS, STOCK = "largebatch", "torchvision"
# Published images per second of one GPU.
GPU_RATES = {
    "ResNet-50, A100 (NVIDIA's PyTorch example)": 2470,
    "ResNet-50, H100 (MLPerf Training v3.0)": 7010,
    "AlexNet-BN, P100 (You et al.)": 15_379 / 8,
}
# Workers count as idle once they spend less than this share of a pause.
IDLE_PAUSE_S, IDLE_SHARE = 0.05, 0.05

# Starts a pipeline, which then yields batches of BATCH images without end.
Pipeline = Callable[[], Iterator[object]]


@dataclass(frozen=True)
class Rate:
    """Images per CPU-second, in each round."""

    rounds: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)


def recipe(augmentation: str, interpolation: str) -> RunSpec:
    """A run that loads as the papers' ImageNet runs do."""
    model = "alexnet-bn" if augmentation == "fixed-crop" else "resnet-50"
    loading = {"augmentation": augmentation, "interpolation": interpolation, "batch": BATCH}
    return RunSpec.parse({"model": model, "data": "imagenet", "epochs": 1, "optimizer": {"lr": 0.1}} | loading)


def ours(split: Split, spec: RunSpec) -> Iterator[object]:
    """Streamed even if the split is small, as a whole data set would be."""
    if len(split) < BATCH:
        raise UserError(f"the pack has {len(split)} training images, and timing it takes at least {BATCH}")
    loader = Loader(
        Canvases(split, spec.transform),
        lambda: training_orders(spec, len(split), [range(BATCH)], range(ENDLESS)),
        torch.device("cpu"),
        training=True,
        workers=1,
        may_hold=False,
    )
    return iter(loader)


class _Files(Dataset[tuple[Any, int]]):
    """torchvision's ImageFolder, reading from a pack, which spares it the file system."""

    def __init__(self, split: Split, transform: Callable[[Image.Image], Any]) -> None:
        self.split, self.transform = split, transform

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        split = self.split
        image = split.image(index) if split.header.decoded else Image.open(io.BytesIO(split.stored(index)))
        return self.transform(image.convert("RGB")), int(split.labels[index])


def pillow_pipeline(
    split: Split, transform: Callable[[Image.Image], Any], collate: Callable[[Any], Any] | None = None
) -> Iterator[object]:
    files = _Files(split, transform)
    sampler = RandomSampler(files, num_samples=ENDLESS)
    return iter(
        DataLoader(files, BATCH, sampler=sampler, num_workers=1, collate_fn=collate, multiprocessing_context="fork")
    )


def stock(split: Split, spec: RunSpec) -> Iterator[object]:
    """The transforms of torchvision's ImageNet example, or their fixed-crop form."""
    from torchvision import transforms

    side, interpolation = spec.transform.image_size, transforms.InterpolationMode(spec.interpolation)
    if spec.augmentation == "fixed-crop":
        crop = [transforms.Resize((CAFFE_CANVAS, CAFFE_CANVAS), interpolation), transforms.RandomCrop(side)]
    else:
        crop = [transforms.RandomResizedCrop(side, interpolation=interpolation)]
    rest = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    return pillow_pipeline(split, transforms.Compose(crop + rest))


def _cpu_seconds(workers: Iterable[int]) -> float:
    """User and system time of this process and of `workers`, with all their threads."""
    total, clock = time.process_time(), ctypes.c_int()
    for pid in workers:
        if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise UserError(f"loader worker {pid} ended during the benchmark")
        total += time.clock_gettime(clock.value)
    return total


def _children() -> set[int]:
    return {child.pid for child in multiprocessing.active_children() if child.pid}


class _Timed:
    """A pipeline's queue is full before and after a turn, so taking N batches makes it produce exactly N."""

    def __init__(self, start: Pipeline) -> None:
        others = _children()
        self.batches = start()
        for _ in range(WARM_BATCHES):
            next(self.batches)
        self.workers = _children() - others
        self._cpu_seconds_when_idle()

    def _cpu_seconds_when_idle(self) -> float:
        spent = _cpu_seconds(self.workers)
        while True:
            time.sleep(IDLE_PAUSE_S)
            earlier, spent = spent, _cpu_seconds(self.workers)
            if spent - earlier < IDLE_PAUSE_S * IDLE_SHARE:
                return spent

    def turn(self, batches: int) -> float:
        before = _cpu_seconds(self.workers)
        taken = sum(1 for _ in itertools.islice(self.batches, batches))
        return taken * BATCH / (self._cpu_seconds_when_idle() - before)


def compare(pipelines: Mapping[str, Pipeline], images: int, rounds: int) -> dict[str, Rate]:
    """The pipelines take turns at loading `images` images, so that a busy machine slows them alike."""
    timed = {name: _Timed(start) for name, start in pipelines.items()}
    turns = [{name: each.turn(-(-images // BATCH)) for name, each in timed.items()} for _ in range(rounds)]
    return {name: Rate([turn[name] for turn in turns]) for name in timed}


def against_stock(pack: Path, original: Path | None, spec: RunSpec, images: int, rounds: int) -> dict[str, Rate]:
    """The stock pipeline reads `original` if it is given, and else the same pack."""
    split, files = Split(pack, "train"), Split(original or pack, "train")
    if files.header.fingerprint != split.header.fingerprint:
        raise UserError(f"{original} and {pack} were made from different images")
    return compare({OURS: lambda: ours(split, spec), STOCK: lambda: stock(files, spec)}, images, rounds)
