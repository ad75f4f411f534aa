"""The networks for 32x32 images of Keskar et al. and Hoffer et al., as their code defines them."""

from torch import nn

from largebatch.models.convolution import Convolution
from largebatch.models.dense import as_in_early_torch, as_in_keras, dense_head
from largebatch.models.resnet import BasicBlock

DEEP_STACKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))  # filters, convolutions


def keskar_shallow(num_classes: int, channels: int) -> nn.Module:
    """Keskar's C1 and C3."""
    layers: list[nn.Module] = []
    for inputs in (channels, 64):
        layers += [Convolution(inputs, 64, 5, padding=2), nn.BatchNorm2d(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    return as_in_keras(nn.Sequential(*layers, nn.Flatten(), *dense_head(64 * 8 * 8, (384, 192), num_classes)))


def hoffer_shallow(num_classes: int, channels: int) -> nn.Module:
    """Hoffer's C1 and C3, which pool before BN, without padding."""
    layers: list[nn.Module] = []
    for inputs in (channels, 64):
        convolution = Convolution(inputs, 64, 5, padding=2, bias=False)
        layers += [convolution, nn.MaxPool2d(3, 2), nn.BatchNorm2d(64), nn.ReLU(True)]
    return as_in_early_torch(
        nn.Sequential(*layers, nn.Flatten(), *dense_head(64 * 7 * 7, (384, 192), num_classes, bias=False))
    )


def vgg(num_classes: int, channels: int) -> nn.Module:
    """Keskar's C2 and C4."""
    layers: list[nn.Module] = []
    for stack, (filters, count) in enumerate(DEEP_STACKS):
        for number in range(1, count + 1):
            layers += [Convolution(channels, filters, 3, padding=1), nn.BatchNorm2d(filters), nn.ReLU(True)]
            layers.append(nn.MaxPool2d(2) if number == count else nn.Dropout(0.4 if stack else 0.3))
            channels = filters
    return as_in_keras(nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.5), *dense_head(512, (512,), num_classes)))


def _normalised(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    convolution = Convolution(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return [convolution, nn.BatchNorm2d(outputs)]


def _block(inputs: int, outputs: int) -> nn.Module:
    stride = outputs // inputs
    residual = nn.Sequential(*_normalised(inputs, outputs, 3, stride), nn.ReLU(True), *_normalised(outputs, outputs, 3))
    return BasicBlock(residual, nn.Sequential(*(_normalised(inputs, outputs, 1, stride) if stride > 1 else [])))


def cifar_resnet(num_classes: int, channels: int, blocks: int, width: int) -> nn.Module:
    """Three stages of `blocks` blocks. Hoffer's wide network differs from his ResNet-44 only in these two numbers."""
    widths = [width * 2**stage for stage in range(3) for _ in range(blocks)]
    return nn.Sequential(
        *_normalised(channels, width, 3),
        nn.ReLU(True),
        *map(_block, [width, *widths], widths),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(widths[-1], num_classes),
    )
