"""A table is data, and the only definition of its grid. Launching and reporting read the same cells."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from largebatch.errors import UserError
from largebatch.papers.metrics import FINAL_ERROR, Metric
from largebatch.papers.plots import Curves, Plot, Points
from largebatch.papers.published import Published
from largebatch.papers.smoke import smoke_spec
from largebatch.spec import PARENT_FIELDS, RunSpec

Scale = Literal["paper", "small", "smoke"]
SCALES: tuple[Scale, ...] = ("paper", "small", "smoke")
MAX_SEEDS = 1000
NAMED_RUNS = "named runs"  # the source of a table that was made from run files or ids
KINDS_BY_LOG = {"measure": "a measure", "timing": "a timing", "calculated": "a timing"}
SHARED_WITH_PARENT = (
    *("model", "model_args", "revision", "precision", "seed"),
    *("data", "train_images", "val_images", "image_size", "mean", "std"),
)
PAPERS_NETWORK = re.compile(r"ResNet-\d+|the AlexNets|AlexNet(-BN)?|Mask R-CNN")
USUAL_PLOTS: tuple[Plot, ...] = (Points(), Curves())


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    spec: RunSpec
    seeds: int = 1  # counted from the spec's own
    metric: Metric = FINAL_ERROR
    published: Published | None = None
    # Its place in a figure of points. By default, its line is its column and its x is its batch size.
    series: str | None = None
    x: int | float | str | None = None
    panel: str = ""
    one_parent: bool = False  # all seeds start from the same parent run
    relative_to: tuple[str, str] | None = None  # the row and column of a relative metric's baseline
    # largebatch fills these in.
    fingerprint: str | None = None  # what follows the spec's hash in its runs' ids, where a path or an id fixes that
    other_models: tuple[str, ...] = ()  # the digests of versions of the user's model that are not this cell's

    @property
    def place(self) -> tuple[str, str]:
        return self.row, self.column

    def specs(self) -> list[RunSpec]:
        return self._specs

    @cached_property
    def _specs(self) -> list[RunSpec]:
        if self.metric.log == "calculated":
            return []
        if self.one_parent:
            return [self.spec.replace(seed=self.spec.seed + offset) for offset in range(self.seeds)]
        return [_with_later_seed(self.spec, offset) for offset in range(self.seeds)]


def _with_later_seed(spec: RunSpec, offset: int) -> RunSpec:
    """Each seed has parents of its own."""
    if not offset:
        return spec
    parents = zip(PARENT_FIELDS, (_with_later_seed(each, offset) for each in spec.parents), strict=False)
    return spec.replace(seed=spec.seed + offset, **dict(parents))


def _with_changes(spec: RunSpec, changes: Mapping[str, Any]) -> RunSpec:
    """A parent keeps its own recipe. It follows a change to what it shares with the run, such as the model or data."""
    parent = spec.parent
    if parent is None or "parent" in changes:
        return spec.replace(**changes)
    shared = ("precision", "seed") if spec.transfers else SHARED_WITH_PARENT
    followed = {
        name: changes[name] for name in shared if name in changes and getattr(parent, name) == getattr(spec, name)
    }
    return spec.replace(parent=_with_changes(parent, followed), **changes)


def _models(cells: list[Cell]) -> list[str]:
    return list(dict.fromkeys(cell.spec.model for cell in cells))


def _with_networks_of(cells: list[Cell], title: str) -> str:
    return PAPERS_NETWORK.sub(" and ".join(_models(cells)), title)


@dataclass(frozen=True)
class Claim:
    """That the value of one cell exceeds that of another, or else zero, by more than `by`.

    With `by` below zero it says "is at most so much lower". Cells are named by row and column.
    """

    text: str
    higher: tuple[str, str]
    lower: tuple[str, str] | None
    by: float = 0.0


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    cells: list[Cell]
    scale: Scale = "paper"
    claims: tuple[Claim, ...] = ()
    plots: tuple[Plot, ...] = USUAL_PLOTS
    notes: tuple[str, ...] = ()
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the data that it was scored on, by name
    source: str | None = None  # a digest of the path of the file that defines it, or `NAMED_RUNS`; largebatch sets it

    def __post_init__(self) -> None:
        for name in (self.name, *(self.name + plot.suffix for plot in self.plots)):
            if not re.fullmatch(r"\w[\w.+-]{0,119}", name):
                raise UserError(f"the table name {name!r} becomes a file name: use letters, digits, - and _")
        places = {cell.place for cell in self.cells}
        if len(places) != len(self.cells) or not self.cells:
            raise UserError(f"table {self.name} needs at least one cell, and no two with the same row and column")
        if not all(1 <= cell.seeds <= MAX_SEEDS for cell in self.cells):
            raise UserError(f"seeds must be between 1 and {MAX_SEEDS}")
        for claim in self.claims:
            if strange := {claim.higher, claim.lower or claim.higher} - places:
                raise UserError(f"table {self.name}: the claim {claim.text!r} names {min(strange)}, which is no cell")
        for cell in self.cells:
            if cell.metric.relative and cell.relative_to not in places:
                raise UserError(f"table {self.name}: {cell.place} needs relative_to, with a cell's row and column")
            kind = "a measure" if cell.spec.measure else "a timing" if cell.spec.timing else "a training run"
            if kind != KINDS_BY_LOG.get(cell.metric.log, "a training run"):
                raise UserError(f"table {self.name}: the metric {cell.metric.name} of {cell.place} is none of {kind}")

    @property
    def heading(self) -> str:
        """The title, with the networks that really train at this scale."""
        if self.scale == "paper":
            return self.title
        title = _with_networks_of(self.cells, self.title) if self.scale == "small" else self.title
        unnamed = [model for model in _models(self.cells) if model not in title and self.scale == "small"]
        return f"{title} ({', '.join([f'{self.scale} scale', *unnamed])})"

    @property
    def file_stem(self) -> str:
        return self.name if self.scale == "paper" else f"{self.name}-{self.scale}"

    def labelled_cells(self, only: str = "") -> Iterator[tuple[str, Cell]]:
        """The cells whose row or column holds `only`."""
        one_column = len({cell.column for cell in self.cells}) == 1
        for cell in self.cells:
            if only.lower() in ", ".join(cell.place).lower():
                yield cell.row if one_column else f"{cell.row}, {cell.column}", cell

    def runs(self, only: str = "") -> Iterator[tuple[int, str, RunSpec]]:
        """Each run's place among its cell's seeds, its label and its spec, if its row or column holds `only`."""
        for label, cell in self.labelled_cells(only):
            for offset, spec in enumerate(cell.specs()):
                yield offset, f"{label}, seed {spec.seed}", spec

    def with_seeds(self, seeds: int) -> Self:
        return replace(self, cells=[replace(cell, seeds=seeds) for cell in self.cells])

    def edited(self, name: str, **changes: Any) -> Self:
        """The same grid with `changes` to each cell's run, or to the run that it measures. It is no longer the
        paper's, so has no published values."""

        def edit(spec: RunSpec) -> RunSpec:
            if not spec.measure:
                return _with_changes(spec, changes)
            parent, *other = map(edit, spec.parents)
            return parent.measured(spec.measure, spec.group, *other)

        cells = [replace(cell, spec=edit(cell.spec), published=None) for cell in self.cells]
        title = _with_networks_of(cells, self.title) if "model" in changes else self.title
        return replace(self, name=name, title=f"{title} (edited)", cells=cells)

    def smoke(self) -> Self:
        """Each cell's real network, transforms and optimizer, for two steps of eight images."""
        cells = [replace(cell, spec=smoke_spec(cell.spec), seeds=1, published=None) for cell in self.cells]
        return replace(self, cells=cells, scale="smoke", claims=(), notes=(), fingerprints={})


@dataclass(frozen=True)
class Contents:
    cells: list[Cell]
    claims: tuple[Claim, ...] = ()
    plots: tuple[Plot, ...] = USUAL_PLOTS
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Definition:
    """A built-in table at any scale. Its `contents` are asked for `paper` or `small`."""

    name: str
    title: str
    contents: Callable[[Scale], Contents]

    def __call__(self, scale: Scale) -> Table:
        made = self.contents("small" if scale == "small" else "paper")
        cells = made.cells if scale == "paper" else [replace(cell, published=None) for cell in made.cells]
        table = Table(self.name, self.title, cells, scale, made.claims, made.plots, made.notes)
        return table.smoke() if scale == "smoke" else table


class Paper:
    """The tables and figures of one paper, in the order in which they are defined."""

    def __init__(self, prefix: str, authors: str) -> None:
        self.prefix, self.authors = prefix, authors
        self.definitions: list[Definition] = []

    def defines(self, name: str, title: str) -> Callable[[Callable[[Scale], Contents]], Definition]:
        def add(contents: Callable[[Scale], Contents]) -> Definition:
            self.definitions.append(Definition(f"{self.prefix}-{name}", f"{self.authors}, {title}", contents))
            return self.definitions[-1]

        return add
