"""ResNets. The deep ones are torchvision's, so their weights load there, with the papers' settings."""

from functools import partial

from torch import Tensor, nn

from largebatch.models.convolution import Convolution


class BasicBlock(nn.Module):
    """`residual` is a convolution, BN, ReLU, a convolution and BN. `shortcut` is empty, or a convolution and BN."""

    def __init__(self, residual: nn.Sequential, shortcut: nn.Sequential) -> None:
        super().__init__()
        self.residual, self.shortcut = residual, shortcut

    def forward(self, features: Tensor) -> Tensor:
        outputs: Tensor = self.residual(features).add_(self.shortcut(features))
        return outputs.relu_()


def resnet(depth: int, num_classes: int, stride: str, zero_gamma: bool, flavor: str) -> nn.Module:
    """`flavor` is "goyal" (arXiv 1706.02677, section 5.1) or "caffe" (NVCaffe's resnet50, used for LARS)."""
    from torchvision import models  # takes seconds, which the small networks need not pay

    caffe = flavor == "caffe"
    model = models.get_model(
        f"resnet{depth}",  # He-normal convolutions by fan-out, as in the code that Goyal et al. cite
        num_classes=num_classes,
        zero_init_residual=zero_gamma,
        norm_layer=partial(nn.BatchNorm2d, eps=1e-4 if caffe else 1e-5),
    )
    nn.init.normal_(model.fc.weight, std=0.01)
    nn.init.zeros_(model.fc.bias)
    if stride == "1x1":
        for block in (model.layer2[0], model.layer3[0], model.layer4[0]):
            block.conv1.stride, block.conv2.stride = block.conv2.stride, block.conv1.stride
    if caffe:
        model.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
        for module in model.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(module.weight, mode="fan_in")  # Caffe's "msra" filler
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            module.__class__ = Convolution
    # The same function, in which ReLU sees a quarter of the pixels.
    model.relu, model.maxpool = nn.Identity(), nn.Sequential(model.maxpool, nn.ReLU())
    assert isinstance(model, nn.Module)
    return model


def pool_to(side: int, present_side: int) -> nn.Module:
    return nn.Identity() if side == present_side else nn.AdaptiveAvgPool2d(side)


class TinyResNet(nn.Module):
    """A 4x4 stride-4 stem, one residual block and a linear head, initialised as by Goyal et al."""

    def __init__(self, num_classes: int, channels: int, image_size: int, width: int, zero_gamma: bool) -> None:
        super().__init__()
        self.stem = nn.Sequential(Convolution(channels, width, 4, 4, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
        last_norm = nn.BatchNorm2d(width)
        self.block = nn.Sequential(
            Convolution(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(True),
            Convolution(width, width, 3, padding=1, bias=False),
            last_norm,
        )
        self.pool = pool_to(7, image_size // 4)
        self.fc = nn.Linear(width * 7 * 7, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.constant_(last_norm.weight, 0.0 if zero_gamma else 1.0)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stem(images)
        return self.classify(self.block(features).add_(features).relu_())

    def classify(self, features: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.pool(features).movedim(1, -1).flatten(1))  # no copy in channels-last
        return logits
