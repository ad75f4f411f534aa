"""Writing a run's weights as a plain file."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from largebatch.errors import UserError
from largebatch.files import atomic_write
from largebatch.spec import RunSpec

SUFFIXES = (".pt", ".pth", ".bin", ".safetensors")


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
    if name == "mask-rcnn" or (spec.network and name.removeprefix("resnet-").isdigit()):
        changes = []
        if arguments["stride"] == "1x1":
            changes.append("swap the strides of conv1 and conv2 in layer2[0], layer3[0] and layer4[0]")
        if arguments["flavor"] == "caffe":
            changes.append("set maxpool = nn.MaxPool2d(3, 2, ceil_mode=True), and eps = 1e-4 in every BN layer")
        call = f"torchvision.models.{name.replace('-', '')}(num_classes={classes})"
        if spec.detects:
            call = (
                "torchvision.models.detection.MaskRCNN(resnet_fpn_backbone(backbone_name='resnet50', weights=None), "
                f"num_classes={classes + 1}), or FasterRCNN if its data has no masks; label 1 is the first class"
            )
        return "; then ".join([call, *changes])
    if name in ("googlenet", "inception_v3"):
        arguments = {"aux_logits": False} | arguments
    listed = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    if spec.network:
        return f"largebatch's {name} ({listed}), which torchvision does not have"
    return f"{name if spec.own_model else f'torchvision.models.{name}'}({listed})"
