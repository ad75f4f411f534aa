"""Each cell's runs and its score, read from a results folder alone."""

import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import NamedTuple

from largebatch import catalogue
from largebatch.papers.published import Published
from largebatch.papers.table import NAMED_RUNS, Cell, Table
from largebatch.report.reading import TIMED_COLUMNS, Damaged, Logs
from largebatch.report.sources import of_another_source
from largebatch.report.timings import Timings, Whereabouts
from largebatch.spec import PARENT_FIELDS, RunSpec
from largebatch.store import DataRecord, Run, Store, data_fingerprint

OTHER_SOURCE = "of another model source"
SCALE_NOTES = {
    "small": "Small scale ({models}): not comparable with the paper's values.",
    "smoke": "Smoke scale ({models}, two steps): it shows that the runs work, and the values mean nothing.",
}


@dataclass
class Score:
    cell: Cell
    published: Published | None
    states: list[str] = field(default_factory=list)  # per seed: finished, diverged, unfinished, missing...
    values: list[float] = field(default_factory=list)  # of the finished seeds
    runs: list[Logs] = field(default_factory=list)
    training_runs: list[Logs] = field(default_factory=list)  # the same, or else those that they measure
    predicted: float | None = None  # by the cost model, whether or not it was measured
    shared_cores: bool = False

    @cached_property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @cached_property
    def std(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def state(self) -> str:
        """The state that all seeds share, or how many are in each: "2 finished, 1 diverged"."""
        if self.cell.metric.log == "calculated":
            return "calculated"
        if self.predicted is not None and set(self.states) <= {"missing", "without its baseline"}:
            return "predicted"
        counts = Counter(self.states)
        ordered = sorted(counts, key=lambda state: (state != "finished", state))
        return ordered[0] if len(counts) == 1 else ", ".join(f"{counts[state]} {state}" for state in ordered)

    @property
    def outcomes(self) -> list[float]:
        """The values, with each diverged seed at chance where the metric has such a level."""
        metric = self.cell.metric
        if not (metric.counts_errors and self.training_runs):
            return self.values
        chance = 100 / self.training_runs[0].data.classes
        return self.values + [chance if metric.is_accuracy else 100 - chance] * self.states.count("diverged")


@dataclass(frozen=True)
class Scores:
    table: Table
    cells: list[Score]
    notes: list[str]

    @cached_property
    def by_place(self) -> dict[tuple[str, str], Score]:
        return {score.cell.place: score for score in self.cells}


class Seed(NamedTuple):
    spec: RunSpec
    run: Logs | None
    trained: Logs | None  # the same run, or the one that it measures
    pinned: list[Logs]  # those of these and of their ancestors that are of the user's own model


class Scorer:
    """It reads each run once, however many tables hold it.

    `fingerprints` says, by data name, which data is meant where the folder holds runs on several.
    """

    def __init__(
        self, store: Store, fingerprints: Mapping[str, str] | None = None, here: Whereabouts | None = None
    ) -> None:
        self.store, self.fingerprints, self.here = store, fingerprints or {}, here
        self._logs = cache(Logs)

    def score(self, table: Table) -> Scores:
        notes: list[str] = []
        found: dict[str, dict[Logs, RunSpec]] = {}
        for cell in table.cells:
            for spec in (each for seed in cell.specs() for each in (seed, seed.trained)):
                found.setdefault(_data_key(cell), {}).update(dict.fromkeys(self._find(spec, cell), spec))
        chosen = {}
        for key, cell in {_data_key(cell): cell for cell in table.cells}.items():
            runs = found.get(key, {})
            chosen[key] = _choose_data(cell.spec.data, list(runs), self._on_meant_data(table, cell, runs), notes)
        timed = [run for key, runs in found.items() for run in runs if run.data == chosen[key] and run.setup]
        timings = Timings([run for run in timed if not run.simulated], self.here, notes)
        seeds = {cell.place: self._seeds(cell, chosen[_data_key(cell)], timings) for cell in table.cells}
        other_source = _other_sources(table, seeds, notes)
        cells = [
            self._score(table, cell, chosen[_data_key(cell)], seeds[cell.place], other_source[cell.place])
            for cell in table.cells
        ]
        _to_units(cells, timings, chosen)
        if timings.model and (first := next((each for each in cells if each.state == "predicted"), None)):
            basis = timings.model.basis(first.cell.spec)
            notes.append(f"Predicted values are the cost model's, for ranks with cores of their own: {basis}.")
        if any(score.cell.published and not score.published for score in cells):
            notes.append("Published values are left out: these runs are not the paper's experiment on its full data.")
        if table.scale != "paper":
            models = ", ".join(dict.fromkeys(cell.spec.model for cell in table.cells))
            notes.append(SCALE_NOTES[table.scale].format(models=models))
        if any(run.simulated for runs in found.values() for run in runs):
            notes.append("Some runs were made on a simulated GPU. Their times are left out.")
        if any(OTHER_SOURCE in score.states for score in cells):
            notes.append("Runs of another version of the model are not scored; see `revision` and --same-model.")
        if any("superseded" in score.states for score in cells):
            notes.append("Superseded runs were trained before a fix that changes their results, and are not scored.")
        fingerprints = {lineage(cell.spec): chosen[_data_key(cell)] for cell in table.cells if not cell.fingerprint}
        return Scores(replace(table, fingerprints=_fingerprints(fingerprints)), cells, notes)

    def _find(self, spec: RunSpec, cell: Cell) -> list[Logs]:
        start = f"{spec.hash}-{cell.fingerprint or ''}"
        return [self._logs(run) for run in self.store.find(spec.hash) if run.id.startswith(start)]

    def _on_meant_data(self, table: Table, cell: Cell, runs: Mapping[Logs, RunSpec]) -> list[Logs]:
        """Packs that the options name decide. Within those, the data that the table was stored with is preferred."""
        if table.source == NAMED_RUNS:
            return list(runs)
        on_named = [run for run, spec in runs.items() if self._saw_named_data(run.run, spec)]
        stored = table.fingerprints.get(_data_key(cell))
        on_stored = [run for run in on_named if stored in (None, run.data.fingerprint)]
        names_a_pack = any(name in self.fingerprints for name in lineage(cell.spec).split("\n"))
        return on_stored or (on_named if names_a_pack else [])

    def _saw_named_data(self, run: Run, spec: RunSpec) -> bool:
        """Whether the run and its ancestors saw the packs that `fingerprints` names."""
        if not self.fingerprints or (spec.parents and not (run.path / "spec.json").exists()):
            return True
        parent_ids = filter(None, map(self._logs(run).record.get, PARENT_FIELDS)) if spec.parents else ()
        parents = [self.store.run(name) for name in parent_ids]
        own = self.fingerprints.get(spec.data)
        if own and run.fingerprint != data_fingerprint(spec, own, [parent.fingerprint for parent in parents]):
            return False
        return all(map(self._saw_named_data, parents, spec.parents))

    def _seeds(self, cell: Cell, data: DataRecord | None, timings: Timings) -> list[Seed]:
        def run_of(spec: RunSpec) -> Logs | None:
            runs = (run for run in self._find(spec, cell) if run.data == data)
            return next((run for run in runs if not spec.timing or run in timings.runs), None)

        seeds = []
        for spec in cell.specs():
            run, trained = run_of(spec), run_of(spec.trained)
            start = run or trained
            seeds.append(Seed(spec, run, trained, [each for each in self._line(start) if each.pin] if start else []))
        return seeds

    def _line(self, run: Logs) -> list[Logs]:
        """The run and its ancestors."""
        return [run, *(each for parent in self._parents(run) for each in self._line(parent))]

    def _score(
        self, table: Table, cell: Cell, data: DataRecord | None, seeds: list[Seed], other_source: set[Logs]
    ) -> Score:
        comparable = table.scale == "paper" and (data is None or _is_full(cell.spec.data, data))
        score = Score(cell, cell.published if comparable else None)
        for spec, run, trained, pinned in seeds:
            if other_source.intersection(pinned):
                score.states.append(OTHER_SOURCE)
                continue
            score.runs += [run] if run else []
            score.training_runs += [trained] if trained else []
            if trained and _diverged(trained):
                score.states.append("diverged")
            elif run and not run.result and any(_diverged(parent) for parent in self._parents(run)):
                score.states.append("with a diverged parent")
            elif run is None:
                score.states.append("superseded" if any(map(self.store.find, spec.superseded_hashes)) else "missing")
            else:
                score.states.append(_read_into(score, run, spec))
        if (parent := cell.spec.parent) and parent.data != cell.spec.data:
            full = all(_is_full(parent.data, each.data) for run in score.runs for each in self._parents(run))
            score.published = score.published if full else None
        return score

    def _parents(self, run: Logs) -> list[Logs]:
        parents = (self.store.run(name) for name in map(run.record.get, PARENT_FIELDS) if name)
        return [self._logs(parent) for parent in parents if (parent.path / "spec.json").exists()]


def _data_key(cell: Cell) -> str:
    """Cells with equal keys are scored on the same data."""
    return "\n".join(filter(None, (lineage(cell.spec), cell.fingerprint)))


def _other_sources(
    table: Table, seeds: Mapping[tuple[str, str], list[Seed]], notes: list[str]
) -> dict[tuple[str, str], set[Logs]]:
    """For each cell, its runs that are of another version of the user's model than the one asked for, or than the
    table's other runs. Runs that were named one by one need agree only within their row."""
    unwanted, wanted = {}, {}
    for cell in table.cells:
        runs = [run for seed in seeds[cell.place] for run in seed.pinned]
        unwanted[cell.place] = {run for run in runs if run.pin and set(run.pin.digests) <= set(cell.other_models)}
        wanted[cell.place] = [run for run in runs if run not in unwanted[cell.place]]
    minority = of_another_source(run for runs in wanted.values() for run in runs)
    if table.source == NAMED_RUNS:
        notes += ["The rows come from different versions of a model's source."] * bool(minority)
        return {place: unwanted[place] | of_another_source(wanted[place]) for place in wanted}
    return {place: unwanted[place] | minority for place in wanted}


def _diverged(run: Logs) -> bool:
    return (run.result or {}).get("state") == "diverged"


def _to_units(scores: list[Score], timings: Timings, data: Mapping[str, DataRecord | None]) -> None:
    """Add the predictions, divide by the baselines, and scale."""
    by_place = {score.cell.place: score for score in scores}
    for score in scores:
        cell, metric = score.cell, score.cell.metric
        predicted = timings.predict(cell.spec, metric, data[_data_key(cell)])
        timed = score.runs
        if cell.relative_to:
            other = by_place[cell.relative_to]
            timed = timed + other.runs
            measured = [value for run in other.runs if run.result and (value := run.value(metric))]
            if not measured:
                score.states = ["without its baseline" if state == "finished" else state for state in score.states]
            score.values = [value / statistics.fmean(measured) for value in score.values if measured]
            baseline = timings.predict(other.cell.spec, metric, data[_data_key(other.cell)])
            predicted = predicted / baseline if predicted and baseline else None
        score.values = [metric.factor * value + metric.offset for value in score.values]
        score.predicted = None if predicted is None else metric.factor * predicted + metric.offset
        score.shared_cores = any((run.result or {}).get("shared_cores") for run in timed)


def _choose_data(name: str, runs: list[Logs], candidates: list[Logs], notes: list[str]) -> DataRecord | None:
    """One data set for the whole table, among the candidates': the paper's, else the one with most results."""
    found = {run.data.fingerprint for run in runs}
    results = Counter(run.data.fingerprint for run in runs if run.result)
    choices = sorted({run.data for run in candidates}, key=lambda data: data.fingerprint)
    data = max(choices, key=lambda data: (_is_full(name, data), results[data.fingerprint]), default=None)
    if data and (len(found) > 1 or not _is_full(name, data)):
        notes.append(
            f"Data: {name} with {data.train_images:,} training images in {data.classes} classes "
            f"(fingerprint {data.fingerprint})."
        )
    if len(found) > bool(data):
        notes.append(f"Runs on other data named {name} are left out. Choose with --data {name}=PACK.")
    return data


def _read_into(score: Score, run: Logs, spec: RunSpec) -> str:
    """Add the run's value if it has one. Returns its state."""
    if not run.result or run.result["state"] != "finished":
        return str(run.result["state"]) if run.result else "unfinished"
    log = "measure" if spec.measure else "timing" if spec.timing else "metrics"
    rows = spec.epochs if log == "metrics" else run.result["steps"]
    try:
        if run.rows(log) != rows:
            raise Damaged
        value = run.value(score.cell.metric)
    except Damaged:
        return "with a damaged log"
    if value is None and run.simulated and score.cell.metric.column in TIMED_COLUMNS:
        return "simulated"
    if value is None:
        return "short of the target" if score.cell.metric.target else "without this value"
    score.values.append(value)
    return "finished"


def lineage(spec: RunSpec) -> str:
    """The names of the data that a run and its parents saw, a line each."""
    return "\n".join(dict.fromkeys([spec.data, *(lineage(spec.parent).split("\n") if spec.parent else ())]))


def _fingerprints(chosen: Mapping[str, DataRecord | None]) -> dict[str, str]:
    return {names: data.fingerprint for names, data in chosen.items() if data}


def _is_full(name: str, data: DataRecord) -> bool:
    return name in catalogue.DATA_SETS and catalogue.DATA_SETS[name].counts == data.counts
