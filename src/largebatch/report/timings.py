"""The timings of one table: which hardware they are from, and what the cost model makes of them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from largebatch.cost.fit import Observation, fit
from largebatch.cost.model import Model, kind_of, placed_on, totals
from largebatch.measures import Timing
from largebatch.papers.metrics import Metric
from largebatch.placement import Placement
from largebatch.report.reading import Logs
from largebatch.spec import RunSpec
from largebatch.store import DataRecord, Setup

PLACEMENT = ("all_reduce", "parallel", "shares")
SHARED_MARK = "†"


@dataclass(frozen=True)
class Whereabouts:
    """The set-up of the command's own site, which is looked up only for a table of timings."""

    setup: Callable[[], Setup]
    named: bool  # by --cluster, so that no other will do


def _devices(run: Logs) -> str:
    return " + ".join((run.result or {}).get("devices", ()))


def _placed_alike(one: Timing | None, other: Timing) -> bool:
    return one is not None and all(getattr(one, name) == getattr(other, name) for name in PLACEMENT)


class Timings:
    """All are from one set-up and one model of device: the command's own if it has any, and else the latest."""

    def __init__(self, found: Sequence[Logs], here: Whereabouts | None, notes: list[str]) -> None:
        own = here.setup() if here and found else None

        def rank(run: Logs) -> tuple[bool, bool, str]:
            same = bool(own and run.setup and own.same_hardware(run.setup))
            return same, run.setup == own, (run.result or {}).get("started", "")

        best = max((run for run in found if not (here and here.named) or rank(run)[0]), key=rank, default=None)
        self.setup = best.setup if best else None
        runs = [run for run in found if run.setup == self.setup]
        counts = Counter(_devices(run) for run in runs if run.result)
        devices = max(sorted(counts), key=counts.__getitem__, default="")
        self.runs = dict.fromkeys(run for run in runs if not run.result or _devices(run) == devices)
        notes += self._describe(devices) if devices else []
        if len(self.runs) < len(found):
            notes.append("Timings on other hardware, or with other options, are left out. Choose with --cluster.")

    def _describe(self, devices: str) -> list[str]:
        assert self.setup
        setup, results = self.setup, [run.result for run in self.runs if run.result]
        between = sorted({str(result["transport"]) for result in results if result["nodes"] > 1})
        rate = f" at {setup.network_gbit:g} Gbit/s" if setup.network_gbit else ""
        parts = [
            f"Timed on {devices}, in {' and '.join(sorted({result['number_type'] for result in results}))}",
            " and ".join(sorted({"compiled" if result.get("compiled") else "eager" for result in results})),
            f"cores per rank: {setup.cores_per_rank}",
            f"ranks per node: {setup.ranks_per_node}" if between else "",
            f"nodes joined by {' and '.join(between)}{rate}" if between else "one node",
            setup.choices,
        ]
        crowded = any(result["shared_cores"] for result in results)
        return ["; ".join(filter(None, parts)) + ".", *[f"{SHARED_MARK} These ranks shared cores."] * crowded]

    @cached_property
    def _observations(self) -> list[Observation]:
        return list(filter(None, (Observation.of(logs.run) for logs in self.runs)))

    @cached_property
    def model(self) -> Model | None:
        """Of this table's own timings, so that its logs alone rebuild its predictions."""
        return fit(self.setup, self._observations) if self.setup else None

    def predict(self, spec: RunSpec, metric: Metric, data: DataRecord | None) -> float | None:
        """A time is predicted only for a kind of run that was timed, and only for what the model describes."""
        timing, counts = spec.timing, data.counts if data else spec.data_set.counts
        if not (timing and counts):
            return None
        steps_per_epoch = min(counts[0], spec.train_images or counts[0]) // spec.batch
        if metric.log == "calculated":
            footprint = spec.footprint
            tree = Placement(ranks=timing.ranks, all_reduce="halving-doubling")
            return totals(spec, tree, footprint, steps_per_epoch)[metric.column] if footprint else None
        work = self.model and self.model.works.get(kind_of(spec))
        if not (self.model and work) or timing.link_mbit or spec.sync:
            return None
        like = next((each for each in self._observations if _placed_alike(each.spec.timing, timing)), None)
        if like is None or like.placement.shares:
            return None
        placement = replace(placed_on(self.model.setup, timing.ranks), all_reduce=like.placement.all_reduce)
        return self.model.step(spec, placement, work).columns(spec, timing.ranks, steps_per_epoch).get(metric.column)
