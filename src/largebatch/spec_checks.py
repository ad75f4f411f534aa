"""The rules that join several fields of a spec. Each raises a ValueError that names a valid choice."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING

from pydantic import ValidationError

from largebatch.catalogue import BACKBONE_ARGUMENTS, CAFFE_CANVAS
from largebatch.measures import Interpolation
from largebatch.settings import describe

if TYPE_CHECKING:
    from largebatch.spec import RunSpec

TRAINING_ONLY = ("sync", "dense_batch", "conservative", "adversarial", "noise_every")
CLASSIFIERS_ONLY = ("measure", "timing", "dense_batch", "adversarial", "noise_every", "mean_image")


def check(spec: "RunSpec") -> None:
    _check_task(spec)
    _check_groups(spec)
    _check_transform(spec)
    _check_durations(spec)
    try:
        arguments = spec.arguments
    except ValidationError as error:
        raise ValueError("; ".join(f"model_args: {problem}" for problem in describe(error))) from None
    if "num_classes" in arguments:
        raise ValueError("model_args: num_classes comes from the data; remove it")
    for parent in spec.parents:
        _check_parent(spec, parent)
    _check_measure(spec)
    _check_sync(spec)
    _check_timing(spec)


def _check_timing(spec: "RunSpec") -> None:
    if spec.timing is None:
        return
    ranks, groups = spec.timing.ranks, spec.parallel_groups
    if spec.parent or spec.noise_every:
        raise ValueError(f"{'parent' if spec.parent else 'noise_every'} has no effect on a timing; remove it")
    if spec.workers not in (None, ranks):
        raise ValueError(f"timing.ranks = {ranks} must be the {spec.workers} workers of sync")
    if ranks > groups:
        raise ValueError(f"timing.ranks = {ranks}: each rank needs a BN group, so use 1 to {groups}")


def _check_sync(spec: "RunSpec") -> None:
    if spec.workers and spec.groups % spec.workers:
        raise ValueError(
            f"sync: {spec.workers} workers need equal shares of whole BN groups, so batch must be a multiple "
            f"of {spec.workers * spec.group}"
        )
    others = ["dense_batch", "conservative", *["noise_every"] * bool(spec.workers)]
    if spec.sync and (clashing := [name for name in others if getattr(spec, name)]):
        raise ValueError(f'{clashing[0]} cannot be combined with sync "{spec.sync.name}"')


def _check_measure(spec: "RunSpec") -> None:
    if isinstance(spec.measure, Interpolation) != bool(spec.other_parent):
        raise ValueError('other_parent and a measure with name = "interpolation" need each other')
    if spec.measure is None:
        return
    if spec.parent is None:
        raise ValueError("measure needs a parent, whose final weights it measures")
    for name in ("data", "image_size", "mean", "std") if spec.other_parent else ():
        first, second = ((asdict(each.transform) | {"data": each.data})[name] for each in spec.parents)
        if first != second:
            raise ValueError(f"other_parent: its {name} is {second!r}, and the parent's is {first!r}")
    if spec.precision == "mixed":
        raise ValueError('a measure needs precision = "float32" or "float64"')
    if unused := [name for name in TRAINING_ONLY if getattr(spec, name)]:
        raise ValueError(f"{unused[0]} has no effect on a measure; remove it")


def _check_parent(spec: "RunSpec", parent: "RunSpec") -> None:
    if parent.measure or parent.timing:
        kind = "measure" if parent.measure else "timing"
        raise ValueError(f"parent: it is a {kind}, which leaves no weights; name a run that trains")
    backbones = spec.network.backbones if spec.network else ()
    if backbones and parent.model not in (spec.model, *backbones):
        raise ValueError(f"parent: its model is {parent.model!r}, and {spec.model} starts from {backbones[0]!r}")
    if not backbones and parent.model != spec.model:
        raise ValueError(f"parent: its model is {parent.model!r}, so model must be the same")
    if backbones and parent.mean_image:
        raise ValueError("parent: it subtracts a mean image, which fits no other size of image")
    deciding = BACKBONE_ARGUMENTS if backbones else ("width", "norm", "bn_position", "outputs")  # the weights' shapes
    for name in deciding if parent.network else ():
        if (theirs := parent.arguments.get(name)) != spec.arguments.get(name):
            raise ValueError(f"parent: its {name} is {theirs!r}, so model_args.{name} must be the same")


def _check_groups(spec: "RunSpec") -> None:
    batch, group = spec.batch, spec.group
    if group == 1 and spec.network and spec.transform.image_size <= spec.network.single_values_up_to:
        raise ValueError(f"ghost_batch = 1 leaves a BN layer of {spec.model} one value to normalise; use 2")
    if batch % group:
        small = [size for size in range(1, math.isqrt(batch) + 1) if batch % size == 0]
        divisor = min([*small, *(batch // size for size in small)], key=lambda size: abs(size - group))
        raise ValueError(
            f"ghost_batch = {group} does not divide batch = {batch}; the nearest valid choices are "
            f"ghost_batch = {divisor} or batch = {max(1, round(batch / group)) * group}"
        )

    if spec.dense_batch and (batch % spec.dense_batch or spec.dense_batch % group):
        raise ValueError(
            f"dense_batch = {spec.dense_batch} must divide batch = {batch}, and be a multiple of ghost_batch = {group}"
        )
    if spec.dense_batch and spec.conservative:
        raise ValueError("dense_batch and [conservative] cannot be combined")


def _check_transform(spec: "RunSpec") -> None:
    transform = spec.transform
    for name, values in (("mean", spec.mean), ("std", spec.std)):
        if values is not None and len(values) not in (1, 3):
            raise ValueError(f"{name} takes 1 or 3 numbers, not {len(values)}")
    if (spec.padding is not None or spec.fill) and transform.augmentation != "pad-crop":
        raise ValueError(f'{"fill" if spec.fill else "padding"} needs augmentation = "pad-crop"')
    if transform.canvas and (transform.augmentation != "fixed-crop" or spec.mean_image):
        raise ValueError('canvas = "centre" needs augmentation = "fixed-crop", and no mean_image')
    if spec.mean_image and (transform.augmentation != "fixed-crop" or spec.mean):
        raise ValueError('mean_image needs augmentation = "fixed-crop", and no mean')
    sizes = spec.network.image_sizes if spec.network else range(1, 4097)
    if transform.augmentation == "fixed-crop":
        sizes = range(sizes.start, min(sizes.stop, CAFFE_CANVAS + 1))
    if transform.image_size not in sizes:
        raise ValueError(
            f"image_size = {transform.image_size}: {spec.model} with augmentation "
            f"{transform.augmentation!r} takes {sizes[0]} to {sizes[-1]}"
        )


def _check_durations(spec: "RunSpec") -> None:
    rates = spec.rates
    warmup = rates.warmup_epochs or 0
    if warmup > spec.epochs:
        raise ValueError(f"schedule.warmup_epochs = {warmup:g} must be at most epochs = {spec.epochs}")
    for milestone in rates.milestones or ():
        if not warmup <= milestone < spec.epochs:
            raise ValueError(
                f"schedule.milestones: {milestone:g} must be at least {warmup:g}, when the warm-up ends, "
                f"and below epochs = {spec.epochs}"
            )


def _check_task(spec: "RunSpec") -> None:
    if not spec.detects:
        if spec.backbone or spec.augmentation == "flip":
            what = "backbone" if spec.backbone else 'augmentation = "flip"'
            raise ValueError(f'{what} is for a detector, such as model = "mask-rcnn"')
        return
    defaults = {"loss": "softmax", "interpolation": "bilinear", "bn_update": "per-step"}
    unused = [name for name in CLASSIFIERS_ONLY if getattr(spec, name)]
    if unused := unused + [name for name, default in defaults.items() if getattr(spec, name) != default]:
        raise ValueError(f"{unused[0]} is for classifiers, and {spec.model} is a detector")
    if spec.augmentation not in (None, "flip", "none"):
        raise ValueError(f'augmentation: {spec.model} takes "flip" or "none"')
    if spec.backbone and spec.parent:
        raise ValueError("backbone and parent both give the starting weights; remove one")
    if spec.model == "mask-rcnn" and not (spec.backbone or spec.parent):
        raise ValueError(
            'mask-rcnn has frozen BN, so it needs a trained ResNet-50: add parent = "RUN.toml", or backbone = "FILE" '
            "for a file of weights"
        )
