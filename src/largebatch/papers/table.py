"""A table is data, and the only definition of its grid. Launching and reporting read the same cells."""

import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from largebatch.errors import UserError
from largebatch.recipe import Schedule
from largebatch.spec import RunSpec

Scale = Literal["paper", "small", "smoke"]
SCALES: tuple[Scale, ...] = ("paper", "small", "smoke")
MAX_SEEDS = 1000


@dataclass(frozen=True)
class Metric:
    """One number from a run's validation errors, epoch by epoch."""

    name: str
    description: str
    of_errors: Callable[[list[float]], float]
    is_accuracy: bool = False

    def __call__(self, errors: list[float]) -> float:
        return 100 - self.of_errors(errors) if self.is_accuracy else self.of_errors(errors)


FINAL_ERROR = Metric("top1_error", "top-1 validation error (%) after the last epoch", lambda errors: errors[-1])
MEDIAN_ERROR = Metric(
    "median5_top1_error",
    "top-1 validation error (%), the median of the last five epochs",
    lambda errors: statistics.median(errors[-5:]),
)
FINAL_ACCURACY = Metric(
    "top1_accuracy", "top-1 validation accuracy (%) after the last epoch", lambda errors: errors[-1], True
)
PEAK_ACCURACY = Metric("peak_top1_accuracy", "top-1 validation accuracy (%) at the best epoch", min, True)


@dataclass(frozen=True)
class Published:
    value: float
    std: float | None
    source: str


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    spec: RunSpec
    seeds: int = 1  # counted from the spec's own
    metric: Metric = FINAL_ERROR
    published: Published | None = None
    series: str | None = None  # its line in a figure; by default, its column

    def specs(self) -> list[RunSpec]:
        return [_with_later_seed(self.spec, offset) for offset in range(self.seeds)]


def _with_later_seed(spec: RunSpec, offset: int) -> RunSpec:
    """Each seed has a parent of its own."""
    parent = {"parent": _with_later_seed(spec.parent, offset)} if spec.parent else {}
    return spec.replace(seed=spec.seed + offset, **parent) if offset else spec


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    cells: list[Cell]
    scale: Scale = "paper"

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w.+-]{0,99}", self.name):
            raise UserError(f"the table name {self.name!r} becomes a file name: use letters, digits, - and _")
        if len({(cell.row, cell.column) for cell in self.cells}) != len(self.cells) or not self.cells:
            raise UserError(f"table {self.name} needs at least one cell, and no two with the same row and column")
        if not all(1 <= cell.seeds <= MAX_SEEDS for cell in self.cells):
            raise UserError(f"seeds must be between 1 and {MAX_SEEDS}")

    @property
    def file_stem(self) -> str:
        return self.name if self.scale == "paper" else f"{self.name}-{self.scale}"

    def runs(self) -> Iterator[tuple[int, str, RunSpec]]:
        """Each run's place among its cell's seeds, its label and its spec."""
        one_column = len({cell.column for cell in self.cells}) == 1
        for cell in self.cells:
            label = cell.row if one_column else f"{cell.row}, {cell.column}"
            for offset, spec in enumerate(cell.specs()):
                yield offset, f"{label}, seed {spec.seed}", spec

    def with_seeds(self, seeds: int) -> Self:
        return replace(self, cells=[replace(cell, seeds=seeds) for cell in self.cells])

    def edited(self, name: str, **changes: Any) -> Self:
        """The same grid with `changes` to every spec. It is no longer the paper's, so has no published values."""
        cells = [replace(cell, spec=cell.spec.replace(**changes), published=None) for cell in self.cells]
        return replace(self, name=name, title=f"{self.title} (edited)", cells=cells)

    def smoke(self) -> Self:
        """Each cell's real network, transforms and optimizer, for two steps of eight images."""
        cells = [replace(cell, spec=_smoke(cell.spec), seeds=1, published=None) for cell in self.cells]
        return replace(self, cells=cells, scale="smoke")


def _smoke(spec: RunSpec) -> RunSpec:
    """Two epochs of one step: the first at the warm-up's rate, if there is one, and the second at the peak."""
    rates = spec.rates
    schedule: dict[str, Any] = {"decay": "poly", "power": rates.power} if rates.power else {}
    if rates.warmup != "none":
        schedule |= {"warmup": rates.warmup, "warmup_epochs": 1, "warmup_from": rates.warmup_from}
    return spec.replace(
        batch=8,
        ghost_batch=2,
        epochs=2,
        train_images=8,
        val_images=16,
        optimizer={"lr": rates.peak},
        schedule=Schedule.parse(schedule),
        parent=spec.parent and _smoke(spec.parent),
    )
