"""Throughput, epoch time and efficiency against ranks, from the logs of ordinary runs."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from largebatch import privacy
from largebatch.errors import UserError
from largebatch.files import write_text
from largebatch.report import style, tables
from largebatch.store import Run, Store, read_rows

# Points share a line only if they agree in all of these. A label shows the others only where lines differ in them.
ALWAYS_SHOWN = ["model", "data", "image_size", "number_type", "hardware"]
DETAILS = [
    *("model_args", "model_version", "fingerprint", "train_images", "augmentation"),
    *("precision", "ghost_batch", "optimizer", "compiled", "decoder", "sync", "all_reduce", "parallel", "shares"),
]
SETUP = ALWAYS_SHOWN + DETAILS
HELD_FIXED = {"strong": "batch", "weak": "images_per_rank"}
UNMATCHED, ONE_NODE = "unmatched", "one node"
TITLES = {
    "strong": "Strong scaling: the same batch on more ranks",
    "weak": "Weak scaling: the batch grows with the ranks",
    UNMATCHED: "No scaling yet: no two rank counts share a set-up and a batch, or images per rank",
}
LEGEND_WIDTH = 165  # characters
PANELS = {"images_per_s": "throughput (images/s)", "epoch_s": "training time per epoch (s)"}


def _epochs(run: Run) -> Iterator[dict[str, Any]]:
    """The epochs that one attempt trained from start to end. The time of any other belongs to two placements."""
    record = run.record()
    spec, attempts = record["resolved"], [run.attempt(path) for path in run.attempt_paths()]
    setup = {name: spec[name] for name in ("model", "data", "precision", "ghost_batch", "batch")} | {
        "model_args": privacy.without_names(json.dumps(spec["model_args"], sort_keys=True)),
        "model_version": " ".join([str(spec["revision"]), *(digest[:8] for digest in run.source_digests()[:1])]),
        "fingerprint": record["data"]["fingerprint"],
        "train_images": min(record["data"]["train_images"], spec.get("train_images", float("inf"))),
        "image_size": spec["transform"]["image_size"],
        "augmentation": spec["transform"]["augmentation"],
        "optimizer": spec["optimizer"]["name"],
        "sync": json.dumps({name: value for name, value in spec.get("sync", {}).items() if name != "workers"}),
    }
    for row in read_rows(run.metrics_csv):
        end = int(row["step"])
        start = end - end // int(row["epoch"])
        # A later attempt writes again all the rows after the step from which it resumed.
        attempt = next((each for each in reversed(attempts) if each["first_step"] < end), None)
        if attempt and attempt["first_step"] <= start:
            nodes = len(attempt["hosts"]) if "hosts" in attempt else attempt.get("nodes", 1)
            yield setup | {
                **{name: attempt[name] for name in ("number_type", "compiled", "decoder", "threads")},
                "all_reduce": attempt.get("all_reduce", "backend"),
                "parallel": attempt.get("parallel", "data"),
                "shares": "uneven" if len(set(attempt.get("shares", ()))) > 1 else "even",
                "hardware": " + ".join(attempt["devices"]),
                "network": attempt.get("transport") or "unknown" if nodes > 1 else ONE_NODE,
                "nodes": nodes,
                "ranks": int(row["ranks"]),
                "start_up": attempt["first_step"] == start,
                "images_per_s": float(row["images_per_s"]),
                "epoch_s": float(row["train_s"]),
                "data_wait_s": float(row["data_wait_s"]),
                "run": run.id,
            }


def measure(stores: Sequence[Store]) -> pd.DataFrame:
    """A point for each set-up, batch and placement: the median of its epochs."""
    folders = [path.parent for store in dict.fromkeys(stores) for path in sorted(store.root.glob("runs/*/spec.json"))]
    timed = [run for run in map(Run, folders) if not run.was_simulated()]
    epochs = pd.DataFrame([epoch for run in timed for epoch in _epochs(run)])
    if epochs.empty:
        roots = ", ".join(str(store.root) for store in stores)
        where = " on real hardware" if len(timed) < len(folders) else ""
        raise UserError(f"no run in {roots} has trained a whole epoch{where}")
    keys = [*SETUP, "batch", "ranks", "network"]
    epochs = epochs[~epochs["start_up"] | epochs.groupby(keys)["start_up"].transform("all")]
    points = epochs.groupby(keys, as_index=False).agg(
        nodes=("nodes", "max"),
        threads=("threads", lambda counts: "/".join(map(str, sorted(set(counts))))),
        images_per_s=("images_per_s", "median"),
        images_per_s_min=("images_per_s", "min"),
        images_per_s_max=("images_per_s", "max"),
        epoch_s=("epoch_s", "median"),
        data_wait_s=("data_wait_s", "median"),
        epochs=("run", "size"),
        start_up=("start_up", "all"),
        runs=("run", lambda ids: " ".join(sorted(set(ids)))),
    )
    return points.assign(images_per_rank=points["batch"] / points["ranks"])


def _lines(points: pd.DataFrame, fixed: str) -> Iterator[pd.DataFrame]:
    """A point on one node is the baseline of each network's line, unless that line has the same ranks."""
    for _, group in points.groupby([*SETUP, fixed]):
        for network in sorted(set(group["network"]) - {ONE_NODE}) or [ONE_NODE]:
            own = group[group["network"] == network]
            baseline = group[(group["network"] == ONE_NODE) & ~group["ranks"].isin(own["ranks"])]
            if len(line := pd.concat([baseline, own]).sort_values("ranks")) > 1:
                yield line


def _label(line: pd.DataFrame, kind: str, details: list[str]) -> str:
    last = line.iloc[-1]
    size = f"{last['images_per_rank']:g} images per rank" if kind == "weak" else f"batch {last['batch']}"
    work = [f"{last['model']}, {last['data']}, {last['image_size']} px, {last['number_type']}, {size}"]
    networks = [f"nodes joined by {name}" for name in sorted(set(line["network"]) - {ONE_NODE})] or [ONE_NODE]
    threads = ", ".join(line["threads"] if line["threads"].nunique() > 1 else [last["threads"]])
    where = f"{last['hardware']}; threads per rank: {threads}; {networks[0]}"
    return "; ".join([*work, *(f"{name} {last[name]}" for name in details), where])


def arrange(points: pd.DataFrame) -> pd.DataFrame:
    """A row for each point of each line, and for each point that is on none."""
    lines = [(kind, line) for kind, fixed in HELD_FIXED.items() for line in _lines(points, fixed)]
    matched = {index for _, line in lines for index in line.index}
    lines += [(UNMATCHED, points.loc[[index]]) for index in points.index if index not in matched]
    differing = points.groupby(ALWAYS_SHOWN)[DETAILS].transform("nunique") > 1
    rows = []
    for kind, line in lines:
        per_rank = line["images_per_s"] / line["ranks"]
        label = _label(line, kind, [name for name in DETAILS if differing.loc[line.index[0], name]])
        efficiency = float("nan") if kind == UNMATCHED else (100 * per_rank / per_rank.iloc[0]).round(1)
        rows.append(line.assign(scaling=kind, line=label, efficiency=efficiency))
    table = pd.concat(rows, ignore_index=True)
    first = ["scaling", "line", "ranks", "nodes", "batch", "images_per_rank", *PANELS, "efficiency"]
    return table[[*first, *table.columns.drop(first)]]


def _draw_line(panels: Sequence[Axes], line: pd.DataFrame, index: int) -> None:
    colour, marker, ranks = style.colour(index), style.marker(index), line["ranks"]
    cold = line[line["start_up"]]
    for axes, column in zip(panels, [*PANELS, "efficiency"], strict=False):
        label = textwrap.fill(line["line"].iloc[0], LEGEND_WIDTH) if axes is panels[0] else None
        axes.plot(ranks, line[column], color=colour, marker=marker, label=label)
        axes.plot(cold["ranks"], cold[column], color=colour, marker=marker, mfc="white", linestyle="")
    panels[0].vlines(ranks, line["images_per_s_min"], line["images_per_s_max"], color=colour, linewidth=1)
    panels[0].plot(ranks, line["images_per_s"].iloc[0] * ranks / ranks.iloc[0], ":", color=colour, linewidth=1)


def _draw_kind(part: SubFigure, table: pd.DataFrame, kind: str) -> None:
    panels = list(part.subplots(1, 2 if kind == UNMATCHED else 3, squeeze=False).flat)
    for index, (_, line) in enumerate(table.groupby("line", sort=False)):
        _draw_line(panels, line, index)
    for axes, label in zip(panels, [*PANELS.values(), "efficiency (%)"], strict=False):
        style.doubling_axis(axes, sorted(set(table["ranks"])), "ranks")
        axes.set_ylabel(label)
    for axes in panels[:2]:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high > 5 * low else range(1, 10)))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axes.yaxis.set_minor_locator(NullLocator())
    for axes in panels[2:]:
        axes.axhline(100, color="0.35", linestyle=":", linewidth=1)
        axes.set_ylim(0, 1.08 * table["efficiency"].max())
    part.suptitle(TITLES[kind])
    part.legend(loc="outside lower left", fontsize=8)


def scaling_figure(table: pd.DataFrame) -> Figure:
    kinds = [kind for kind in HELD_FIXED if kind in set(table["scaling"])] or [UNMATCHED]
    tables = [table[table["scaling"] == kind] for kind in kinds]
    heights = [3.3 + 0.18 * sum(len(label) // LEGEND_WIDTH + 1 for label in set(each["line"])) for each in tables]
    figure = Figure(figsize=(11, sum(heights) + 0.5), layout="constrained")
    parts = figure.subfigures(len(kinds), 1, squeeze=False, height_ratios=heights)
    for part, each, kind in zip(parts.flat, tables, kinds, strict=True):
        _draw_kind(part, each, kind)
    note = (
        "Medians over epochs, without validation. Bars: range. Hollow: only first epochs, which include start-up. "
        "Dotted: perfect scaling from a line's fewest ranks."
    )
    if left_out := len(table) - sum(map(len, tables)):
        note += f"\nPoints that are on no line, and only in the CSV: {left_out}."
    figure.supxlabel(note, fontsize=8, color="0.35")
    return figure


def write_scaling(folders: Sequence[Path]) -> list[Path]:
    """From the runs of all these results folders, into the first."""
    stores = [Store(folder.expanduser().resolve()) for folder in folders]
    for store in stores:
        if not (store.root / "runs").is_dir():
            raise UserError(f"{store.root} holds no runs")
    table, data = arrange(measure(stores)), stores[0].root / "tables" / "scaling.csv"
    write_text(data, tables.csv(table))
    with style.house_style():
        return [data, *style.save(scaling_figure(table), stores[0].root / "figures", "scaling")]
