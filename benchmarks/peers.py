"""The stock ways to run an experiment with torchvision: accumulating over BN groups, or looping BN over chunks."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from stock import stock_network, stock_optimizer, update
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import datasets, transforms

from largebatch.catalogue import IMAGENET_MEAN, IMAGENET_STD
from largebatch.data.pack import Split
from largebatch.spec import RunSpec


@dataclass(frozen=True)
class Tuning:
    workers: int
    tuned: bool = False  # channels-last, fused SGD, and bytes that the device normalises, as in timm's loader
    compile: str | None = None  # torch.compile's mode
    chunked_pass: int | None = None  # the images in a pass, if BN loops over its groups


class Decoded(Dataset):
    """Images that are stored as pixels, as in torchvision's CIFAR10 or Caffe's LMDB."""

    def __init__(self, pack: Path, transform: Callable) -> None:
        self.split, self.transform = Split(pack, "train"), transform
        self.classes = self.split.header.classes

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(self.split.image(index)), int(self.split.labels[index])


def _images(spec: RunSpec, source: Path, as_bytes: bool) -> Dataset:
    """Channel means stand in for Caffe's mean image, which would cost a peer more."""
    size, random_size = spec.transform.image_size, spec.transform.augmentation == "resized-crop"
    crop = (
        transforms.RandomResizedCrop(size)
        if random_size
        else transforms.RandomCrop(size, spec.transform.padding or None)
    )
    to_floats = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    steps = [crop, transforms.RandomHorizontalFlip(), *([transforms.PILToTensor()] if as_bytes else to_floats)]
    return (datasets.ImageFolder if random_size else Decoded)(source, transforms.Compose(steps))


class Peer:
    """Untuned, it is the loop of torchvision's references/classification/train.py, less its metrics."""

    def __init__(
        self, spec: RunSpec, source: Path, device: torch.device, autocast: torch.dtype | None, tuning: Tuning
    ) -> None:
        torch.backends.cudnn.benchmark = True
        self.spec, self.device, self.autocast, self.tuning = spec, device, autocast, tuning
        self.loads, size = True, tuning.chunked_pass or spec.group
        images = _images(spec, source, tuning.tuned)
        workers = {"persistent_workers": True, "multiprocessing_context": "fork"} if tuning.workers else {}
        endless = RandomSampler(
            images, num_samples=1 << 40
        )  # the workers would idle at each of these short epochs' ends
        loader = DataLoader(
            images,
            size,
            sampler=endless,
            drop_last=True,
            num_workers=tuning.workers,
            pin_memory=device.type == "cuda",
            **workers,
        )
        self.passes, self.prefetched = spec.batch // size, tuning.workers * (loader.prefetch_factor or 0)
        self.layout = torch.channels_last if tuning.tuned else torch.contiguous_format
        self.mean, self.std = (
            255 * torch.tensor(each, device=device)[:, None, None] for each in (IMAGENET_MEAN, IMAGENET_STD)
        )
        self.batches = itertools.starmap(self._on_device, loader)
        self.at_hand: Iterator[tuple[Tensor, Tensor]] | None = None

        network = stock_network(spec, len(images.classes), size > spec.group).to(device, memory_format=self.layout)
        self.optimizer = stock_optimizer(spec, network, fused=tuning.tuned)
        self.scaler = torch.amp.GradScaler(device.type, enabled=autocast == torch.float16)
        self.forward = torch.compile(network, mode=tuning.compile) if tuning.compile else network
        self.graphed = tuning.compile == "reduce-overhead"
        self.keeps_gradients = self.graphed and self.passes > 1  # a replay would overwrite those that the graph owns
        for parameter in network.parameters() if self.keeps_gradients else ():
            parameter.grad = torch.zeros_like(parameter)

    def _on_device(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        inputs = inputs.to(self.device, non_blocking=True).contiguous(memory_format=self.layout)
        if self.tuning.tuned:
            inputs = inputs.float().sub_(self.mean).div_(self.std)
        return inputs, labels.to(self.device, non_blocking=True)

    def _summed_loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        if self.graphed:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None):
            return nn.functional.cross_entropy(self.forward(inputs), labels, reduction="sum")

    def drain_loader(self) -> None:
        for _ in range(self.prefetched):
            next(self.batches)

    def take(self, steps: int) -> None:
        if not self.loads and not self.at_hand:
            self.at_hand = itertools.repeat(next(self.batches))
        for _ in range(steps):
            self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
            passes = itertools.islice(self.batches if self.loads else self.at_hand, self.passes)
            update(self.spec, self.optimizer, self.scaler, self._summed_loss, passes)
        if self.device.type == "cuda":
            torch.cuda.synchronize()
