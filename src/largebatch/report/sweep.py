"""A sweep: how far one run's batch can grow. Its grid follows from the results so far, and from nothing else."""

import itertools
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from largebatch.errors import UserError, unknown
from largebatch.papers.metrics import COSTS, FINAL_ACCURACY, to_target
from largebatch.papers.plots import Curves, Points, Quantity
from largebatch.papers.table import Cell, Claim, Table
from largebatch.recipe import OPTIMIZERS
from largebatch.report.scores import Score, Scorer, lineage
from largebatch.report.verdicts import bounds
from largebatch.spec import RunSpec
from largebatch.store import DataRecord

RULES = ("linear", "sqrt", "none")
MIN_SEEDS = 3  # below them, the baseline's spread says too little
MAX_DEVIATION = 2.5  # points
DOUBLINGS = 5
MIN_STEPS_PER_EPOCH = 8
FURTHEST_RATE = 3  # in doublings from the rules' rates
NOISE_SAMPLES = 24
MAX_CELLS = 1000
ACCURACY = "top-1 accuracy"
NOISE = Quantity("gradient noise scale (images)", (("noise_scale", "measured"),), logarithmic=True)

SENTENCES = {
    "undecided": "Undecided: {}. More --seeds would decide.",
    "unsearched": "Undecided, since the best rate was the last one tried: {}. Move it with --optimizers NAME=RATE.",
    "lost": "Lost: {}.",
}


@dataclass(frozen=True)
class Search:
    """What the user may choose."""

    batches: tuple[int, ...] = ()
    rules: tuple[str, ...] = ("linear", "sqrt")
    optimizers: Mapping[str, float | None] = field(default_factory=dict)  # each with its rate at the run's batch
    tolerance: float | None = None  # points of accuracy
    target: float | None = None  # accuracy


@dataclass(frozen=True)
class Trial:
    spec: RunSpec
    method: str

    @property
    def row(self) -> str:
        return f"batch {self.spec.batch}, {self.method}, rate {self.spec.rates.peak:.4g}"


@dataclass(frozen=True)
class Finding:
    """About one batch."""

    outcome: Literal["kept", "lost", "undecided", "unsearched"]
    best: Score
    scores: list[Score]


class Sweep:
    def __init__(self, name: str, run: RunSpec, data: DataRecord, search: Search, seeds: int) -> None:
        if run.measure:
            raise UserError("a sweep needs a run that trains, and this one has a [measure]")
        self.name, self.search, self.seeds = "sweep-" + re.sub(r"[^\w.+-]", "-", name)[:60], search, seeds
        self.data, self.fingerprints = data, {lineage(run): data.fingerprint}
        images = min(data.train_images, run.train_images or data.train_images)
        every = max(1, images // run.batch * run.epochs // NOISE_SAMPLES)
        self.baseline = Trial(
            run.replace(noise_every=None if run.workers else run.noise_every or every), f"{run.optimizer.name} as given"
        )
        self.batches = self._batches(run, images)
        for kind, names, valid in (("rule", search.rules, RULES), ("optimizer", search.optimizers, OPTIMIZERS)):
            if strange := [name for name in names if name not in valid]:
                raise UserError(f"--{kind}s: {unknown(kind, strange[0], valid)}")
        optimizers = search.optimizers or dict.fromkeys([run.optimizer.name, *["lars"] * (run.optimizer.name == "sgd")])
        self.bases = [_with_optimizer(run, optimizer, rate) for optimizer, rate in optimizers.items()]
        if len(self.batches) * len(self.bases) * len(search.rules) > MAX_CELLS:
            raise UserError(f"a sweep is limited to {MAX_CELLS:,} combinations of batch, optimizer and rule")

    def _batches(self, run: RunSpec, images: int) -> list[int]:
        usual = [run.batch << power for power in range(1, DOUBLINGS + 1)]
        batches = sorted(set(self.search.batches)) or [each for each in usual if each * MIN_STEPS_PER_EPOCH <= images]
        if not batches:
            raise UserError(f"{images:,} images leave too few steps at twice batch = {run.batch}; name --batches")
        if batches[0] <= run.batch:
            raise UserError(f"--batches: {batches[0]} is not above the run's own batch, {run.batch}")
        return batches

    def _table(self, cells: list[Cell], **parts: Any) -> Table:
        title = f"Sweep of {self.name.removeprefix('sweep-')} over batch sizes"
        return Table(self.name, title, cells, fingerprints=self.fingerprints, **parts)

    def _score(self, scorer: Scorer, trial: Trial) -> Score:
        cell = Cell(trial.row, ACCURACY, trial.spec, self.seeds, FINAL_ACCURACY, series=trial.method, one_parent=True)
        return scorer.score(self._table([cell])).cells[0]

    def _doubt(self, baseline: Score) -> str | None:
        """Why the baseline is no yardstick."""
        if "diverged" in baseline.states:
            return "the run itself diverges. Lower its rate first"
        if len(baseline.values) < MIN_SEEDS:
            return f"seed noise needs at least {MIN_SEEDS} finished seeds"
        if (baseline.std or 0) > MAX_DEVIATION and self.search.tolerance is None:
            return f"the run's own seeds deviate by {baseline.std:.1f} points. Steady it, or give a --tolerance"
        if min(baseline.values) < 100 / self.data.classes + 2 * self._tolerance(baseline):
            return "the run itself is not clearly above chance"
        return None

    def _tolerance(self, baseline: Score) -> float:
        """Seed noise: two deviations of the small batch's accuracy, and at least one validation image."""
        image = 100 / min(self.data.val_images, self.baseline.spec.val_images or math.inf)
        return max(2 * (baseline.std or 0), image) if self.search.tolerance is None else self.search.tolerance

    def _explore(self, scorer: Scorer, batch: int, baseline: Score) -> Finding:
        """The rules' rates, and further ones for each optimizer whose results fall short."""
        families = [_distinct(_scaled(base, batch, rule) for rule in self.search.rules) for base in self.bases]
        tolerance = self._tolerance(baseline)
        for rounds in itertools.count():
            scored = [[self._score(scorer, trial) for trial in family] for family in families]
            scores = [each for part in scored for each in sorted(part, key=lambda each: each.cell.spec.rates.peak)]
            best = max(scores, key=_mean)
            if self._doubt(baseline) or not all(map(_settled, scores)):
                return Finding("undecided", best, scores)
            short = [max(map(_mean, part)) < _mean(baseline) - tolerance for part in scored]
            further = [
                _neighbours(family, part) if falls_short else []
                for family, part, falls_short in zip(families, scored, short, strict=True)
            ]
            if not any(further):
                break
            if rounds == FURTHEST_RATE:
                if any(
                    more for more, part in zip(further, scored, strict=True) if max(map(_mean, part)) == _mean(best)
                ):
                    return Finding("unsearched", best, scores)
                break
            families = [family + more for family, more in zip(families, further, strict=True)]
        ranges = [(bounds(score.outcomes, baseline.values), score) for score in scores]
        if kept := [score for (low, _), score in ranges if low > -tolerance]:
            return Finding("kept", max(kept, key=_mean), scores)
        # An unsteady trial has wide bounds, but one that diverges is no way to keep the accuracy.
        lost = all(high <= -tolerance or "diverged" in score.states for (_, high), score in ranges)
        return Finding("lost" if lost else "undecided", best, scores)

    def table(self, scorer: Scorer) -> Table:
        baseline = self._score(scorer, self.baseline)
        findings = {batch: self._explore(scorer, batch, baseline) for batch in self.batches}
        doubt, tolerance, target = self._doubt(baseline), self._tolerance(baseline), self.search.target
        if target is None and baseline.values:  # one that every seed of the baseline reaches
            target = min(*baseline.values, _mean(baseline) - tolerance) if not doubt else min(baseline.values)
        costs = [] if target is None else [to_target(name, target) for name in COSTS]
        cells = [
            cell
            for score in (baseline, *(score for finding in findings.values() for score in finding.scores))
            for cell in (score.cell, *(replace(score.cell, column=each.label, metric=each) for each in costs))
        ]
        claims = [
            Claim(f"{cell.row.capitalize()} keeps the accuracy", cell.place, baseline.cell.place, -tolerance)
            for cell in (finding.best.cell for finding in findings.values() if not doubt)
        ]
        conclusion = f"Largest batch: undecided, because {doubt}." if doubt else self._conclusion(findings, tolerance)
        plots = (
            Points(logarithmic=tuple(each.name for each in costs)),
            Curves(suffix="-noise", quantities=(NOISE,), log="noise", x="step", x_label="step"),
        )
        notes = tuple(filter(None, (conclusion, _critical_batch(baseline, target))))
        return self._table(cells, claims=tuple(claims), plots=plots, notes=notes)

    def _conclusion(self, findings: dict[int, Finding], tolerance: float) -> str:
        largest = max((batch for batch, finding in findings.items() if finding.outcome == "kept"), default=None)
        keeps = f"shown to keep the accuracy, to within {tolerance:.2f} points"
        if largest is None:
            sentences = [f"No batch above {self.baseline.spec.batch} is {keeps}."]
        else:
            sentences = [f"Largest batch {keeps}: {findings[largest].best.cell.row.removeprefix('batch ')}."]
            sentences += ["It is the largest that was tried."] * (largest == self.batches[-1])
        for outcome, sentence in SENTENCES.items():
            if batches := [str(batch) for batch, finding in findings.items() if finding.outcome == outcome]:
                sentences.append(sentence.format(", ".join(batches)))
        return " ".join(sentences)


def _distinct(trials: Iterable[Trial]) -> list[Trial]:
    return list({trial.spec.hash: trial for trial in trials}.values())


def _settled(score: Score) -> bool:
    return len(score.outcomes) == len(score.states)


def _mean(score: Score) -> float:
    return statistics.fmean(score.outcomes) if score.outcomes else -math.inf


def _with_optimizer(run: RunSpec, name: str, rate: float | None) -> RunSpec:
    """The run with its rate at its own batch written out. Another optimizer starts from a customary rate."""
    own = run.optimizer
    customary = {"sgd": 0.1 * run.batch / 256, "lars": 5 * math.sqrt(run.batch / 512), "adam": 1e-3}
    shared = own.model_dump(
        include={"weight_decay", "weight_decay_epochs", "no_decay", "clip_norm"}, exclude_unset=True
    )
    optimizer = (
        {"lr": rate or run.rates.peak} if name == own.name else {"name": name, "lr": rate or customary[name], **shared}
    )
    start = run.rates.warmup_from if name == own.name else None
    schedule = {"scaling": "linear", "base_batch": run.batch, "warmup": run.schedule.warmup, "warmup_from": start}
    if name != own.name and name == "lars" and run.network:  # under LARS a γ of zero could hardly grow
        others = {key: value for key, value in run.model_args.items() if key != "zero_gamma"}
        run = run.replace(model_args={}).replace(model_args=others)
    return run.replace(optimizer=optimizer, schedule=schedule, ghost_batch=run.group, noise_every=None)


def _scaled(base: RunSpec, batch: int, rule: str) -> Trial:
    """A run without a warm-up gets Goyal's: five epochs from the small batch's rate, or a fifth of a short run."""
    schedule: dict[str, object] = {"scaling": rule}
    if base.schedule.warmup == "none":
        schedule |= {"warmup": "gradual", "warmup_epochs": min(5, base.epochs / 5, *base.schedule.milestones)}
    if base.schedule.warmup_from is None:
        schedule["warmup_from"] = base.optimizer.lr
    return Trial(base.replace(batch=batch, schedule=schedule), f"{base.optimizer.name}, {rule}")


def _neighbours(family: list[Trial], scores: list[Score]) -> list[Trial]:
    """Half and twice the best rate, unless a rate near them was tried. Of equal results, the lowest rate is best."""
    best = max(zip(family, scores, strict=True), key=lambda pair: (_mean(pair[1]), -pair[0].spec.rates.peak))[0].spec
    tried = [math.log2(trial.spec.rates.peak / best.rates.peak) for trial in family]
    trials = []
    for doublings in (-1, 1):
        if all(abs(each - doublings) > 0.25 for each in tried):
            factor = 2.0**doublings
            start = min(best.rates.warmup_from or 0, factor * best.rates.peak)
            spec = best.replace(optimizer={"lr": factor * best.optimizer.lr}, schedule={"warmup_from": start})
            trials.append(Trial(spec, f"{best.optimizer.name}, searched"))
    return trials


def _critical_batch(baseline: Score, target: float | None) -> str:
    """The ratio of the estimates' sums, since each single ratio is biased."""
    scales = []
    for run in baseline.runs if target is not None else ():
        last = run.value(to_target("step", target or 0)) or math.inf
        count = sum(step <= last for step in run.column("noise", "step"))
        signal, noise = (sum(run.column("noise", name)[:count]) for name in ("signal", "noise"))
        if run.result and signal > 0:
            scales.append(noise / signal)
    if not scales:
        return ""
    return (
        f"Predicted critical batch: {statistics.fmean(scales):,.0f} ({min(scales):,.0f} to {max(scales):,.0f} over "
        "seeds), the baseline's gradient noise scale up to the target (McCandlish et al. 2018). There, twice the "
        "fewest steps and twice the fewest images would reach it."
    )
