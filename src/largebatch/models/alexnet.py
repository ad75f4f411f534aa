"""The AlexNets of You et al. (NVCaffe's bvlc_alexnet and alexnet_bn), Krizhevsky and Hoffer, and a small one."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from largebatch.models.convolution import Convolution
from largebatch.models.dense import as_in_early_torch, dense_head
from largebatch.models.resnet import pool_to

# Inputs, outputs, kernel, stride, padding, groups.
CONVOLUTIONS = {
    1: (3, 96, 11, 4, 0, 1),
    2: (96, 256, 5, 1, 2, 2),
    3: (256, 384, 3, 1, 1, 1),
    4: (384, 384, 3, 1, 1, 2),
    5: (384, 256, 3, 1, 1, 2),
}
POOLED = (1, 2, 5)


class LocalResponseNorm(nn.Module):
    """x / (offset + alpha * mean of x^2 over 5 channels)^0.75. Unlike torch's, it keeps channels-last."""

    def __init__(self, offset: float = 1) -> None:
        super().__init__()
        self.offset = offset

    def forward(self, inputs: Tensor) -> Tensor:
        channels = inputs.shape[1]
        squares = nn.functional.pad(inputs.movedim(1, -1).square(), (2, 2))
        total = sum((squares[..., start : start + channels] for start in range(1, 5)), squares[..., :channels])
        # In bf16, adding 1 would round the rest away.
        base = self.offset + 1e-4 / 5 * total.to(torch.promote_types(total.dtype, torch.float32))
        return (inputs * base.pow(-0.75).movedim(-1, 1)).to(inputs.dtype)


def _filled(layer: nn.Conv2d | nn.Linear, std: float, bias: float | None) -> nn.Module:
    nn.init.normal_(layer.weight, std=std)
    if layer.bias is not None and bias is not None:
        nn.init.constant_(layer.bias, bias)
    return layer


def alexnet(num_classes: int, dropout: float, bn_position: str | None = None, outputs: int = 0) -> nn.Module:
    """With LRN; or with plain BN at the "input" of conv2-5 (train_val2); or affine BN at each "output"."""
    num_classes = max(num_classes, outputs)
    biases: list[float | None] = [0.0, 0.1, 0.0, 0.1, 0.1, 0.0]  # conv1 to conv5, fc8
    if bn_position:
        biases = [0.01] * 6 if bn_position == "input" else [None, None, None, None, 0.1, 0.0]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (inputs, filters, kernel, stride, padding, groups) in CONVOLUTIONS.items():
        if bn_position == "input" and number > 1:
            layers[f"bn{number}"] = nn.BatchNorm2d(inputs, eps=1e-4, affine=False)
        bias = biases[number - 1]
        convolution = Convolution(inputs, filters, kernel, stride, padding, groups=groups, bias=bias is not None)
        layers[f"conv{number}"] = _filled(convolution, 0.01, bias)
        if bn_position == "output":
            layers[f"bn{number}"] = nn.BatchNorm2d(filters, eps=1e-4)
        layers[f"relu{number}"] = nn.ReLU(True)
        if bn_position is None and number <= 2:
            layers[f"norm{number}"] = LocalResponseNorm()
        if number in POOLED:
            layers[f"pool{number}"] = nn.MaxPool2d(3, 2, ceil_mode=True)
    return nn.Sequential(layers | _dense_layers(num_classes, dropout, biases[5]))


def _dense_layers(num_classes: int, dropout: float, last_bias: float | None) -> OrderedDict[str, nn.Module]:
    layers: OrderedDict[str, nn.Module] = OrderedDict(flatten=nn.Flatten())
    for number, inputs in ((6, 256 * 6 * 6), (7, 4096)):
        layers[f"fc{number}"] = _filled(nn.Linear(inputs, 4096), 0.005, 0.1)
        layers[f"relu{number}"] = nn.ReLU(True)
        layers[f"drop{number}"] = nn.Dropout(dropout)
    layers["fc8"] = _filled(nn.Linear(4096, num_classes), 0.01, last_bias)
    return layers


def tiny_alexnet(num_classes: int, channels: int, image_size: int, norm: str, dropout: float) -> nn.Module:
    """Two convolutions and two dense layers, with LRN or BN between the convolutions."""
    return nn.Sequential(
        OrderedDict(
            conv1=_filled(Convolution(channels, 16, 4, 4), 0.1, 0.1),
            relu1=nn.ReLU(True),
            norm1=LocalResponseNorm() if norm == "lrn" else nn.BatchNorm2d(16, eps=1e-4, affine=False),
            conv2=_filled(Convolution(16, 32, 3, padding=1), 0.05, 0.1),
            relu2=nn.ReLU(True),
            fit=pool_to(7, image_size // 4),
            pool2=nn.MaxPool2d(3, 2),
            flatten=nn.Flatten(),
            fc3=_filled(nn.Linear(32 * 3 * 3, 128), 0.05, 0.1),
            relu3=nn.ReLU(True),
            drop3=nn.Dropout(dropout),
            fc4=_filled(nn.Linear(128, num_classes), 0.05, 0.01),
        )
    )


def one_tower_alexnet(num_classes: int) -> nn.Module:
    """The filters of arXiv 1404.5997. All else is as in cuda-convnet2's layers-imagenet-1gpu.cfg."""
    return nn.Sequential(
        *(_filled(Convolution(3, 64, 11, 4, 2), 0.01, 0), LocalResponseNorm(2), nn.MaxPool2d(3, 2), nn.ReLU(True)),
        *(_filled(Convolution(64, 192, 5, 1, 2), 0.01, 1), nn.ReLU(True), LocalResponseNorm(2), nn.MaxPool2d(3, 2)),
        *(_filled(Convolution(192, 384, 3, 1, 1), 0.03, 0), nn.ReLU(True)),
        *(_filled(Convolution(384, 384, 3, 1, 1), 0.03, 1), nn.ReLU(True)),
        *(_filled(Convolution(384, 256, 3, 1, 1), 0.03, 1), nn.MaxPool2d(3, 2), nn.ReLU(True), nn.Flatten()),
        *(_filled(nn.Linear(256 * 6 * 6, 4096), 0.01, 1), nn.ReLU(True), nn.Dropout(0.5)),
        *(_filled(nn.Linear(4096, 4096), 0.01, 1), nn.ReLU(True), nn.Dropout(0.5)),
        _filled(nn.Linear(4096, num_classes), 0.01, -7),  # each logistic output starts near 1 / 1000
    )


def hoffer_alexnet(num_classes: int) -> nn.Module:
    """With BN in every hidden layer, in the order of Hoffer's code."""
    layers = nn.Sequential(
        *(Convolution(3, 64, 11, 4, 2, bias=False), nn.MaxPool2d(3, 2), nn.BatchNorm2d(64), nn.ReLU(True)),
        *(Convolution(64, 192, 5, 1, 2, bias=False), nn.MaxPool2d(3, 2), nn.ReLU(True), nn.BatchNorm2d(192)),
        *(Convolution(192, 384, 3, 1, 1, bias=False), nn.ReLU(True), nn.BatchNorm2d(384)),
        *(Convolution(384, 256, 3, 1, 1, bias=False), nn.ReLU(True), nn.BatchNorm2d(256)),
        *(Convolution(256, 256, 3, 1, 1, bias=False), nn.MaxPool2d(3, 2), nn.ReLU(True), nn.BatchNorm2d(256)),
        nn.Flatten(),
        *dense_head(256 * 6 * 6, (4096, 4096), num_classes, bias=False),
    )
    return as_in_early_torch(layers)


class Towers(nn.ModuleList):
    """Stacks of layers side by side. Each sees the whole input, and none sees another's activations."""

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([tower(inputs) for tower in self], 1)


def two_tower_alexnet(num_classes: int, dropout: float) -> nn.Module:
    """Caffe's AlexNet with the division of 2012: each tower has half of the filters, and an LRN of its own."""

    def tower(numbers: range) -> nn.Module:
        layers: list[nn.Module] = []
        for number in numbers:
            inputs, filters, kernel, stride, padding, groups = CONVOLUTIONS[number]
            convolution = Convolution(inputs // groups, filters // 2, kernel, stride, padding)
            layers += [_filled(convolution, 0.01, 0.0 if number in (1, 3) else 0.1), nn.ReLU(True)]
            layers += [LocalResponseNorm()] * (number <= 2) + [nn.MaxPool2d(3, 2, ceil_mode=True)] * (number in POOLED)
        return nn.Sequential(*layers)

    stages = [Towers([tower(numbers), tower(numbers)]) for numbers in (range(1, 3), range(3, 6))]
    return nn.Sequential(*stages, *_dense_layers(num_classes, dropout, 0.0).values())
