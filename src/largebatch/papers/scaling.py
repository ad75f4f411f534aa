"""Scaling studies: tables of timings over numbers of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

from largebatch.papers import metrics
from largebatch.papers.metrics import Metric
from largebatch.papers.plots import Points
from largebatch.papers.table import Cell, Scale, Table
from largebatch.spec import RunSpec

REPEATS = 3
SPLIT = {"compute": metrics.COMPUTE_TIME, "communication": metrics.COMMUNICATION_TIME, "loading": metrics.LOADING_TIME}
THROUGHPUT = {
    "images/s": metrics.THROUGHPUT,
    "without loading": metrics.PRELOADED_THROUGHPUT,
    "efficiency (%)": metrics.EFFICIENCY,
}
AGAINST_RANKS = Points(x_label="ranks", logarithmic=("images_per_s", "preloaded_images_per_s", "epoch_s"))


def ranks_text(ranks: int, scale: Scale) -> str:
    return f"{ranks} {'rank' if scale == 'small' else 'GPU'}{'s' * (ranks > 1)}"


def cells_over_ranks(
    timings: Sequence[RunSpec], columns: Mapping[str, Metric], scale: Scale, baseline: int = 0
) -> list[Cell]:
    """A row for each timing. Relative metrics compare it with the one whose index is `baseline`."""
    ranks = [spec.timing.ranks for spec in timings if spec.timing]
    rows = [f"{ranks_text(count, scale)}, batch {spec.batch}" for count, spec in zip(ranks, timings, strict=True)]
    return [
        Cell(row, name, spec, REPEATS, metric, x=count, relative_to=(rows[baseline], name) if metric.relative else None)
        for row, count, spec in zip(rows, ranks, timings, strict=True)
        for name, metric in columns.items()
    ]


def weak(spec: RunSpec, ranks: Sequence[int], per_rank: int | None = None, **timing: Any) -> list[RunSpec]:
    """Each rank has `per_rank` images, by default one BN group."""
    share = per_rank or spec.group
    return [spec.replace(batch=count * share, ghost_batch=spec.group).timed(count, **timing) for count in ranks]


def strong(spec: RunSpec, ranks: Sequence[int], **timing: Any) -> list[RunSpec]:
    return [spec.timed(count, **timing) for count in ranks]


def study(name: str, title: str, timings: Sequence[RunSpec], scale: Scale = "paper") -> Table:
    """Throughput, efficiency against the first timing, and what a step's time is spent on."""
    cells = cells_over_ranks(timings, THROUGHPUT | {f"{part} (ms)": each for part, each in SPLIT.items()}, scale)
    table = Table(name, title, cells, scale, plots=(AGAINST_RANKS,))
    return table.smoke() if scale == "smoke" else table
