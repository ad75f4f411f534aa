"""From a spec to a network whose arithmetic does not depend on the placement."""

import importlib
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from largebatch.errors import UserError, unknown
from largebatch.fast_paths import SPACE_TO_DEPTH, TRITON, FastPath
from largebatch.models.alexnet import alexnet, hoffer_alexnet, one_tower_alexnet, tiny_alexnet, two_tower_alexnet
from largebatch.models.cifar import cifar_resnet, hoffer_shallow, keskar_shallow, vgg
from largebatch.models.context import PassContext
from largebatch.models.convolution import strided_stems
from largebatch.models.dense import as_in_early_torch, as_in_keras, dense
from largebatch.models.dropout import use_keyed_dropout
from largebatch.models.failures import MODEL_ERRORS, describe_error
from largebatch.models.ghost import localise_sync_norm, use_ghost_norm
from largebatch.models.modes import keep_frozen_parts
from largebatch.models.resnet import TinyResNet, resnet
from largebatch.spec import RunSpec

IMAGENET_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    **{f"resnet-{depth}": partial(resnet, depth) for depth in (50, 101, 152)},
    "alexnet-caffe": alexnet,
    "alexnet-bn": alexnet,
    "alexnet-one-tower": one_tower_alexnet,
    "alexnet-two-tower": two_tower_alexnet,
    "hoffer-alexnet": hoffer_alexnet,
}
# These take the images' channels.
CIFAR_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "hoffer-c1": hoffer_shallow,
    "keskar-c1": keskar_shallow,
    "vgg-cifar": vgg,
    "resnet-44": partial(cifar_resnet, blocks=7, width=16),
    "wrn-16-4": partial(cifar_resnet, blocks=2, width=64),
}
# These take their size too.
ADAPTIVE_NETWORKS: dict[str, Callable[..., nn.Module]] = {
    "hoffer-f1": partial(dense, width=512, depth=5, init=as_in_early_torch),
    "keskar-f1": partial(dense, width=512, depth=5, init=as_in_keras),
    "keskar-f2": partial(dense, width=512, depth=7, init=as_in_keras),
    "dense-tiny": partial(dense, width=64, depth=2, init=as_in_keras),
    "resnet-tiny": TinyResNet,
    "alexnet-tiny": tiny_alexnet,
}


@dataclass(frozen=True)
class Form:
    """How a network has to be run."""

    channels: int
    channels_last: bool = True
    one_group: bool = False  # one group per pass, on the model's own layers, with the generators reseeded for each


@dataclass(frozen=True)
class Model:
    network: nn.Module
    context: PassContext
    norm_layers: list[tuple[_BatchNorm, float]]  # those that became ghost BN


def seed_generators(seed: int) -> None:
    """Seed every global generator from which a model might draw."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def logits_of(output: Any, classes: int) -> Any:
    """Further outputs, such as features or auxiliary heads, take no part in the loss. A dict that does not say which
    entry holds the logits is returned as it is, for the probe to refuse."""
    if isinstance(output, Mapping):
        named = [output[key] for key in ("logits", "out") if key in output]
        fitting = [value for value in output.values() if isinstance(value, Tensor) and value.shape[1:] == (classes,)]
        return named[0] if named else fitting[0] if len(fitting) == 1 else output
    if isinstance(output, tuple | list) and not hasattr(output, "logits"):
        return logits_of(output[0], classes)
    return getattr(output, "logits", output)


def build_model(spec: RunSpec, classes: int, form: Form, fast_paths: tuple[FastPath, ...] = ()) -> Model:
    """The initial weights are drawn on the CPU in float32, so they are the same on every device."""
    network = _construct(spec, classes, form.channels)
    if spec.own_model:
        keep_frozen_parts(network)
    if any(map(nn.parameter.is_lazy, [*network.parameters(), *network.buffers()])):
        with torch.no_grad():
            network.eval()(torch.zeros(2, form.channels, *[spec.transform.image_size] * 2))
    network.train()  # before BN is converted, since an override may change its settings
    _lay_out(network, form.channels_last)
    localise_sync_norm(network)
    context = PassContext(spec.group)
    if form.one_group:
        return Model(network, context, [])
    use_keyed_dropout(network, context)
    norm_layers = use_ghost_norm(network, context)
    for stem in strided_stems(network):
        stem.space_to_depth = SPACE_TO_DEPTH in fast_paths
    if TRITON in fast_paths:
        from largebatch.models.fusion import use_kernels  # torch's CPU builds come without Triton

        use_kernels(network, across_layers=not (spec.own_model or spec.settles_ties))
    return Model(network, context, norm_layers)


def _construct(spec: RunSpec, classes: int, channels: int) -> nn.Module:
    try:
        factory = _factory(spec, channels)  # importing the user's module may draw or seed
        seed_generators(spec.seed)
        network = factory(num_classes=classes, **spec.arguments)
    except MODEL_ERRORS as error:
        if spec.network:
            raise
        raise UserError(f"model: {spec.model} could not be built: {describe_error(error)}") from None
    if not isinstance(network, nn.Module):
        raise UserError(f"model: {spec.model} returned a {type(network).__name__}, not a torch.nn.Module")
    return network


def _lay_out(network: nn.Module, channels_last: bool) -> None:
    """The fused optimizers take each parameter for one piece of memory, which a slice of a larger tensor is not."""
    for parameter in network.parameters():
        if torch.empty_like(parameter, device="meta").stride() != parameter.stride():
            parameter.data = parameter.data.contiguous()
    if channels_last:
        network.to(memory_format=torch.channels_last)


def _factory(spec: RunSpec, channels: int) -> Callable[..., Any]:
    if spec.model in IMAGENET_NETWORKS:
        return IMAGENET_NETWORKS[spec.model]
    if spec.model in CIFAR_NETWORKS:
        return partial(CIFAR_NETWORKS[spec.model], channels=channels)
    if spec.model in ADAPTIVE_NETWORKS:
        return partial(ADAPTIVE_NETWORKS[spec.model], channels=channels, image_size=spec.transform.image_size)
    if not spec.own_model:
        from torchvision import models

        two_headed = spec.model in ("googlenet", "inception_v3")
        return partial(
            models.get_model, spec.model, **({"aux_logits": False, "init_weights": True} if two_headed else {})
        )
    module_name, _, function = spec.model.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UserError(
            f"model: no module {module_name!r} is beside the run file, in the working directory or installed"
        ) from None
    callables: dict[str, Callable[..., Any]] = {name: value for name, value in vars(module).items() if callable(value)}
    if function not in callables:
        raise UserError(f"model: in {module_name}, {unknown('function', function, callables)}")
    return callables[function]
