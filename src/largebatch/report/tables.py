"""A scored table as Markdown, CSV and LaTeX."""

import math
import re
from pathlib import Path

import pandas as pd

from largebatch.files import csv_text, write_text
from largebatch.report.latex import latex_text
from largebatch.report.scores import Score, Scores
from largebatch.report.timings import SHARED_MARK
from largebatch.report.verdicts import AGREEMENT_RULE, agreement, verdicts
from largebatch.store import Store

PAGE_CHARACTERS, PAGE_LINES = 92, 48


def frame(scores: Scores) -> pd.DataFrame:
    """A line per cell, run or not."""
    return pd.DataFrame(
        {
            "row": score.cell.row,
            "column": score.cell.column,
            "metric": score.cell.metric.name,
            "mean": score.mean,
            "std": score.std,
            "seeds": len(score.values),
            "state": score.state,
            "predicted": score.predicted,
            "shared_cores": score.shared_cores or None,
            "published": score.published and score.published.value,
            "published_std": score.published and score.published.std,
            "source": score.published and score.published.source,
            "agreement": agreement(score),
            "batch": score.cell.spec.trained.batch,
            "epochs": score.cell.spec.trained.epochs,
            "runs": " ".join(logs.run.id for logs in score.runs),
        }
        for score in scores.cells
    )


def measured_text(score: Score) -> str:
    value = score.predicted if score.state in ("predicted", "calculated") else score.mean
    if value is None:
        return score.state
    decimals = score.cell.metric.decimals
    if decimals is None:
        decimals = max(0, 2 - math.floor(math.log10(abs(value) or 1)))
    if score.mean is None:
        return f"{value:z.{decimals}f} ({score.state})"
    spread = "" if score.std is None else f" ± {score.std:.{decimals}f}"
    seeds = f"n={len(score.values)}" if score.state == "finished" else score.state
    return f"{score.mean:z.{decimals}f}{spread} ({seeds}){SHARED_MARK * score.shared_cores}"


def published_text(score: Score) -> str:
    if score.published is None:
        return ""
    text = " ± ".join(filter(None, (score.published.printed, score.published.printed_std)))
    return f"{text} ({verdict})" if (verdict := agreement(score)) else text


def grid(scores: Scores) -> list[list[str]]:
    """The table as a reader sees it, header first."""
    by_place = scores.by_place
    columns = []
    for name in dict.fromkeys(column for _, column in by_place):
        columns.append((name, name, measured_text))
        if any(score.published for score in scores.cells if score.cell.column == name):
            columns.append((f"{name}, published", name, published_text))
    body = [
        [row, *(show(by_place[row, name]) if (row, name) in by_place else "" for _, name, show in columns)]
        for row in dict.fromkeys(row for row, _ in by_place)
    ]
    return [["", *(heading for heading, _, _ in columns)], *body]


def caption(scores: Scores) -> list[str]:
    metrics = dict.fromkeys(score.cell.metric for score in scores.cells)
    measured, calculated = (
        "; ".join(dict.fromkeys(each.description for each in metrics if (each.log == "calculated") == kind))
        for kind in (False, True)
    )
    sources = "; ".join(dict.fromkeys(score.published.source for score in scores.cells if score.published))
    repeats = " A timing's seeds are separate launches." * any(each.log == "timing" for each in metrics)
    lines = [f"Measured: {measured}. Mean ± standard deviation over n finished seeds.{repeats}"]
    lines += [f"Calculated: {calculated}."] if calculated else []
    lines += [f"Published: {sources}."] if sources else []
    lines += [AGREEMENT_RULE] if any(map(agreement, scores.cells)) else []
    return lines + list(scores.table.notes) + scores.notes


def findings(scores: Scores) -> list[str]:
    """The claims on which there are runs."""
    return [str(verdict) for verdict in verdicts(scores) if verdict.evidence]


def _one_line(text: str) -> str:
    return " ".join(text.split())


def markdown(scores: Scores) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", _one_line(text))

    header, *body = ([escape(text) for text in line] for line in grid(scores))
    lines = [f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body]]
    claims = "\n".join(f"- {escape(text)}" for text in findings(scores))
    parts = [f"# {escape(scores.table.title)}", "\n".join(lines), *map(escape, caption(scores)), claims]
    return "\n\n".join(filter(None, parts)) + "\n"


def _stacked(scores: Scores) -> list[list[str]]:
    """A line per cell, for a table that is too wide for a page. Cells with neither runs nor a paper's value go."""
    cells = [score for score in scores.cells if score.state != "missing" or score.published] or scores.cells
    compared = any(score.published for score in cells)
    lines = [[*score.cell.place, measured_text(score), published_text(score)] for score in cells]
    return [line[: 3 + compared] for line in [["", "", "measured", "published"], *lines]]


def latex(scores: Scores) -> str:
    """Floats that need no package: one, or more if a page cannot hold it."""

    def escape(text: str) -> str:
        return latex_text(_one_line(text))

    lines, labels = grid(scores), 1
    if sum(max(map(len, column)) + 3 for column in zip(*lines, strict=True)) > PAGE_CHARACTERS and len(lines[0]) > 3:
        lines, labels = _stacked(scores), 2
    header, *body = (" & ".join(map(escape, line)) + r" \\" for line in lines)
    floats = []
    for start in range(0, len(body), PAGE_LINES):
        text = "Continued." if start else escape(" ".join(caption(scores)))
        floats += [
            r"\begin{table}",
            r"\centering\scriptsize",
            rf"\caption{{{escape(scores.table.title)}. {text}}}",
            rf"\begin{{tabular}}{{{'l' * labels}{'r' * (len(lines[0]) - labels)}}}",
            *(r"\hline", header, r"\hline", *body[start : start + PAGE_LINES], r"\hline"),
            r"\end{tabular}",
            r"\end{table}",
        ]
    return "\n".join(floats) + "\n"


def csv(table: pd.DataFrame) -> str:
    safe = table.map(lambda value: csv_text(value) if isinstance(value, str) else value)
    return safe.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def texts(scores: Scores) -> dict[str, str]:
    return {"md": markdown(scores), "csv": csv(frame(scores)), "tex": latex(scores)}


def write_table(scores: Scores, store: Store) -> list[Path]:
    paths = []
    for suffix, text in texts(scores).items():
        paths.append(store.root / "tables" / f"{scores.table.file_stem}.{suffix}")
        write_text(paths[-1], text)
    return paths
