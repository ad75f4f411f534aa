"""Whether a cell agrees with its paper, and whether a claim holds."""

import math
import statistics
from dataclasses import dataclass
from typing import Literal

from largebatch.papers.table import Claim
from largebatch.report.scores import Score, Scores

CONFIDENCE = 0.95  # one-sided
PUBLISHED_DIVERGENCE = 0.1  # the accuracy that You et al. print for it
AGREEMENT_RULE = (
    "A cell agrees if its mean is within twice the two deviations combined, plus the paper's rounding. Where only "
    "one side has a deviation, it stands for both; where neither has, the validation set's sampling error does."
)
CLAIM_RULE = (
    f"A claim is held, or not held, when Welch's one-sided {CONFIDENCE:.0%} bound on the difference says so. "
    "A diverged seed counts as chance. A single seed's accuracy counts with the validation set's sampling error."
)


def _sampling_error(score: Score) -> float | None:
    """In points: the deviation of an error rate over validation sets of this size. It stands in for seed noise."""
    if not score.cell.metric.counts_errors:
        return None
    images = min(score.training_runs[0].data.val_images, score.cell.spec.val_images or math.inf)
    return math.sqrt(max(score.outcomes[0] * (100 - score.outcomes[0]), 1e4 / images) / images)


def agreement(score: Score) -> str:
    """Empty where there is nothing to compare. A published time belongs to other hardware."""
    published, diverged = score.published, score.states.count("diverged")
    if published is None or score.cell.spec.timing or not (score.values or diverged):
        return ""
    if score.cell.metric.is_accuracy and published.value == PUBLISHED_DIVERGENCE:
        return "agrees" if statistics.fmean(score.outcomes) < 10 * PUBLISHED_DIVERGENCE else "differs"
    if score.mean is None or diverged:
        return "differs"
    distance = abs(score.mean - published.value) - published.rounding
    spreads = [std for std in (score.std, published.std) if std is not None]
    if not spreads and (error := _sampling_error(score)):
        spreads = [error]
    if not spreads:
        return "agrees" if distance <= 0 else "undecided"
    return "agrees" if distance <= 2 * math.hypot(spreads[0], spreads[-1]) else "differs"


def bounds(higher: list[float], lower: list[float] | None = None) -> tuple[float, float]:
    """On the first mean less the second, each at `CONFIDENCE`. Each sample needs two values."""
    from scipy.special import stdtrit

    samples = [higher] if lower is None else [higher, lower]
    difference = statistics.fmean(higher) - (statistics.fmean(lower) if lower else 0)
    variances = [statistics.variance(sample) / len(sample) for sample in samples]
    if not sum(variances):
        return difference, difference
    freedom = 1 / sum(
        (each / sum(variances)) ** 2 / (len(sample) - 1) for each, sample in zip(variances, samples, strict=True)
    )
    reach = float(stdtrit(freedom, CONFIDENCE)) * math.sqrt(sum(variances))
    return difference - reach, difference + reach


@dataclass(frozen=True)
class Verdict:
    claim: Claim
    state: Literal["held", "not held", "undecided"]
    evidence: str  # empty without runs

    def __str__(self) -> str:
        return f"{self.claim.text}: {self.state} ({self.evidence or 'no runs'})."


def _sample(score: Score) -> list[float]:
    """One seed becomes two values, so that its sampling error counts with one degree of freedom."""
    error = _sampling_error(score) if len(score.outcomes) == 1 else None
    return score.outcomes if error is None else [score.outcomes[0] - error, score.outcomes[0] + error]


def judge(claim: Claim, scores: Scores) -> Verdict:
    cells = [scores.by_place[place] for place in (claim.higher, claim.lower) if place]
    if not all(cell.outcomes for cell in cells):
        return Verdict(claim, "undecided", "")
    means = " against ".join(f"{statistics.fmean(cell.outcomes):.4g}" for cell in cells)
    higher, *lower = samples = list(map(_sample, cells))
    if any(len(sample) < 2 for sample in samples):
        return Verdict(claim, "undecided", f"{means}; too few seeds")
    low, high = bounds(higher, *lower)
    evidence = f"{means}; {'difference' if lower else 'mean'} {low:.3g} to {high:.3g}"
    evidence += "; one seed" * any(len(cell.outcomes) == 1 for cell in cells)
    return Verdict(claim, "held" if low > claim.by else "not held" if high <= claim.by else "undecided", evidence)


def verdicts(scores: Scores) -> list[Verdict]:
    return [judge(claim, scores) for claim in scores.table.claims]
