"""Training a network through the Triton kernels, each of which does the work of several neighbouring layers.

The layers keep their weights and names, and evaluation calls them one by one as ever.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from largebatch.models.context import mix_in
from largebatch.models.convolution import Convolution
from largebatch.models.ghost import Ghost
from largebatch.models.kernels import expansion
from largebatch.models.kernels.norm import Normalised, ghost_norm
from largebatch.models.kernels.pool import can_pool, max_pool, window_of
from largebatch.models.resnet import BasicBlock, TinyResNet


class Features(NamedTuple):
    """One tensor under two names: a block's shortcut reads the twin. `Normalised` says why."""

    values: Tensor
    twin: Tensor


Stage = Callable[[Features], Features]


def _run(stages: list[Stage], features: Features) -> Features:
    for stage in stages:
        features = stage(features)
    return features


def _recorded(norm: Ghost, normalised: Normalised) -> Features:
    norm.record(normalised.statistics)
    return Features(normalised.outputs, normalised.twin)


@dataclass
class Stock:
    layer: Callable[[Tensor], Tensor]

    def __call__(self, features: Features) -> Features:
        values = self.layer(features.values)
        return Features(values, values)


@dataclass
class Pooling:
    """With a `convolution` before it, whose bias is added to the pooled values, which are fewer."""

    pool: nn.Module
    convolution: Convolution | None = None

    def __call__(self, features: Features) -> Features:
        convolution = self.convolution
        values = max_pool(convolution.convolve(features.values, None) if convolution else features.values, self.pool)
        if convolution and convolution.bias is not None:
            values = values + convolution.bias.to(values.dtype)[:, None, None]
        return Features(values, values)


@dataclass
class Normalising:
    norm: Ghost
    relu: bool
    pool: nn.Module | None = None

    def __call__(self, features: Features, shortcut: Tensor | None = None) -> Features:
        norm, inputs = self.norm, features.values
        window = window_of(self.pool, inputs) if self.pool else None
        return _recorded(
            norm, ghost_norm(inputs, norm.context.groups, norm.weight, norm.bias, norm.eps, self.relu, shortcut, window)
        )


@dataclass
class BranchEnd:
    """The convolution and BN that end either branch of a residual block. Given a shortcut, it adds and rectifies."""

    convolution: nn.Conv2d
    norm: Ghost

    def __call__(self, features: Features, shortcut: Tensor | None = None) -> Features:
        convolution, norm, images = self.convolution, self.norm, features.values
        stride, groups = convolution.stride[0], norm.context.groups
        pixels = images[:, 0, ::stride, ::stride].numel()
        pointwise = convolution.kernel_size == (1, 1) and convolution.groups == 1
        if pointwise and images.dtype in expansion.TYPES and expansion.repays(pixels, groups, *self._channels()):
            images = nn.functional.avg_pool2d(images, 1, stride) if stride > 1 else images
            return _recorded(
                norm, expansion.expand(images, groups, convolution.weight, norm.weight, norm.bias, norm.eps, shortcut)
            )
        return Normalising(norm, relu=shortcut is not None)(Stock(convolution)(features), shortcut)

    def _channels(self) -> tuple[int, int]:
        return self.convolution.in_channels, self.convolution.out_channels


@dataclass
class Residual:
    body: list[Stage]
    end: BranchEnd
    projection: BranchEnd | None

    def __call__(self, features: Features) -> Features:
        shortcut = Features(features.twin, features.twin)
        if self.projection:
            shortcut = self.projection(shortcut)
        return self.end(_run(self.body, features), shortcut.values)


def _is_torchvisions(module: nn.Module, name: str) -> bool:
    """Without importing torchvision, which the small networks need not pay for."""
    return (type(module).__module__, type(module).__name__) == ("torchvision.models.resnet", name)


def _residual(branch: list[Any], shortcut: Any) -> Residual:
    *body, convolution, norm = branch
    return Residual(_stages(body), BranchEnd(convolution, norm), BranchEnd(*shortcut) if shortcut else None)


def _in_order(module: Any) -> list[Any]:
    """The layers and residual blocks that `module` calls, one after the other."""
    if isinstance(module, BasicBlock):
        return [_residual(list(module.residual), module.shortcut)]
    if _is_torchvisions(module, "BasicBlock"):
        return [_residual([module.conv1, module.bn1, module.relu, module.conv2, module.bn2], module.downsample)]
    if _is_torchvisions(module, "Bottleneck"):
        narrow = [module.conv1, module.bn1, module.relu, module.conv2, module.bn2, module.relu]
        return [_residual([*narrow, module.conv3, module.bn3], module.downsample)]
    if isinstance(module, TinyResNet):
        return [*module.stem, _residual(list(module.block), None), module.classify]
    if _is_torchvisions(module, "ResNet"):
        *features, classifier = module.children()
        return _in_order(nn.Sequential(*features, nn.Flatten(), classifier))
    if type(module) is nn.Sequential:
        return [layer for child in module for layer in _in_order(child)]
    return [] if isinstance(module, nn.Identity) else [module]


def _next_stage(layers: list[Any]) -> tuple[Stage, list[Any]]:
    """The stage that takes the most of the first layers, and the layers left. ReLU and max-pooling commute."""
    match layers:
        case [Ghost() as norm, nn.ReLU(), pool, *rest] | [Ghost() as norm, pool, nn.ReLU(), *rest] if can_pool(pool):
            return Normalising(norm, True, pool), rest
        case [Ghost() as norm, nn.ReLU(), *rest]:
            return Normalising(norm, True), rest
        case [Convolution() as convolution, nn.ReLU(), pool, *rest] if can_pool(pool):
            return Pooling(pool, convolution), [torch.relu, *rest]
        case [pool, *rest] if can_pool(pool):
            return Pooling(pool), rest
        case [Residual() as block, *rest]:
            return block, rest
    return Stock(layers[0]), layers[1:]


def _stages(layers: list[Any]) -> list[Stage]:
    stages = []
    while layers:
        stage, layers = _next_stage(layers)
        stages.append(stage)
    return stages


class Fused(nn.Module):
    stages: list[Stage]

    def forward(self, images: Tensor) -> Tensor:
        if not self.training:
            logits: Tensor = super().forward(images)
            return logits
        return _run(self.stages, Features(images, images)).values


def _by_kernels(
    inputs: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """One BN layer alone. It keeps the layout of its input, on which an outside model may rely."""
    outputs, _, statistics = ghost_norm(inputs, groups, weight, bias, eps)
    return outputs.contiguous() if inputs.is_contiguous() else outputs, statistics


def use_kernels(network: nn.Module, across_layers: bool) -> None:
    """For a network with ghost BN. `across_layers` skips the layers' hooks, which a user's model may have."""
    for module in network.modules():
        if isinstance(module, Ghost):
            module.kernel = _by_kernels
    if across_layers and (layers := _in_order(network)) != [network]:
        vars(network)["stages"] = _stages(layers)
        mix_in(network, Fused)
