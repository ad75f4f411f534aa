"""Goyal et al., "Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour" (arXiv 1706.02677v2)."""

from largebatch.papers.published import published
from largebatch.papers.table import MEDIAN_ERROR, Cell, Scale, Table
from largebatch.recipe import SGD, Schedule
from largebatch.spec import RunSpec


def recipe(scale: Scale) -> RunSpec:
    """The small-batch baseline of section 5.1. Its rate follows the batch by the linear scaling rule."""
    paper = RunSpec(
        model="resnet-50",
        data="imagenet",
        batch=256,
        ghost_batch=32,
        epochs=90,
        augmentation="resized-crop",
        interpolation="bicubic",
        optimizer=SGD(lr=0.1, nesterov=True, weight_decay=1e-4, no_decay=("norm",)),
        schedule=Schedule(scaling="linear", base_batch=256, decay="step", milestones=(30, 60, 80)),
    )
    if scale != "small":
        return paper
    return paper.replace(
        model="resnet-tiny",
        data="fashion-sample",
        batch=64,
        epochs=12,
        augmentation="none",
        optimizer={"lr": 0.025},
        schedule={"base_batch": 64, "milestones": (4, 8, 10)},
    )


def table1(scale: Scale) -> Table:
    baseline = recipe(scale)
    large, warmup_epochs, seeds = (1024, 2, 3) if scale == "small" else (8192, 5, 5)
    rows = [
        ("baseline", baseline.batch, "none"),
        *((f"{kind} warm-up", large, kind) for kind in ("none", "constant", "gradual")),
    ]
    cells = []
    for name, batch, warmup in rows:
        spec = baseline.replace(batch=batch, schedule={"warmup": warmup, "warmup_epochs": warmup_epochs})
        value = published("goyal2017", "Table 1", batch, warmup=warmup) if scale == "paper" else None
        series = name.replace("none", "no")
        cells.append(Cell(f"batch {batch}, {series}", "top-1 error", spec, seeds, MEDIAN_ERROR, value, series))
    table = Table("goyal-table1", "Goyal et al., Table 1: warm-up at a large batch", cells, scale)
    return table.smoke() if scale == "smoke" else table
