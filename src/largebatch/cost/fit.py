"""Fitting the model to timings: each link to the all-reduces, each kind of run to its steps, and then the overlap."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from largebatch.catalogue import Footprint
from largebatch.cost import traffic
from largebatch.cost.buckets import Bucket
from largebatch.cost.model import Link, Model, StepTime, Work, kind_of, largest_share, placed_on
from largebatch.placement import Placement
from largebatch.spec import RunSpec
from largebatch.store import Run, Setup, read_rows

PARTS = ("compute_s", "communication_s", "loading_s")
VISIBLE_OVERLAP = 0.15  # of a step. If no timing could have hidden more, a fit of the overlap would fit noise.


@dataclass(frozen=True)
class Observation:
    spec: RunSpec
    setup: Setup
    placement: Placement
    footprint: Footprint
    step: StepTime
    all_reduces: Sequence[tuple[float, float, float]]  # bytes, seconds, and seconds of CPU
    buckets: Sequence[Bucket] = ()
    devices: tuple[str, ...] = ()

    @classmethod
    def of(cls, run: Run) -> Self | None:
        """None for a timing that tells nothing of the hardware: unfinished, slowed, split, crowded or simulated."""
        result, setup, rounds = run.result(), run.setup(), read_rows(run.log("timing"))
        if not (result and setup and rounds) or result["shared_cores"] or result["parallel"] != "data":
            return None
        spec = RunSpec.parse(run.record()["spec"])
        assert spec.timing
        if spec.timing.link_mbit or run.was_simulated():
            return None
        placement = replace(
            placed_on(setup, spec.timing.ranks),
            shares=tuple(result["shares"]),
            all_reduce=result["all_reduce"],
            micro_batch=result["micro_batch"],
        )
        step = StepTime(*(statistics.median(float(row[name]) for row in rounds) for name in PARTS))
        all_reduces = [
            (float(row["bytes"]), float(row["seconds"]), float(row.get("cpu_s", 0)))
            for row in read_rows(run.log("allreduce"))
        ]
        return cls(
            spec,
            setup,
            placement,
            Footprint(**result["footprint"]),
            step,
            all_reduces,
            result["buckets"],
            tuple(result["devices"]),
        )


def _solve(
    terms: Sequence[Sequence[float]], values: Sequence[float], scales: Sequence[float], most: Sequence[float] = ()
) -> list[float]:
    """The coefficients, from zero to `most`, with the least squared error relative to `scales`."""
    import numpy as np
    from scipy.optimize import lsq_linear

    matrix = np.array(terms, float) / np.array(scales)[:, None]
    sizes = np.abs(matrix).max(0).clip(min=1e-300)
    bounds = (0, np.array(most) * sizes if most else np.inf)
    return [float(each) for each in lsq_linear(matrix / sizes, np.divide(values, scales), bounds, "bvls").x / sizes]


def _link(model: Model, observations: list[Observation], between: bool) -> Link:
    """Between nodes, beta goes inversely with the rate that the profile states, so timings at any rate count."""
    terms, values, scales = [], [], []
    rate, moved, busy_s = model.setup.network_gbit, 0.0, 0.0
    for each in observations:
        if each.placement.ranks == 1 or (each.placement.nodes > 1) != between:
            continue
        if between and (each.setup.network_gbit is None) != (rate is None):
            continue
        slower = (rate or 1) / (each.setup.network_gbit or 1) if between else 1
        for size, seconds, cpu_s in each.all_reduces:
            exchange = traffic.all_reduce(size, each.placement)
            own = exchange.between if between else exchange.inside
            terms.append((own.rounds, own.bytes * slower))
            values.append(seconds - between * model.seconds(traffic.Exchange(exchange.inside)))
            scales.append(seconds)
            moved, busy_s = moved + own.bytes, busy_s + cpu_s
    if not terms:
        return model.between if between else model.inside
    latency_s, byte_s = _solve(terms, values, scales)
    return Link(latency_s, max(byte_s, 1e-15), True, busy_s / moved)


def _work(observations: list[Observation]) -> Work:
    shares = [largest_share(each.spec, each.placement) for each in observations]
    seconds = [each.step.compute_s for each in observations]
    fixed_s, image_s = _solve([(len(set(shares)) > 1, share) for share in shares], seconds, seconds)
    loading_s = sum(each.step.loading_s for each in observations) / sum(shares)
    limits = [
        each.placement.micro_batch or math.inf
        for each, share in zip(observations, shares, strict=True)
        if each.placement.micro_batch != share
    ]
    first = observations[0]
    return Work(first.footprint, fixed_s, image_s, max(0.0, loading_s), max(limits, default=math.inf), first.buckets)


def fit(setup: Setup, observations: Iterable[Observation]) -> Model:
    """Those from other hardware, or made with other choices, are left out."""
    own = [each for each in observations if each.setup.same_hardware(setup) and each.setup.choices == setup.choices]
    usual = Counter((each.setup.host, each.devices) for each in own).most_common(1)  # a partition may mix devices
    own = [each for each in own if (each.setup.host, each.devices) == usual[0][0]]
    model = Model.assumed(setup)
    model = replace(model, inside=_link(model, own, between=False))
    by_kind: dict[Hashable, list[Observation]] = defaultdict(list)
    for each in own:
        by_kind[kind_of(each.spec)].append(each)
    works = {kind: _work(each) for kind, each in by_kind.items()}
    model = replace(model, between=_link(model, own, between=True), works=works)

    terms, values, scales = [], [], []
    for each in own:
        if each.placement.ranks > 1 and each.spec.sync is None:
            there = replace(model, setup=each.setup)
            there = replace(there, between=_link(there, own, between=True)) if each.setup != setup else model
            on_links, hideable = there.communication(each.spec, each.placement, works[kind_of(each.spec)])
            terms.append((-hideable, traffic.gradient_bytes(each.spec, each.footprint.parameters)))
            values.append(each.step.communication_s - on_links)
            scales.append(each.step.total_s)
    if not terms:
        return model
    if any(-term[0] > VISIBLE_OVERLAP * scale for term, scale in zip(terms, scales, strict=True)):
        overlap, handling_byte_s = _solve(terms, values, scales, most=(1, math.inf))
        return replace(model, overlap=overlap, handling_byte_s=handling_byte_s)
    rest = [value - model.overlap * term[0] for term, value in zip(terms, values, strict=True)]
    return replace(model, handling_byte_s=_solve([term[1:] for term in terms], rest, scales)[0])
