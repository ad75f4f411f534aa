"""Drawing a table's figures."""

import io
import multiprocessing
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from largebatch.files import write_text
from largebatch.papers.plots import Curves, Points
from largebatch.profile import usable_cores
from largebatch.report import style, tables
from largebatch.report.colours import legends, series_by_panel, series_colours
from largebatch.report.figure_data import (
    FIT,
    MEASURED,
    PARTIAL,
    PREDICTED,
    PUBLISHED,
    SHARED,
    FigureData,
    Point,
    figure_data,
)
from largebatch.report.scores import Scores
from largebatch.store import Store

T = TypeVar("T")
MAX_PROCESSES = 8  # a login node is shared
PANEL_INCHES = (3.7, 3.1)
FEW_POINTS = 20
KEYS = {
    PUBLISHED: "Hollow: published.",
    PARTIAL: "Filled grey: only some seeds have a value, and the others diverged or fell short.",
    SHARED: "Half filled: ranks shared cores (†).",
    PREDICTED: "Dashed with crosses: predicted or calculated.",
}
LOOKS: dict[str, dict[str, Any]] = {
    PUBLISHED: {"markerfacecolor": "none", "markersize": 10},
    PARTIAL: {"markerfacecolor": "0.9"},
    SHARED: {"fillstyle": "left", "markersize": 8},
    PREDICTED: {"marker": "x", "linestyle": "--", "linewidth": 1, "markersize": 5},
}
Lines = dict[tuple[str, str], list[Point]]  # by series and line


@dataclass(frozen=True)
class Sheet:
    """All that one figure needs."""

    stem: str
    title: str
    notes: list[str]
    data: FigureData
    colours: dict[str, str]  # by series


def sheets(scores: Scores) -> list[Sheet]:
    table = scores.table
    figures = [figure_data(scores, plot) for plot in table.plots]
    colours = series_colours(table, figures)
    return [Sheet(table.file_stem + data.plot.suffix, table.heading, scores.notes, data, colours) for data in figures]


def draw(sheet: Sheet) -> Figure:
    panels: dict[tuple[str, str], Lines] = defaultdict(lambda: defaultdict(list))
    for point in sheet.data.points:
        panels[point.panel, point.quantity][point.series, point.line].append(point)
    quantities = len({quantity for _, quantity in panels})
    across = max(
        1, quantities if 1 < quantities <= 3 and len(panels) > 3 else min(len(panels), 2 if len(panels) == 4 else 3)
    )
    down = max(1, -(-len(panels) // across))
    width = max(7.4, PANEL_INCHES[0] * across)
    series = series_by_panel(sheet.data)
    all_series, *further_legends = legends(sheet.data)
    one_legend = not further_legends
    footer = textwrap.fill(" ".join([_key(sheet.data), *sheet.data.remarks, *sheet.notes]), round(18 * width))
    height = 1.1 + PANEL_INCHES[1] * down + 0.12 * footer.count("\n")
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(textwrap.fill(sheet.title, round(10 * width)))
    figure.supxlabel(footer, fontsize=7, color="0.35")
    if not panels:
        figure.text(0.5, 0.5, "No runs yet", ha="center", color="0.35")
    first_of: dict[str, Axes] = {}
    for number, (((title, quantity), lines), names) in enumerate(zip(panels.items(), series, strict=True), 1):
        shared = first_of.get(quantity) if isinstance(sheet.data.plot, Curves) else None
        axes = figure.add_subplot(down, across, number, sharey=shared)
        first_of.setdefault(quantity, axes)
        axes.set_title(title, fontsize=10)
        axes.set_ylabel(textwrap.fill(quantity, 36))
        if quantity in sheet.data.logarithmic and any(point.mean > 0 for points in lines.values() for point in points):
            axes.set_yscale("log")
            _plain_numbers(axes.yaxis)
        _draw_panel(axes, lines, all_series if one_legend else names, sheet)
        if not one_legend and len(names) > 1:
            axes.legend(*_legend(names, sheet), fontsize=8)
    if one_legend and len(all_series) > 1:
        figure.legend(*_legend(all_series, sheet), loc="outside right center")
    return figure


def _key(data: FigureData) -> str:
    lines = {point.line for point in data.points}
    if isinstance(data.plot, Points):
        return " ".join(["Bars: deviation over seeds.", *(text for line, text in KEYS.items() if line in lines)])
    columns = data.plot.quantities[0].columns
    styles = f"Solid: {columns[0][1]}. Dashed: {columns[1][1]}. " if len(columns) > 1 else ""
    return f"{styles}{'Dotted: the fit against ln(step). ' * (FIT in lines)}Bands: the range over seeds."


def _legend(names: list[str], sheet: Sheet) -> tuple[list[Line2D], list[str]]:
    marked = isinstance(sheet.data.plot, Points)
    handles = [
        Line2D([], [], color=sheet.colours[name], marker=style.marker(index) if marked else None)
        for index, name in enumerate(names)
    ]
    return handles, [textwrap.fill(name, 30) for name in names]


def _draw_panel(axes: Axes, lines: Lines, names: list[str], sheet: Sheet) -> None:
    plot = sheet.data.plot
    places = list(dict.fromkeys(point.x for points in lines.values() for point in points))
    named = any(isinstance(x, str) for x in places)
    for (name, line), points in lines.items():
        index = names.index(name)
        ordered = sorted((places.index(point.x) if named else float(point.x), *point[5:8]) for point in points)
        xs, means, lows, highs = map(list, zip(*ordered, strict=True))
        look: dict[str, Any] = {"color": sheet.colours[name]}
        if isinstance(plot, Curves):
            second = any(line == each.columns[1][1] for each in plot.quantities if len(each.columns) > 1)
            look |= {"linestyle": ":" if line == FIT else "--" if second else "-", "linewidth": 1 if second else 1.4}
            axes.plot(xs, means, marker="." if len(xs) < FEW_POINTS and line != FIT else None, **look)
            if lows != highs and line != FIT:
                axes.fill_between(xs, lows, highs, color=look["color"], alpha=0.15, linewidth=0)
            continue
        # Each series stands a little aside, so that none hides another.
        aside = ScaledTranslation(0.04 * (index - (len(names) - 1) / 2), 0, axes.figure.dpi_scale_trans)
        look |= {"marker": style.marker(index), "capsize": 3, "linestyle": "" if named or line != MEASURED else "-"}
        look |= LOOKS.get(line, {})
        spreads = [high - mean for high, mean in zip(highs, means, strict=True)]
        bars = axes.errorbar(xs, means, spreads if any(spreads) else None, **look)
        for artist in bars.get_children():
            artist.set_transform(axes.transData + aside)
    _x_axis(axes, places, plot)


def _x_axis(axes: Axes, places: list[float | str], plot: Points | Curves) -> None:
    axes.set_xlabel(plot.x_label)
    numbers = sorted(x for x in places if not isinstance(x, str))
    if len(numbers) < len(places):
        turned: dict[str, Any] = {"rotation": 60, "ha": "right", "rotation_mode": "anchor"} if len(places) > 6 else {}
        axes.set_xticks(range(len(places)), list(map(str, places)), fontsize=8, **turned)
        axes.set_xlim(-0.5, len(places) - 0.5)
    elif plot.x_axis == "doubling":
        style.doubling_axis(axes, [round(x) for x in numbers], plot.x_label)
        axes.tick_params("x", labelsize=8, labelrotation=45 * (len(numbers) > 6))
    elif plot.x_axis == "log":
        axes.set_xscale("log")
        _plain_numbers(axes.xaxis)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))


def _plain_numbers(axis: Any) -> None:
    """matplotlib's labels on a log axis are math text, which the house style does not parse."""
    axis.set_major_locator(_Decades())
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_locator(NullLocator())


class _Decades(LogLocator):
    """With steps between the powers of ten where the axis spans few."""

    def tick_values(self, vmin: float, vmax: float) -> Sequence[float]:
        span = vmax / vmin if vmin > 0 else float("inf")
        if span < 3:
            return MaxNLocator(5).tick_values(vmin, vmax)
        return LogLocator(subs=(1, 2, 5) if span < 100 else (1,), numticks=12).tick_values(vmin, vmax)


def _write(folder: Path, sheet: Sheet) -> list[Path]:
    numbers = folder / f"{sheet.stem}.csv"
    write_text(numbers, tables.csv(pd.DataFrame(sheet.data.points, columns=list(Point._fields))))
    with style.house_style():
        return [*style.save(draw(sheet), folder, sheet.stem), numbers]


def as_svg(sheet: Sheet) -> bytes:
    image = io.BytesIO()
    with style.house_style():
        draw(sheet).savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def for_each(work: Callable[[Sheet], T], all_sheets: list[Sheet]) -> list[T]:
    processes = min(usable_cores(), MAX_PROCESSES, len(all_sheets) // 2)
    if processes < 2:
        return list(map(work, all_sheets))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) as pool:
        return list(pool.map(work, all_sheets))


def write_figures(all_scores: list[Scores], store: Store) -> list[Path]:
    all_sheets = [sheet for scores in all_scores for sheet in sheets(scores)]
    return [path for paths in for_each(partial(_write, store.root / "figures"), all_sheets) for path in paths]
