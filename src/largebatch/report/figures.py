"""A scored table as figures: its metric against the batch size, and its training curves."""

import math
import textwrap
from pathlib import Path

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from largebatch.report import style
from largebatch.report.scores import Score, Scores
from largebatch.store import Store, read_rows


def _series(score: Score) -> str:
    return score.cell.series or score.cell.column


def _frame(scores: Scores, figure: Figure) -> None:
    figure.suptitle(scores.table.title)
    if scores.notes:
        figure.supxlabel(textwrap.fill(" ".join(scores.notes), 110), fontsize=7, color="0.35")


def batch_figure(scores: Scores) -> Figure:
    figure = Figure(figsize=(7.2, 4.2), layout="constrained")
    axes = figure.subplots()
    names = list(dict.fromkeys(map(_series, scores.cells)))
    handles, labels = [], []
    for index, name in enumerate(names):
        cells = sorted(
            (score for score in scores.cells if _series(score) == name), key=lambda score: score.cell.spec.batch
        )
        # Each series stands a little aside, so that none hides another.
        batches = [score.cell.spec.batch * 2 ** (0.04 * (index - (len(names) - 1) / 2)) for score in cells]
        colour, marker = style.colour(index), style.marker(index)
        means = [math.nan if score.mean is None else score.mean for score in cells]
        handles.append(
            axes.errorbar(batches, means, [score.std or 0 for score in cells], color=colour, marker=marker, capsize=3)
        )
        labels.append(
            name
            + "".join(f"\n({score.cell.spec.batch}: {score.state})" for score in cells if score.state != "finished")
        )
        for batch, score in zip(batches, cells, strict=True):
            if score.published:
                axes.errorbar(
                    batch, score.published.value, score.published.std, color=colour, marker=marker, mfc="none", ms=10
                )
    style.doubling_axis(axes, sorted({score.cell.spec.batch for score in scores.cells}), "batch size (images)")
    axes.set_ylabel(
        textwrap.fill("; ".join(dict.fromkeys(score.cell.metric.description for score in scores.cells)), 40)
    )
    key = "bars: deviation over seeds" + (
        "\nhollow: published" if any(score.published for score in scores.cells) else ""
    )
    axes.legend(handles, labels, title=key, title_fontsize=8, loc="upper left", bbox_to_anchor=(1, 1), alignment="left")
    _frame(scores, figure)
    return figure


def curves_figure(scores: Scores) -> Figure:
    """Training and validation error of every cell. A table of several columns gets a panel for each row."""
    several = len({score.cell.column for score in scores.cells}) > 1
    panels: dict[str, list[Score]] = {}
    for score in scores.cells:
        panels.setdefault(score.cell.row if several else "", []).append(score)
    across = min(len(panels), 4)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(max(7.2, 3.6 * across), 1 + 3.4 * down), layout="constrained")
    grid = list(figure.subplots(down, across, sharey=True, squeeze=False).flat)
    for axes, (title, cells) in zip(grid, panels.items(), strict=False):
        lines = [_draw_curves(axes, score, style.colour(index)) for index, score in enumerate(cells)]
        labels = [score.cell.column if several else score.cell.row for score in cells]
        labels = [
            label if score.state == "finished" else f"{label} ({score.state})"
            for label, score in zip(labels, cells, strict=True)
        ]
        axes.legend(lines, labels, title="solid: validation; dashed: training", title_fontsize=8)
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    for axes in grid[len(panels) :]:
        axes.set_visible(False)
    for axes in grid[::across]:
        axes.set_ylabel("top-1 error (%), mean and range over seeds")
    _frame(scores, figure)
    return figure


def _draw_curves(axes: Axes, score: Score, colour: str) -> Line2D:
    columns = ["epoch", "val_top1_error", "train_top1_error"]
    rows = [row for run in score.runs for row in read_rows(run.metrics_csv)]
    by_epoch = pd.DataFrame(rows, columns=columns).astype(float).groupby("epoch")
    mean = by_epoch.mean()
    axes.plot(mean.index, mean["train_top1_error"], color=colour, linestyle="--", linewidth=1)
    axes.fill_between(
        mean.index,
        by_epoch.min()["val_top1_error"],
        by_epoch.max()["val_top1_error"],
        color=colour,
        alpha=0.15,
        linewidth=0,
    )
    return axes.plot(mean.index, mean["val_top1_error"], color=colour, marker="." if len(mean) < 20 else None)[0]


def write_figures(scores: Scores, store: Store) -> list[Path]:
    folder, stem = store.root / "figures", scores.table.file_stem
    with style.house_style():
        return style.save(batch_figure(scores), folder, stem) + style.save(
            curves_figure(scores), folder, f"{stem}-curves"
        )
