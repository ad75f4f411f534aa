"""The papers' published values, from published.csv."""

import csv
from functools import cache
from pathlib import Path

from largebatch.papers.table import Published


@cache
def _rows() -> list[dict[str, str]]:
    with (Path(__file__).parent / "published.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def published(paper: str, table: str, batch: int, **settings: object) -> Published:
    """The one value of that table at that batch size whose setting has all of `settings`."""
    wanted = {f"{name}={value}" for name, value in settings.items()}
    (row,) = (
        row
        for row in _rows()
        if (row["paper"], row["table"], row["batch"]) == (paper, table, str(batch))
        and wanted <= set(row["setting"].split(";"))
    )
    return Published(float(row["value"]), float(row["std"]) if row["std"] else None, f"{row['source']}, {table}")
