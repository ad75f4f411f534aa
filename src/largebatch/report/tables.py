"""A scored table as Markdown, CSV and LaTeX."""

import re
from pathlib import Path

import pandas as pd

from largebatch.files import csv_text, write_text
from largebatch.report.scores import Score, Scores
from largebatch.store import Store

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}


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
            "published": score.published and score.published.value,
            "published_std": score.published and score.published.std,
            "source": score.published and score.published.source,
            "batch": score.cell.spec.batch,
            "runs": " ".join(run.id for run in score.runs),
        }
        for score in scores.cells
    )


def _ours(score: Score) -> str:
    if score.mean is None:
        return score.state
    spread = "" if score.std is None else f" ± {score.std:.2f}"
    seeds = f"n={len(score.values)}" if score.state == "finished" else score.state
    return f"{score.mean:.2f}{spread} ({seeds})"


def _published(score: Score) -> str:
    if score.published is None:
        return ""
    value, std = score.published.value, score.published.std
    return f"{value:.2f} ± {std:.2f}" if std else str(value)


def grid(scores: Scores) -> list[list[str]]:
    """The table as a reader sees it, header first."""
    by_place = {(score.cell.row, score.cell.column): score for score in scores.cells}
    columns = []
    for name in dict.fromkeys(column for _, column in by_place):
        columns.append((name, name, _ours))
        if any(score.published for score in scores.cells if score.cell.column == name):
            columns.append((f"{name}, published", name, _published))
    body = [
        [row, *(show(by_place[row, name]) if (row, name) in by_place else "" for _, name, show in columns)]
        for row in dict.fromkeys(row for row, _ in by_place)
    ]
    return [["", *(heading for heading, _, _ in columns)], *body]


def caption(scores: Scores) -> list[str]:
    metrics = "; ".join(dict.fromkeys(score.cell.metric.description for score in scores.cells))
    sources = "; ".join(dict.fromkeys(score.published.source for score in scores.cells if score.published))
    lines = [f"Measured: {metrics}. Mean ± standard deviation over n finished seeds."]
    return lines + ([f"Published: {sources}."] if sources else []) + scores.notes


def _one_line(text: str) -> str:
    return " ".join(text.split())


def markdown(scores: Scores) -> str:
    def escape(text: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", _one_line(text))

    header, *body = ([escape(text) for text in line] for line in grid(scores))
    lines = [f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *body]]
    return "\n\n".join([f"# {escape(scores.table.title)}", "\n".join(lines), *map(escape, caption(scores))]) + "\n"


def latex(scores: Scores) -> str:
    """A float that needs no package."""

    def escape(text: str) -> str:
        return _one_line(text).translate(str.maketrans(_LATEX))

    header, *body = (" & ".join(map(escape, line)) + r" \\" for line in grid(scores))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape(scores.table.title)}. {escape(' '.join(caption(scores)))}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(grid(scores)[0]) - 1)}}}",
        *(r"\hline", header, r"\hline", *body, r"\hline"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def csv(table: pd.DataFrame) -> str:
    safe = table.map(lambda value: csv_text(value) if isinstance(value, str) else value)
    return safe.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def write_table(scores: Scores, store: Store) -> list[Path]:
    texts = {"md": markdown(scores), "csv": csv(frame(scores)), "tex": latex(scores)}
    paths = [store.root / "tables" / f"{scores.table.file_stem}.{suffix}" for suffix in texts]
    for path, text in zip(paths, texts.values(), strict=True):
        write_text(path, text)
    return paths
