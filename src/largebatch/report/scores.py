"""Each cell's runs and its score, read from a results folder alone."""

import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from largebatch import catalogue
from largebatch.papers.table import Cell, Published, Table
from largebatch.spec import RunSpec
from largebatch.store import DataRecord, Run, Store, read_rows


@dataclass(frozen=True)
class Score:
    cell: Cell
    states: list[str]  # per seed: finished, diverged, unfinished, superseded or missing
    values: list[float]  # of the finished seeds
    runs: list[Run]
    published: Published | None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def state(self) -> str:
        """The state that all seeds share, or how many are in each: "2 finished, 1 diverged"."""
        counts = Counter(self.states)
        ordered = sorted(counts, key=lambda state: (state != "finished", state))
        return ordered[0] if len(counts) == 1 else ", ".join(f"{counts[state]} {state}" for state in ordered)


@dataclass(frozen=True)
class Scores:
    table: Table
    cells: list[Score]
    notes: list[str]


def score_table(table: Table, store: Store, fingerprints: Mapping[str, str] | None = None) -> Scores:
    """`fingerprints` says, by data name, which data is meant where the folder holds runs on several."""
    specs = [cell.specs() for cell in table.cells]
    chosen: dict[tuple[str, ...], DataRecord] = {}
    notes: list[str] = []
    for lineage in dict.fromkeys(_lineage(seeds[0]) for seeds in specs):
        runs = [
            run for seeds in specs if _lineage(seeds[0]) == lineage for spec in seeds for run in store.find(spec.hash)
        ]
        wanted = (fingerprints or {}).get(lineage[0]) if len(lineage) == 1 else None
        if data := _choose_data(lineage[0], runs, wanted, notes):
            chosen[lineage] = data
    cells = [
        _score(table, cell, seeds, store, chosen.get(_lineage(cell.spec)))
        for cell, seeds in zip(table.cells, specs, strict=True)
    ]
    if any(cell.published and not score.published for cell, score in zip(table.cells, cells, strict=True)):
        notes.append("Published values are left out: these runs are not the paper's experiment on its full data.")
    if table.scale != "paper":
        notes.append(
            SCALE_NOTES[table.scale].format(models=", ".join(dict.fromkeys(cell.spec.model for cell in table.cells)))
        )
    if any("superseded" in score.states for score in cells):
        notes.append("Superseded runs were trained before a fix that changes their results, and are not scored.")
    return Scores(table, cells, notes)


SCALE_NOTES = {
    "small": "Small scale ({models}): not comparable with the paper's values.",
    "smoke": "Smoke scale ({models}, two steps): it shows that the runs work, and the values mean nothing.",
}


def _lineage(spec: RunSpec) -> tuple[str, ...]:
    """The names of the data that a run and its parents saw."""
    return tuple(dict.fromkeys((spec.data, *(_lineage(spec.parent) if spec.parent else ()))))


def _is_full(name: str, data: DataRecord) -> bool:
    return name in catalogue.DATA_SETS and catalogue.DATA_SETS[name].counts == data.counts


def _choose_data(name: str, runs: list[Run], wanted: str | None, notes: list[str]) -> DataRecord | None:
    """One data set for the whole table: the one asked for, else the paper's, else the one with most results."""
    found = {run.id.partition("-")[2]: run for run in runs}
    results = Counter(run.id.partition("-")[2] for run in runs if run.result())
    candidates = [run.data() for fingerprint, run in sorted(found.items()) if wanted in (None, fingerprint)]
    data = max(candidates, key=lambda data: (_is_full(name, data), results[data.fingerprint]), default=None)
    if data and (len(found) > 1 or not _is_full(name, data)):
        notes.append(
            f"Data: {name} with {data.train_images:,} training images in {data.classes} classes "
            f"(fingerprint {data.fingerprint})."
        )
    if len(found) > bool(data):
        notes.append(f"Runs on other data named {name} are left out. Choose with --data {name}=PACK.")
    return data


def _score(table: Table, cell: Cell, specs: list[RunSpec], store: Store, data: DataRecord | None) -> Score:
    states, values, runs = [], [], []
    sources: set[str] = set()
    for spec in specs:
        run = next((run for run in store.find(spec.hash) if data and run.id.endswith(data.fingerprint)), None)
        if run is None:
            states.append("superseded" if any(map(store.find, spec.superseded_hashes)) else "missing")
            continue
        run.record()  # refuses a later format
        if sources and not sources & set(run.source_digests()):
            states.append("of another model source")
            continue
        sources |= set(run.source_digests())
        result = run.result()
        errors = [float(row["val_top1_error"]) for row in read_rows(run.metrics_csv)]
        states.append(result["state"] if result else "unfinished")
        if states[-1] == "finished" and len(errors) != spec.epochs:
            states[-1] = "with a damaged log"
        elif states[-1] == "finished":
            values.append(cell.metric(errors))
        runs.append(run)
    comparable = table.scale == "paper" and (data is None or _is_full(cell.spec.data, data))
    return Score(cell, states, values, runs, cell.published if comparable else None)
