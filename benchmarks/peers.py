"""The stock ways to run a benchmark's experiment with torchvision, by accumulating over BN groups."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

from largebatch.catalogue import IMAGENET_MEAN, IMAGENET_STD
from largebatch.spec import RunSpec


@dataclass(frozen=True)
class Tuning:
    workers: int
    channels_last: bool = False
    fused: bool = False
    compile: str | None = None  # torch.compile's mode


def stock_step(
    spec: RunSpec, folder: Path, device: torch.device, autocast: torch.dtype | None, tuning: Tuning
) -> Callable[[], object]:
    """Untuned, it is the loop of torchvision's references/classification/train.py, less its metrics."""
    cuda = device.type == "cuda"
    torch.backends.cudnn.benchmark = True
    pipeline = transforms.Compose(
        [
            transforms.RandomResizedCrop(spec.transform.image_size),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD),
        ]
    )
    images = datasets.ImageFolder(folder, pipeline)
    loader = DataLoader(
        images,
        spec.group,
        shuffle=True,
        drop_last=True,
        num_workers=tuning.workers,
        pin_memory=cuda,
        persistent_workers=tuning.workers > 0,
    )
    batches: Iterator[tuple[Tensor, Tensor]] = itertools.chain.from_iterable(itertools.repeat(loader))
    layout = torch.channels_last if tuning.channels_last else torch.contiguous_format
    network = models.resnet50(num_classes=len(images.classes), zero_init_residual=True).to(device, memory_format=layout)
    settings = {"lr": spec.optimizer.lr, "momentum": 0.9, "nesterov": True, "weight_decay": spec.optimizer.weight_decay}
    optimizer = torch.optim.SGD(network.parameters(), **settings, fused=tuning.fused or None)
    scaler = torch.amp.GradScaler(device.type, enabled=autocast == torch.float16)
    forward = torch.compile(network, mode=tuning.compile) if tuning.compile else network
    graphed = tuning.compile == "reduce-overhead"
    for parameter in network.parameters() if graphed else ():
        parameter.grad = torch.zeros_like(parameter)  # a replay would overwrite gradients that the graph owns

    def step() -> None:
        optimizer.zero_grad(set_to_none=not graphed)
        for inputs, labels in itertools.islice(batches, spec.groups):
            if graphed:
                torch.compiler.cudagraph_mark_step_begin()
            inputs = inputs.to(device, non_blocking=True, memory_format=layout)
            with torch.autocast(device.type, autocast, enabled=autocast is not None):
                loss = nn.functional.cross_entropy(forward(inputs), labels.to(device, non_blocking=True))
            scaler.scale(loss / spec.groups).backward()
        scaler.step(optimizer)
        scaler.update()

    return step
