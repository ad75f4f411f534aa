"""You, Gitman and Ginsburg, "Scaling SGD Batch Size to 32K for ImageNet Training" (UCB/EECS-2017-156).

The tables are the report's. Rows and rates that it lacks come from arXiv 1708.03888v3.
"""

from dataclasses import dataclass

from largebatch.papers.published import published
from largebatch.papers.table import FINAL_ACCURACY, PEAK_ACCURACY, Cell, Metric, Scale, Table
from largebatch.recipe import LARS, SGD, Schedule
from largebatch.spec import RunSpec

REPORT, V3 = "you2017_report", "you2017_v3"
WARMUP_FROM = 1.0  # `rampup_lr` in the authors' solvers


@dataclass(frozen=True)
class Row:
    batch: int
    optimizer: str
    lr: float
    warmup_epochs: float = 0
    source: tuple[str, str] | None = None  # paper and table


def recipe(model: str, scale: Scale) -> RunSpec:
    """Caffe's SGD, with the rate inside the buffer, nothing exempt from decay, and a squared polynomial."""
    resnet = model == "resnet-50"
    spec = RunSpec(
        model=model,
        model_args={"stride": "1x1", "zero_gamma": False, "flavor": "caffe"} if resnet else {},
        data="imagenet",
        batch=256 if resnet else 512,
        epochs=90 if resnet else 100,
        augmentation="fixed-crop",
        mean_image=True,
        std=(256 / 255,) if resnet else None,  # the AlexNets have Caffe's scales by default
        optimizer=SGD(lr=0.2 if resnet else 0.02, lr_in_buffer=True, weight_decay=1e-4 if resnet else 5e-4),
        schedule=Schedule(decay="poly", power=2),
    )
    if scale != "small":
        return spec
    return spec.replace(
        model="resnet-tiny" if resnet else "alexnet-tiny",
        model_args={"zero_gamma": False} if resnet else {"norm": "lrn" if model == "alexnet-caffe" else "bn"},
        data="fashion-sample",
        epochs=8,
        augmentation="none",
        mean_image=False,
        std=None,
    )


def _small_lars(batch: int) -> Row:
    """The demo's rate, which grows with the square root of the batch, as the paper's roughly do."""
    return Row(batch, "lars", 7 * (batch / 64) ** 0.5, 2)


def _table(number: int, subject: str, model: str, rows: list[Row], metric: Metric, scale: Scale) -> Table:
    base, cells = recipe(model, scale), []
    for row in rows:
        spec = base.replace(batch=row.batch, optimizer={"lr": row.lr})
        if model == "alexnet-bn":  # BN was per GPU, on eight of them, and 32K took four passes
            spec = spec.replace(ghost_batch=min(row.batch // 8, 1024))
        if row.optimizer == "lars":
            spec = spec.replace(optimizer=LARS(lr=row.lr, weight_decay=base.optimizer.weight_decay))
        if row.warmup_epochs:
            start = min(WARMUP_FROM, row.lr)
            spec = spec.replace(
                schedule={"warmup": "gradual", "warmup_epochs": row.warmup_epochs, "warmup_from": start}
            )
        value = published(*(row.source or (REPORT, f"Table {number}")), row.batch) if scale == "paper" else None
        method = row.optimizer.upper()
        cells.append(
            Cell(
                f"batch {row.batch}, {method}",
                "top-1 accuracy",
                spec,
                3 if scale == "small" else 1,
                metric,
                value,
                method,
            )
        )
    table = Table(f"you-table{number}", f"You et al., Table {number}: {subject} with LARS", cells, scale)
    return table.smoke() if scale == "smoke" else table


def table5(scale: Scale) -> Table:
    rows = [
        Row(512, "lars", 5, 2),
        Row(4096, "lars", 10, 2),
        Row(8192, "lars", 14, 2),
        Row(16384, "lars", 23, 5, (V3, "Table 3b")),
        Row(32768, "lars", 22, 5, (V3, "Table 3b")),
    ]
    if scale == "small":
        rows = [_small_lars(batch) for batch in (64, 256, 512, 1024, 2048)]
    return _table(5, "AlexNet-BN", "alexnet-bn", rows, FINAL_ACCURACY, scale)


def table6(scale: Scale) -> Table:
    rows = [
        Row(512, "sgd", 0.02),
        Row(4096, "lars", 10, 13),
        Row(8192, "lars", 10, 8),
        Row(16384, "lars", 14, 2, (V3, "Table 3a")),
    ]
    if scale == "small":
        rows = [Row(64, "sgd", 0.02), *map(_small_lars, (512, 1024, 2048))]
    return _table(6, "AlexNet", "alexnet-caffe", rows, FINAL_ACCURACY, scale)


def table7(scale: Scale) -> Table:
    rows = [Row(256, "sgd", 0.2), Row(8192, "lars", 6.4, 5), Row(16384, "lars", 2.5, 5), Row(32768, "lars", 2.9, 5)]
    if scale == "small":
        rows = [Row(64, "sgd", 0.025), *map(_small_lars, (512, 1024, 2048))]
    return _table(7, "ResNet-50", "resnet-50", rows, PEAK_ACCURACY, scale)
