"""A spec's network, optimizer and update from torch's own parts alone."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.models.alexnet import alexnet
from largebatch.models.build import ADAPTIVE_NETWORKS, CIFAR_NETWORKS
from largebatch.spec import RunSpec


class Chunked(nn.Module):
    """Ghost BN as it is usually written."""

    def __init__(self, norm: nn.Module, group: int) -> None:
        super().__init__()
        self.norm, self.group = norm, group

    def forward(self, inputs: Tensor) -> Tensor:
        return (
            torch.cat([self.norm(chunk) for chunk in inputs.split(self.group)]) if self.training else self.norm(inputs)
        )


def stock_network(spec: RunSpec, classes: int, chunked: bool) -> nn.Module:
    """torchvision's where it has one, and else our layers as the torch.nn classes that they extend."""
    if spec.model == "resnet-50":
        from torchvision import models

        network = models.resnet50(num_classes=classes, zero_init_residual=True)
    elif spec.model == "alexnet-bn":
        network = alexnet(classes, **spec.arguments)
    elif spec.model in CIFAR_NETWORKS:
        network = CIFAR_NETWORKS[spec.model](classes, 3, **spec.arguments)
    else:
        channels = 3 if spec.data in ("imagenet", "cifar10") else 1
        network = ADAPTIVE_NETWORKS[spec.model](classes, channels, spec.transform.image_size, **spec.arguments)
    for module in list(network.modules()):
        if isinstance(module, nn.Conv2d):
            module.__class__ = nn.Conv2d
        for name, child in module.named_children():
            if chunked and isinstance(child, _BatchNorm):
                setattr(module, name, Chunked(child, spec.group))
    return network


def stock_optimizer(spec: RunSpec, network: nn.Module, fused: bool = False) -> torch.optim.SGD:
    """torch has no LARS, so a peer is spared its norms."""
    settings = spec.optimizer
    norms = {each for module in network.modules() if isinstance(module, _BatchNorm) for each in module.parameters()}
    exempt = norms if "norm" in settings.no_decay else set()
    groups = [
        {
            "params": [each for each in network.parameters() if each not in exempt],
            "weight_decay": settings.weight_decay,
        },
        {"params": [each for each in network.parameters() if each in exempt]},
    ]
    nesterov = getattr(settings, "nesterov", False)
    return torch.optim.SGD(groups, settings.lr, settings.momentum, nesterov=nesterov, fused=fused or None)


def update(
    spec: RunSpec,
    optimizer: torch.optim.SGD,
    scaler: torch.amp.GradScaler,
    summed_loss: Callable[[Tensor, Tensor], Tensor],
    passes: Iterable[tuple[Tensor, Tensor]],
) -> None:
    for inputs, labels in passes:
        scaler.scale(summed_loss(inputs, labels) / spec.batch).backward()
    if spec.optimizer.clip_norm:
        scaler.unscale_(optimizer)
        weights = [each for group in optimizer.param_groups for each in group["params"]]
        nn.utils.clip_grad_norm_(weights, spec.optimizer.clip_norm)
    scaler.step(optimizer)
    scaler.update()
