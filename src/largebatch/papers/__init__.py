"""The papers' recipes, tables and published values."""

from largebatch.papers import demo, goyal, goyal_speed, hoffer, keskar, krizhevsky, li, sync_methods, you, you_speed  # noqa: F401 (they add to their papers)
from largebatch.papers.table import Definition

_PAPERS = (goyal.PAPER, you.PAPER, krizhevsky.PAPER, li.PAPER, hoffer.PAPER, keskar.PAPER)
TABLES: dict[str, Definition] = {
    each.name: each
    for each in [demo.table, *(each for paper in _PAPERS for each in paper.definitions), sync_methods.table]
}
