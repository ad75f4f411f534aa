"""Names and sizes of the built-in parts, known without importing torch."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from largebatch.settings import Settings

# Raise a component's number when a fix changes its results. Runs that use it get new ids, and tables
# mark the older ones as superseded. `RunSpec.components` gives the names; all others are at 1.
REVISIONS: dict[str, int] = {
    "own-model": 2,  # frozen parts, norm layers, sliced parameters and repeated BN calls are as in plain PyTorch
    "adversarial-ties": 2,  # in float64, rounding no longer decides a tie in max-pooling
}

CAFFE_CANVAS = 256  # the side to which "fixed-crop" first resizes every image
BACKBONE_ARGUMENTS = ("width", "stride", "flavor")  # those that a detector shares with its parent
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class Arguments(Settings):
    """A built-in network's `model_args`."""

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        """From the footprint with the default arguments, to that with these."""
        return usual


class ResNetArgs(Arguments):
    stride: Literal["3x3", "1x1"] = "3x3"
    zero_gamma: bool = True
    flavor: Literal["goyal", "caffe"] = "goyal"


class TinyResNetArgs(Arguments):
    width: int = Field(16, ge=1, le=1024)
    zero_gamma: bool = True

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        return usual.widened(self.width / 16)


class AlexNetArgs(Arguments):
    dropout: float = Field(0.5, ge=0, lt=1)


class AlexNetBNArgs(AlexNetArgs):
    bn_position: Literal["input", "output"] = "input"
    outputs: int | None = Field(None, ge=1, le=100_000)  # at least this many, however few classes the data has

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        further_weights = 4097 * max(0, (self.outputs or 0) - 1000)
        activations = usual.activations * 6 // 5 if self.bn_position == "output" else usual.activations
        return Footprint(usual.parameters + further_weights, activations, usual.flops + 6 * further_weights)


class TinyAlexNetArgs(Arguments):
    norm: Literal["lrn", "bn"] = "bn"
    dropout: float = Field(0.25, ge=0, lt=1)

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        return replace(usual, activations=usual.activations + 2 * image_size**2 * (self.norm == "lrn"))


class DetectorArgs(Arguments):
    max_size: int = Field(ge=32, le=8192)  # of the longer edge; the spec fills in 5/3 of the image size
    frozen_stages: int = Field(2, ge=0, le=5)  # the stem is the first
    proposals: int = Field(2000, ge=1, le=100_000)  # per image, in training
    rois: int = Field(512, ge=4, le=100_000)  # of those, how many the heads learn from
    test_proposals: int = Field(1000, ge=1, le=100_000)
    detections: int = Field(100, ge=1, le=10_000)

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        area = self.max_size / (image_size * 5 // 3)
        return replace(usual, activations=round(usual.activations * area), flops=round(usual.flops * area))


class MaskRCNNArgs(DetectorArgs):
    stride: Literal["3x3", "1x1"] = "3x3"
    flavor: Literal["goyal", "caffe"] = "goyal"

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        """Counted from the layers' shapes. Frozen stages beyond the usual two only leave room to spare."""
        sized = super().resize(usual, image_size)
        per_pixel = sum((40, 130)[self.frozen_stages :])  # of the stem and the first stage, where they train
        further = per_pixel * image_size * self.max_size + 160_000 * max(0, self.rois - 512)
        return replace(sized, activations=sized.activations + further)


class TinyMaskRCNNArgs(DetectorArgs):
    width: int = Field(16, ge=1, le=1024)
    frozen_stages: int = Field(0, ge=0, le=2)
    proposals: int = Field(64, ge=1, le=100_000)
    rois: int = Field(32, ge=4, le=100_000)
    test_proposals: int = Field(32, ge=1, le=100_000)
    detections: int = Field(10, ge=1, le=10_000)

    def resize(self, usual: "Footprint", image_size: int) -> "Footprint":
        return super().resize(usual, image_size).widened(self.width / 16)


@dataclass(frozen=True)
class Footprint:
    """What a network holds in memory while it trains, counted in numbers, and what it computes."""

    parameters: int
    activations: int  # kept for the backward pass, per image
    flops: int  # forward and backward, per image

    def forward_only(self) -> "Footprint":
        """Without a backward pass, a layer's inputs are freed as it ends. The widest holds well under half."""
        return replace(self, activations=self.activations // 2 + 1)

    def widened(self, factor: float) -> "Footprint":
        """A tiny ResNet with `factor` times the channels. Its block's share grows with the square of that."""

        def grown(count: int, inner: float) -> int:
            return round(count * factor * (1 + inner * (factor - 1)))

        activations = round(self.activations * (1 + 6 * factor) / 7)  # a seventh is the image itself
        return Footprint(grown(self.parameters, 0.36), activations, grown(self.flops, 0.92))

    def bytes_needed(self, images: int, activation_bytes: int) -> int:
        # Weights, gradients, two optimizer buffers and a spare; a third more activations as workspace.
        return 5 * self.parameters * max(4, activation_bytes) + images * self.activations * activation_bytes * 4 // 3


@dataclass(frozen=True)
class Network:
    args: type[Arguments]
    parameters: int  # with the default arguments, for the data of its tables
    activations_per_pixel: int
    flops_per_pixel: int
    image_sizes: range = range(8, 4097)
    std: tuple[float, ...] | None = None  # the input scale for which a fixed initialisation is meant
    single_values_up_to: int = 0  # the image size up to which some BN layer sees one value per image
    backbones: tuple[str, ...] = ()  # of a detector: the classifiers whose weights it can start from
    image_size: int = 0  # a detector's default shorter edge

    def footprint(self, image_size: int, arguments: Mapping[str, Any] | None = None) -> Footprint:
        pixels = 1 if self.image_sizes == ANY_SIZE else image_size**2
        usual = Footprint(self.parameters, self.activations_per_pixel * pixels, self.flops_per_pixel * pixels)
        return self.args.model_validate(arguments).resize(usual, image_size) if arguments else usual


ALEXNET_SIZES = range(224, 228)  # its dense layers fit no others
CIFAR_SIZE = range(32, 33)
ANY_SIZE = range(1, 4097)  # of the dense networks, whose counts are per image
NETWORKS = {
    "resnet-50": Network(ResNetArgs, 25_557_032, 428, 484_000, single_values_up_to=32),
    "resnet-101": Network(ResNetArgs, 44_549_160, 633, 928_000, single_values_up_to=32),
    "resnet-152": Network(ResNetArgs, 60_192_808, 885, 1_372_000, single_values_up_to=32),
    "alexnet-caffe": Network(AlexNetArgs, 60_965_224, 51, 80_000, ALEXNET_SIZES, (1 / 255,)),
    "alexnet-bn": Network(AlexNetBNArgs, 60_965_224, 30, 80_000, ALEXNET_SIZES, (256 / 255,)),
    "alexnet-two-tower": Network(AlexNetArgs, 60_965_224, 51, 80_000, ALEXNET_SIZES, (1 / 255,)),
    "alexnet-one-tower": Network(Arguments, 61_838_248, 38, 98_000, ALEXNET_SIZES, (1 / 255,)),
    "hoffer-alexnet": Network(Arguments, 61_110_184, 22, 83_500, ALEXNET_SIZES, single_values_up_to=4096),
    "hoffer-f1": Network(Arguments, 1_462_794, 9_320, 8_730_000, ANY_SIZE, single_values_up_to=4096),
    "hoffer-c1": Network(Arguments, 1_388_490, 156, 171_000, CIFAR_SIZE, single_values_up_to=4096),
    "keskar-f1": Network(Arguments, 1_462_794, 9_320, 8_730_000, ANY_SIZE, single_values_up_to=4096),
    "keskar-f2": Network(Arguments, 2_780_085, 12_300, 16_600_000, ANY_SIZE, single_values_up_to=4096),
    "keskar-c1": Network(Arguments, 1_757_834, 226, 192_000, CIFAR_SIZE, single_values_up_to=4096),
    "vgg-cifar": Network(Arguments, 14_991_946, 939, 1_840_000, CIFAR_SIZE, single_values_up_to=4096),
    "resnet-44": Network(Arguments, 661_338, 833, 571_000),
    "wrn-16-4": Network(Arguments, 2_777_674, 1_080, 2_470_000),
    "dense-tiny": Network(Arguments, 55_306, 1_210, 329_000, ANY_SIZE, single_values_up_to=4096),
    "resnet-tiny": Network(TinyResNetArgs, 12_810, 7, 1850),
    "alexnet-tiny": Network(TinyAlexNetArgs, 40_000, 7, 2100),
    # A detector's counts are per square of the shorter edge, for the longest image.
    "mask-rcnn": Network(
        MaskRCNNArgs, 44_347_000, 900, 2_300_000, range(32, 4097), backbones=("resnet-50", "resnet50"), image_size=800
    ),
    "mask-rcnn-tiny": Network(
        TinyMaskRCNNArgs, 135_000, 40, 19_000, range(32, 4097), backbones=("resnet-tiny",), image_size=64
    ),
}

_TORCHVISION_FAMILIES = {
    "alexnet": [""],
    "convnext_": ["tiny", "small", "base", "large"],
    "densenet": ["121", "161", "169", "201"],
    "efficientnet_": [*(f"b{size}" for size in range(8)), "v2_s", "v2_m", "v2_l"],
    "googlenet": [""],
    "inception_v3": [""],
    "maxvit_t": [""],
    "mnasnet": ["0_5", "0_75", "1_0", "1_3"],
    "mobilenet_": ["v2", "v3_small", "v3_large"],
    "regnet_x_": ["400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf"],
    "regnet_y_": ["400mf", "800mf", "1_6gf", "3_2gf", "8gf", "16gf", "32gf", "128gf"],
    "resnet": ["18", "34", "50", "101", "152"],
    "resnext": ["50_32x4d", "101_32x8d", "101_64x4d"],
    "shufflenet_v2_x": ["0_5", "1_0", "1_5", "2_0"],
    "squeezenet1_": ["0", "1"],
    "swin_": ["t", "s", "b", "v2_t", "v2_s", "v2_b"],
    "vgg": ["11", "13", "16", "19", "11_bn", "13_bn", "16_bn", "19_bn"],
    "vit_": ["b_16", "b_32", "l_16", "l_32", "h_14"],
    "wide_resnet": ["50_2", "101_2"],
}
TORCHVISION_MODELS = [family + size for family, sizes in _TORCHVISION_FAMILIES.items() for size in sizes]


@dataclass(frozen=True)
class DataSet:
    """A data set as published, and the transform that a run on it gets by default."""

    counts: tuple[int, int, int] | None = None  # training images, validation images, classes
    augmentation: Literal["none", "pad-crop", "resized-crop"] = "resized-crop"
    image_size: int = 224
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    embedded: Path | None = None
    scored_on_val_classes: bool = False  # predictions are chosen among the classes of the validation split


DATA_SETS = {
    "imagenet": DataSet((1_281_167, 50_000, 1000)),
    # Its class list is unpublished and its size known only roughly, so no pack counts as the papers' data.
    "imagenet-5k": DataSet((6_800_000, 50_000, 5000), scored_on_val_classes=True),
    "mnist": DataSet((60_000, 10_000, 10), "none", 28, (0.1307,), (0.3081,)),
    "fashion-mnist": DataSet((60_000, 10_000, 10), "none", 28, (0.286,), (0.353,)),
    "cifar10": DataSet((50_000, 10_000, 10), "pad-crop", 32, (0.4914, 0.4822, 0.4465), (0.247, 0.2435, 0.2616)),
    "cifar100": DataSet((50_000, 10_000, 100), "pad-crop", 32, (0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
    # Frames of 360 features each, which the user computes: the corpus is licensed.
    "timit": DataSet((721_329, 310_621, 1973), "none", 1, (0.0,), (1.0,)),
    "fashion-sample": DataSet(
        (16_384, 4096, 10), "none", 28, (0.286,), (0.353,), Path(__file__).parent / "data" / "fashion-sample"
    ),
    # train2017, which is trainval35k, without its 1,021 images that have no object; val2017, which is minival.
    "coco": DataSet((117_266, 5000, 80)),
    "fashion-scenes": DataSet(
        (512, 128, 10), mean=(0.286,), std=(0.353,), embedded=Path(__file__).parent / "data" / "fashion-scenes"
    ),
}
