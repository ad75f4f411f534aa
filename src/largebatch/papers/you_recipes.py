"""The runs behind the published values of You, Gitman and Ginsburg, after their NVCaffe code."""

import math
from dataclasses import dataclass
from typing import Self

from largebatch.papers.published import Entry
from largebatch.papers.table import Scale
from largebatch.recipe import LARS, SGD, Schedule
from largebatch.spec import RunSpec

MODELS = {"AlexNet": "alexnet-caffe", "AlexNet-BN": "alexnet-bn", "ResNet-50": "resnet-50"}
LARS_WARMUP_FROM = 1.0  # `rampup_lr` in the authors' solvers
SGD_WARMUP_FROM = {"AlexNet": 0.001, "ResNet-50": 0.2}
# With a trust of 0.001, the rates printed for ResNet-50 are a tenth of those of the recipes known to work:
# TensorFlow's TPU ResNet has 25, 34 and 41 at 16K, 32K and 64K, and MLPerf's has 10, 25 and 31.2 at 8K, 16K and 32K.
# So these are ten times the printed ones. At 8K, where the texts disagree tenfold, it is MLPerf's.
RESNET_LARS_RATES = {8192: 10.0, 16384: 25.0, 32768: 29.0, 65536: 41.0}
# The optimizer, rate and warm-up epochs of a run, where its table does not print them. They are the report's if
# it has the run, and else v3's.
UNPRINTED: dict[tuple[str, int], tuple[str, float, float]] = {
    ("AlexNet", 512): ("sgd", 0.02, 0),
    ("AlexNet", 4096): ("lars", 10, 13),
    ("AlexNet", 8192): ("lars", 10, 8),
    ("AlexNet-BN", 512): ("lars", 5, 2),
    ("AlexNet-BN", 4096): ("lars", 10, 2),
    ("AlexNet-BN", 32768): ("lars", 22, 5),
    ("ResNet-50", 256): ("sgd", 0.2, 0),
    **{("ResNet-50", batch): ("lars", rate, 5) for batch, rate in RESNET_LARS_RATES.items()},
}
UNPRINTED_WARMUP_EPOCHS = {"AlexNet": 2.5, "ResNet-50": 5}


@dataclass(frozen=True)
class Setting:
    """A run as the texts describe it."""

    model: str
    batch: int
    optimizer: str
    lr: float
    warmup_epochs: float
    epochs: int
    augmented: bool = False

    @classmethod
    def of(cls, entry: Entry) -> Self:
        about = entry.about
        model, batch = about["model"], int(about["batch"])
        optimizer, lr, warmup_epochs = UNPRINTED.get((model, batch), ("", 0, 0))
        if "lr" in about:
            lr, warmup_epochs = (
                float(about["lr"]),
                UNPRINTED_WARMUP_EPOCHS[model] if about.get("warmup") == "gradual" else 0,
            )
        optimizer = about.get("optimizer", optimizer)
        if (model, optimizer) == ("ResNet-50", "lars"):
            lr = RESNET_LARS_RATES[batch]
        return cls(
            model,
            batch,
            optimizer,
            lr,
            float(about.get("warmup_epochs", warmup_epochs)),
            int(about["epochs"]),
            about.get("augmentation") == "weak",
        )

    def spec(self, scale: Scale) -> RunSpec:
        return self._small() if scale == "small" else self._paper()

    def _paper(self) -> RunSpec:
        """Caffe's SGD, with the rate inside the buffer, nothing exempt from decay, and a squared polynomial."""
        resnet, lars = self.model == "ResNet-50", self.optimizer == "lars"
        decay = 1e-4 if resnet else 5e-4
        spec = RunSpec(
            model=MODELS[self.model],
            model_args={"stride": "1x1", "zero_gamma": False, "flavor": "caffe"} if resnet else {},
            data="imagenet",
            batch=self.batch,
            # BN was per GPU, on eight of them, and 32K took four passes.
            ghost_batch=min(self.batch // 8, 1024) if self.model == "AlexNet-BN" else 32,
            epochs=self.epochs,
            augmentation="resized-crop" if self.augmented else "fixed-crop",
            mean_image=not self.augmented,
            std=(256 / 255,) if resnet else None,  # the AlexNets have Caffe's scales by default
            optimizer=LARS(lr=self.lr, weight_decay=decay)
            if lars
            else SGD(lr=self.lr, lr_in_buffer=True, weight_decay=decay),
            schedule=Schedule(decay="poly", power=2),
        )
        if not self.warmup_epochs:
            return spec
        start = min(LARS_WARMUP_FROM if lars else SGD_WARMUP_FROM[self.model], self.lr)
        return spec.replace(schedule={"warmup": "gradual", "warmup_epochs": self.warmup_epochs, "warmup_from": start})

    def _small(self) -> RunSpec:
        """LARS takes the demo's rate, which grows with the square root of the batch, as the paper's roughly do."""
        resnet, paper = self.model == "ResNet-50", self._paper()
        batch = max(64, self.batch // (16 if resnet else 8))
        lr = 0.025 * batch / 64 if resnet else self.lr
        if self.optimizer == "lars":
            lr = 7 * math.sqrt(batch / 64)
        start = min(paper.rates.warmup_from or 0, 0.025 if self.optimizer == "sgd" else lr)
        return paper.replace(
            model="resnet-tiny" if resnet else "alexnet-tiny",
            model_args={"zero_gamma": False} if resnet else {"norm": "lrn" if self.model == "AlexNet" else "bn"},
            data="fashion-sample",
            batch=batch,
            ghost_batch=batch // 8 if self.model == "AlexNet-BN" else 32,
            epochs=round(0.08 * self.epochs) + resnet,
            augmentation="pad-crop" if self.augmented else "none",
            padding=2 if self.augmented else None,
            mean_image=False,
            std=None,
            optimizer={"lr": lr},
            schedule={"warmup_epochs": 2, "warmup_from": start} if self.warmup_epochs else {},
        )
