"""Files of plain weights: reading other people's, and writing a run's."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from largebatch.errors import UserError
from largebatch.files import atomic_write
from largebatch.spec import RunSpec

SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")
WRAPPERS = ("module.", "_orig_mod.")  # prefixes that DDP and torch.compile add


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict, alone or under "model" or "state_dict" in a checkpoint. No code in the file is run."""
    found = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    if isinstance(found, Mapping):
        found = found.get("model", found.get("state_dict", found))
    if not (isinstance(found, Mapping) and found and all(isinstance(each, Tensor) for each in found.values())):
        raise UserError(f"{path} holds no state dict. Write one with torch.save(model.state_dict(), FILE).")
    weights = {str(name): tensor for name, tensor in found.items()}
    for prefix in WRAPPERS * 2:  # in either order
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


def _read_safetensors(path: Path) -> object:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is no safetensors file, or is damaged: {error}") from None


def _read_pickle(path: Path) -> object:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # torchvision's and timm's checkpoints hold one
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values. Write it with "
            "torch.save(model.state_dict(), FILE)."
        ) from None


def write_weights(weights: Mapping[str, Tensor], path: Path) -> None:
    if path.suffix not in SUFFIXES:
        raise UserError(f"{path}: the name should end in one of {', '.join(SUFFIXES)}")
    # Copies in the plain layout, which share no memory.
    plain = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weights.items()}
    with atomic_write(path) as file:
        if path.suffix == ".safetensors":
            from safetensors.torch import save

            file.write(save(plain))
        else:
            torch.save(plain, file)


def how_to_load(spec: RunSpec, classes: int) -> str:
    """Which network the weights belong to. Some load into torchvision's without error, and yet need changes there."""
    arguments = {"num_classes": classes} | spec.arguments
    name = spec.model
    if spec.network and name.removeprefix("resnet-").isdigit():
        changes = []
        if arguments["stride"] == "1x1":
            changes.append("swap the strides of conv1 and conv2 in layer2[0], layer3[0] and layer4[0]")
        if arguments["flavor"] == "caffe":
            changes.append("set maxpool = nn.MaxPool2d(3, 2, ceil_mode=True), and eps = 1e-4 in every BN layer")
        call = f"torchvision.models.{name.replace('-', '')}(num_classes={classes})"
        return "; then ".join([call, *changes])
    if name in ("googlenet", "inception_v3"):
        arguments = {"aux_logits": False} | arguments
    listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    if spec.network:
        return f"largebatch's {name} ({listed}), which torchvision does not have"
    return f"{name if spec.own_model else f'torchvision.models.{name}'}({listed})"
