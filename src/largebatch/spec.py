"""A run's spec: all that changes the experiment, and the hash that names it."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from largebatch import catalogue, methods
from largebatch.catalogue import CAFFE_CANVAS as CAFFE_CANVAS
from largebatch.errors import unknown
from largebatch.measures import MEASURES, Interpolation, Measure, Score, Sharpness, Timing
from largebatch.recipe import LARS, OPTIMIZERS, SGD, Adam, Conservative, Rates, Schedule, Section
from largebatch.spec_checks import TRAINING_ONLY, check

PACK_BY_PATH = "pack"  # the data name of a run file that gives a path, since ids hold no paths

Augmentation = Literal["none", "pad-crop", "resized-crop", "fixed-crop", "affine", "flip"]


def _tag(value: Any) -> str | None:
    name = value.get("name", "sgd") if isinstance(value, Mapping) else getattr(value, "name", None)
    return f"<{name}>" if name else None


Optimizer = Annotated[
    Annotated[SGD, Tag("<sgd>")] | Annotated[LARS, Tag("<lars>")] | Annotated[Adam, Tag("<adam>")],
    Discriminator(_tag),
]
TaggedMeasure = Annotated[
    Annotated[Score, Tag("<score>")]
    | Annotated[Sharpness, Tag("<sharpness>")]
    | Annotated[Interpolation, Tag("<interpolation>")],
    Discriminator(_tag),
]
PARENT_FIELDS = ("parent", "other_parent")
TaggedMethod = Annotated[
    Annotated[methods.Compression, Tag("<16-bit>")]
    | Annotated[methods.OneBit, Tag("<1-bit>")]
    | Annotated[methods.ParameterAveraging, Tag("<parameter-averaging>")]
    | Annotated[methods.ModelAveraging, Tag("<model-averaging>")]
    | Annotated[methods.BlockMomentum, Tag("<block-momentum>")]
    | Annotated[methods.Server, Tag("<parameter-server>")]
    | Annotated[methods.AsynchronousServer, Tag("<asynchronous>")],
    Discriminator(_tag),
]


@dataclass(frozen=True)
class Transform:
    """How stored images become the network's input, with every default filled in."""

    augmentation: Augmentation
    image_size: int
    padding: int
    interpolation: str
    mean: tuple[float, ...] | None  # None stands for the training set's mean image
    std: tuple[float, ...]
    fill: int | None = None  # of the padding, if it is not black
    canvas: Literal["centre"] | None = None  # "fixed-crop" keeps the central square, and does not squash
    whole: Literal[True] | None = None  # for detection: nothing is cropped, and `image_size` is the shorter edge


class RunSpec(Section):
    model: str
    model_args: dict[str, JsonValue] = Field(default_factory=dict)
    revision: int = Field(1, ge=1)
    data: str = Field(min_length=1)
    batch: int = Field(ge=1, le=1 << 24)
    ghost_batch: int | None = Field(None, ge=1)
    bn_update: Literal["per-step", "per-group"] = "per-step"
    epochs: int = Field(ge=1, le=1_000_000)
    seed: int = Field(0, ge=0, lt=1 << 32)
    precision: Literal["mixed", "float32", "float64"] = "mixed"
    # The transform's defaults follow the data.
    augmentation: Augmentation | None = None
    image_size: int | None = Field(None, ge=1, le=4096)
    padding: int | None = Field(None, ge=0, le=4096)
    fill: int = Field(0, ge=0, le=255)
    canvas: Literal["squash", "centre"] = "squash"
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    # Of pixels scaled to 0..1.
    mean: tuple[Annotated[float, Field(ge=0, le=1)], ...] | None = None
    std: tuple[Annotated[float, Field(gt=0, le=2)], ...] | None = None
    mean_image: bool = False
    # Use only this many images, evenly spaced through the split.
    train_images: int | None = Field(None, ge=1)
    val_images: int | None = Field(None, ge=1)
    optimizer: Optimizer
    schedule: Schedule = Field(default_factory=Schedule)
    loss: Literal["softmax", "logistic"] = "softmax"
    sync: TaggedMethod | None = None
    dense_batch: int | None = Field(None, ge=1)  # the dense layers are updated after this many images
    conservative: Conservative | None = None
    adversarial: float | None = Field(None, gt=0, le=1)  # how far each pixel of 0..1 is moved
    noise_every: int | None = Field(None, ge=1)  # steps between samples of the gradient noise
    parent: "RunSpec | None" = None  # the run whose final weights this one starts from, or measures
    backbone: str | None = Field(None, pattern=r"^sha256:[0-9a-f]{16}$")  # a detector's outside weights, by digest
    other_parent: "RunSpec | None" = None  # where an interpolation leads
    measure: TaggedMeasure | None = None
    timing: Timing | None = None

    @field_validator("model")
    @classmethod
    def _check_model(cls, model: str) -> str:
        if ":" in model or "." in model:
            if not re.fullmatch(r"[^\W\d]\w*(\.\w+)*(?<!\.py):\w+", model):
                raise ValueError(f'{model!r} should be "module:function", such as "my_net:build" for my_net.py')
        elif model not in (names := [*catalogue.NETWORKS, *catalogue.TORCHVISION_MODELS]):
            raise ValueError(unknown("model", model, names))
        return model

    @field_validator("optimizer", mode="before")
    @classmethod
    def _check_optimizer_name(cls, section: Any) -> Any:
        if isinstance(section, Mapping) and str(section.get("name", "sgd")) not in OPTIMIZERS:
            raise ValueError(unknown("name", section["name"], OPTIMIZERS))
        return section

    @field_validator("measure", "sync", mode="before")
    @classmethod
    def _check_name(cls, section: Any, info: ValidationInfo) -> Any:
        names = list(MEASURES if info.field_name == "measure" else methods.METHODS)
        if isinstance(section, Mapping) and str(section.get("name")) not in names:
            raise ValueError(
                unknown("name", section["name"], names) if "name" in section else f"needs a name: {', '.join(names)}"
            )
        return section

    @model_validator(mode="after")
    def _check(self) -> Self:
        check(self)
        return self

    @property
    def group(self) -> int:
        """The number of images over which BN normalises, and the unit dealt to ranks. A detector's BN is frozen,
        and its group is the images that are padded together."""
        return self.ghost_batch or min(2 if self.detects else 32, self.batch)

    @property
    def groups(self) -> int:
        return self.batch // self.group

    @property
    def parallel_groups(self) -> int:
        """The groups between two updates, and so the most ranks that can share the run."""
        return 1 if self.measure else (self.dense_batch or self.batch) // self.group

    @property
    def workers(self) -> int | None:
        """The number of ranks, where the experiment fixes it."""
        return self.sync.workers if self.sync else None

    @property
    def sums_gradients(self) -> bool:
        """Whether DDP combines the ranks."""
        return self.sync is None or isinstance(self.sync, methods.Compression)

    @property
    def parents(self) -> list["RunSpec"]:
        return [parent for parent in (self.parent, self.other_parent) if parent]

    @property
    def trained(self) -> "RunSpec":
        """The run that trains: this one, or the one that it measures."""
        return self.parents[0] if self.measure else self

    def replace(self, **changes: Any) -> Self:
        """`model_args` too changes only the arguments that it names, unless it is empty or the model changes."""
        if changes.get("model_args") and changes.get("model", self.model) == self.model:
            changes["model_args"] = _merged(self.model_args, changes["model_args"])
        return super().replace(**changes)

    def measured(self, measure: Measure, group: int | None = None, other: "RunSpec | None" = None) -> "RunSpec":
        """The run that measures this one's final weights, with BN over `group` images or else as in training."""
        return self.replace(
            parent=self,
            other_parent=other,
            measure=measure,
            batch=group or self.batch,
            ghost_batch=group or self.group,
            epochs=1,
            schedule=Schedule(),
            precision="float64" if self.precision == "float64" else "float32",
            **dict.fromkeys(TRAINING_ONLY),
        )

    def timed(self, ranks: int, **settings: Any) -> "RunSpec":
        """The run that times this one's steps. `settings` are those of `Timing`."""
        return self.replace(timing=Timing.parse({"ranks": ranks, **settings}), parent=None, noise_every=None)

    @property
    def network(self) -> catalogue.Network | None:
        return catalogue.NETWORKS.get(self.model)

    @property
    def detects(self) -> bool:
        return bool(self.network and self.network.backbones)

    @property
    def transfers(self) -> bool:
        """Whether it is a detector whose parent is a classifier, which gives it only its backbone."""
        return bool(self.detects and self.parent and not self.parent.detects)

    @property
    def data_set(self) -> catalogue.DataSet:
        return catalogue.DATA_SETS.get(self.data, catalogue.DataSet())

    @property
    def own_model(self) -> bool:
        return ":" in self.model

    @property
    def settles_ties(self) -> bool:
        """Whether ties in max-pooling are kept from rounding, as the gradient of an image needs. See `pool_ties`."""
        return bool(self.adversarial) and self.precision == "float64"

    @property
    def arguments(self) -> dict[str, Any]:
        """The model's arguments, with the defaults of a built-in network filled in."""
        if self.network is None:
            return dict(self.model_args)
        defaults: dict[str, Any] = {}
        if self.detects:
            theirs = self.parent.arguments if self.parent and self.parent.network else {}
            fields = self.network.args.model_fields
            defaults = {
                name: theirs[name] for name in catalogue.BACKBONE_ARGUMENTS if name in theirs and name in fields
            }
            defaults["max_size"] = self.transform.image_size * 5 // 3
        if "zero_gamma" in self.network.args.model_fields and isinstance(self.optimizer, LARS):
            # Under LARS a tensor grows only in proportion to its own norm, so it must not start at zero.
            defaults["zero_gamma"] = not self.optimizer.adapts("norm")
        return self.network.args.model_validate(defaults | self.model_args).model_dump(exclude_none=True)

    @property
    def footprint(self) -> catalogue.Footprint | None:
        """None for an outside model, which has to be tried."""
        return self.network.footprint(self.transform.image_size, self.arguments) if self.network else None

    @property
    def rates(self) -> Rates:
        return self.schedule.resolve(self.optimizer.lr, self.batch)

    @property
    def dense_rates(self) -> Rates | None:
        """The dense layers' rate follows their own batch, if they have one."""
        own_batch = self.dense_batch if self.dense_batch != self.batch else None
        return self.schedule.resolve(self.optimizer.lr, own_batch) if own_batch else None

    @property
    def transform(self) -> Transform:
        return self.transform_for(self.data_set)

    def transform_for(self, data: catalogue.DataSet) -> Transform:
        if self.network and self.detects:
            seen = self.parent.transform if self.parent else data  # a backbone expects the input that it learnt from
            side = self.image_size or self.network.image_size
            mean, std = self.mean or seen.mean, self.std or seen.std
            return Transform(self.augmentation or "flip", side, 0, self.interpolation, mean, std, whole=True)
        augmentation = self.augmentation or data.augmentation
        size = 224 if augmentation in ("resized-crop", "fixed-crop") else data.image_size
        if self.network and self.network.image_sizes == catalogue.ALEXNET_SIZES:
            size = 227
        if self.network and self.network.image_sizes == catalogue.CIFAR_SIZE:
            size = 32
        return Transform(
            augmentation,
            self.image_size or size,
            (4 if self.padding is None else self.padding) if augmentation == "pad-crop" else 0,
            self.interpolation,
            None if self.mean_image else self.mean or data.mean,
            self.std or (self.network and self.network.std) or data.std,
            self.fill or None,
            "centre" if self.canvas == "centre" else None,
        )

    @property
    def components(self) -> list[str]:
        """The keys of `catalogue.REVISIONS` that bear on this run."""
        transform = self.transform.augmentation
        parts = ["training", f"model:{self.model}", f"optimizer:{self.optimizer.name}", f"transform:{transform}"]
        parts += ["own-model"] * self.own_model + ["adversarial-ties"] * self.settles_ties
        sections = {"measure": self.measure, "sync": self.sync}
        return parts + [f"{kind}:{section.name}" for kind, section in sections.items() if section]

    def resolved(self) -> dict[str, Any]:
        """What the hash covers. None is left out, so a field added later must be None when it is unused."""
        dense = self.dense_rates
        plain = {"model", "revision", "data", "batch", "bn_update", "epochs", "seed", "precision"}
        values = self.model_dump(
            include=plain | {"train_images", "val_images", "conservative", "adversarial", "noise_every", "backbone"}
        ) | {
            "model_args": self.arguments,
            "ghost_batch": self.group,
            "transform": _without_none(asdict(self.transform)),
            "optimizer": _without_none(self.optimizer.resolved()),
            "rates": _without_none(asdict(self.rates)),
            "loss": None if self.loss == "softmax" else self.loss,
            "dense": dense and {"batch": self.dense_batch, "rates": _without_none(asdict(dense))},
            "parent": self.parent.hash if self.parent else None,
            "other_parent": self.other_parent.hash if self.other_parent else None,
            "sync": self.sync and self.sync.model_dump(exclude_none=True),
            "measure": self.measure and self.measure.model_dump(exclude_none=True),
            "timing": self.timing and self.timing.model_dump(exclude_none=True),
        }
        rounded: dict[str, Any] = json.loads(
            json.dumps(_without_none(values)), parse_float=lambda text: float(f"{float(text):.12g}") + 0.0
        )
        return rounded

    @cached_property
    def hash(self) -> str:
        return self._hash_at(catalogue.REVISIONS)

    @property
    def superseded_hashes(self) -> list[str]:
        """The hashes that this spec had before fixes changed its results, or its parents'."""
        names = sorted(self._components_with_parents())
        history = itertools.product(*(range(1, catalogue.REVISIONS.get(name, 1) + 1) for name in names))
        return [self._hash_at(dict(zip(names, numbers, strict=True))) for numbers in list(history)[:-1]]

    def _components_with_parents(self) -> set[str]:
        return set(self.components).union(*(parent._components_with_parents() for parent in self.parents))

    def _hash_at(self, revisions: Mapping[str, int]) -> str:
        raised = {name: revisions[name] for name in self.components if revisions.get(name, 1) > 1}
        values = self.resolved()
        if revisions is not catalogue.REVISIONS:  # for which `resolved` has the parents' hashes already
            values |= {name: each._hash_at(revisions) for name, each in zip(PARENT_FIELDS, self.parents, strict=False)}
        return hashlib.sha256(json.dumps([values, raised], sort_keys=True).encode()).hexdigest()[:12]

    def as_given(self) -> dict[str, Any]:
        """Plain values from which `parse` rebuilds this spec."""
        values = self.model_dump(mode="json", exclude_unset=True, exclude=set(PARENT_FIELDS))
        values["optimizer"]["name"] = self.optimizer.name
        for name, section in (("measure", self.measure), ("sync", self.sync)):
            if section:
                values[name]["name"] = section.name
        return values | dict(zip(PARENT_FIELDS, (each.as_given() for each in self.parents), strict=False))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Mapping) and isinstance(new, Mapping) and new:
        return {**old, **{name: _merged(old.get(name), value) for name, value in new.items()}}
    return new


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
