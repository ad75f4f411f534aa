"""The numbers that a figure draws, as one table that is also saved beside it."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from largebatch.papers.plots import Curves, Plot, Points, Quantity
from largebatch.report.reading import Damaged, Logs
from largebatch.report.scores import Score, Scores

MEASURED, PUBLISHED, FIT = "measured", "published", "fit"
SHARED, PREDICTED = "measured on shared cores", "predicted"
PARTIAL = "measured in some seeds"
PENDING = {"missing", "unfinished", "superseded"}  # the states in which training can still bring a value


class Point(NamedTuple):
    panel: str
    quantity: str
    series: str
    line: str
    x: float | str
    mean: float
    low: float  # for a cell, one deviation either side; for a curve, the range over seeds
    high: float
    seeds: int | None


@dataclass(frozen=True)
class FigureData:
    plot: Plot
    points: list[Point]
    logarithmic: set[str]  # quantities
    remarks: list[str]


def figure_data(scores: Scores, plot: Plot) -> FigureData:
    diverged = dict.fromkeys(_name(score, scores) for score in scores.cells if "diverged" in score.states)
    remarks = [f"Diverged in some or all seeds: {'; '.join(diverged)}."] if diverged else []
    valueless = [score for score in scores.cells if not score.values and score.predicted is None]
    causes = Counter(_why_valueless(score) for score in valueless if "diverged" not in score.states)
    remarks += [f"{count} of {len(scores.cells)} cells {cause}." for cause, count in causes.items()]
    if isinstance(plot, Points):
        cells = [score for score in scores.cells if score.cell.metric.name in plot.only or not plot.only]
        logarithmic = {score.cell.metric.label for score in cells if score.cell.metric.name in plot.logarithmic}
        # Panels with nothing of ours would crowd out those that have something.
        shown = {score.cell.panel for score in cells if score.values}
        points = [point for score in cells if score.cell.panel in shown or not shown for point in _cell(score, plot)]
    else:
        logarithmic = {quantity.label for quantity in plot.quantities if quantity.logarithmic}
        points = [
            point for panel, series, score in _lines(scores, plot) for point in _curves(panel, series, score, plot)
        ]
    return FigureData(plot, points, logarithmic, remarks)


def _why_valueless(score: Score) -> str:
    if PENDING.intersection(score.states) or not score.states:
        return "have no value yet"
    return f"have no value: {', '.join(dict.fromkeys(score.states))}"


def _name(score: Score, scores: Scores) -> str:
    same_row = {each.cell.spec.trained.hash for each in scores.cells if each.cell.row == score.cell.row}
    return ", ".join(score.cell.place) if len(same_row) > 1 else score.cell.row


def _cell(score: Score, plot: Points) -> Iterator[Point]:
    cell = score.cell
    x = cell.spec.trained.batch if cell.x is None else cell.x
    if plot.x_metric:
        measured = [value for run in score.runs if (value := run.value(plot.x_metric)) is not None]
        x = statistics.fmean(measured) if measured else math.nan
    where = (cell.panel, cell.metric.label, cell.series or cell.column)
    if score.mean is not None:
        spread = score.std or 0
        # Seeds that diverged or fell short of a target leave the others' mean too good.
        failed = set(score.states) - PENDING - {"finished"}
        line = PARTIAL if failed else SHARED if score.shared_cores else MEASURED
        yield Point(*where, line, x, score.mean, score.mean - spread, score.mean + spread, len(score.values))
    if score.predicted is not None and not isinstance(x, str):
        yield Point(*where, PREDICTED, x, score.predicted, score.predicted, score.predicted, None)
    if score.published:
        value, spread = score.published.value, score.published.std or 0
        yield Point(*where, PUBLISHED, x, value, value - spread, value + spread, None)


def _tensor(score: Score, plot: Curves) -> str | None:
    return score.cell.metric.tensor if plot.log == "layers" else None


def _lines(scores: Scores, plot: Curves) -> Iterator[tuple[str, str, Score]]:
    """Each panel's series. Cells that read the same log give one."""

    def source(score: Score) -> tuple[object, ...]:
        cell = score.cell
        spec = cell.spec if plot.log == "measure" else cell.spec.trained
        return spec.hash, cell.fingerprint, cell.other_models, _tensor(score, plot)

    by, trained = plot.panels, [score for score in scores.cells if not score.cell.spec.timing]
    if by == "auto":
        pairs = {(score.cell.row, source(score)) for score in trained}
        by = "row" if len(pairs) > len(dict(pairs)) else "none"
    panels: dict[str, dict[object, Score]] = defaultdict(dict)
    for score in trained:
        cell = score.cell
        title = {"row": cell.row, "series": cell.series or cell.column, "none": ""}[by]
        panels[title].setdefault(source(score), score)
    reference = panels.pop(plot.reference) if plot.reference in panels and len(panels) > 1 else {}
    for title, cells in panels.items():
        for score in (reference | cells).values():
            cell = score.cell
            column = cell.series if cell.spec.measure and cell.series else cell.column  # less what was measured
            yield title, column if by == "row" and len(cells) > 1 else cell.row, score


def _curves(panel: str, series: str, score: Score, plot: Curves) -> Iterator[Point]:
    runs = score.runs if plot.log == "measure" else score.training_runs
    for quantity in plot.quantities:
        for column, line in quantity.columns:
            curves = [_curve(run, plot, quantity, column, _tensor(score, plot)) for run in runs]
            yield from _over_seeds((panel, quantity.label, series, line), curves)
        if plot.log_fit:
            fits = filter(None, (run.log_fit(quantity.columns[0][0]) for run in runs if run.result))
            ends = [[(x, slope * math.log(x) + start) for x in (xs[0], xs[-1])] for xs, slope, start, _ in fits]
            yield from _over_seeds((panel, quantity.label, series, FIT), ends)


def _curve(run: Logs, plot: Curves, quantity: Quantity, column: str, tensor: str | None) -> list[tuple[float, float]]:
    with suppress(Damaged):  # the table says so
        pairs = zip(run.column(plot.log, plot.x, tensor), run.column(plot.log, column, tensor), strict=False)
        return [(x, 100 - y if quantity.is_accuracy else y) for x, y in pairs if math.isfinite(y)]
    return []


def _over_seeds(where: tuple[str, str, str, str], curves: list[list[tuple[float, float]]]) -> Iterator[Point]:
    at = defaultdict(list)
    for curve in curves:
        for x, y in curve:
            at[x].append(y)
    for x, values in sorted(at.items()):
        yield Point(*where, x, sum(values) / len(values), min(values), max(values), len(values))
