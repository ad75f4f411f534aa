"""Every way of combining workers, side by side: its accuracy, its bytes, and its step on a fast and a slow network."""

from typing import Any

from largebatch import methods
from largebatch.papers import hoffer, krizhevsky, metrics
from largebatch.papers.plots import Points
from largebatch.papers.table import Cell, Claim, Contents, Definition, Scale
from largebatch.recipe import SGD, Schedule
from largebatch.spec import RunSpec

SLOW_MBIT = {"paper": 1000, "small": 500}
BLOCK = 8  # steps
EXACT, ONE_BIT = "all-reduce", "1-bit"
ACCURACY, SENT, FAST, SLOW = "accuracy (%)", "sent (MB)", "fast network (ms)", "slow network (ms)"


def recipe(scale: Scale) -> RunSpec:
    """Networks with many weights for their work, on which communication shows."""
    plain = {"ghost_batch": 32, "bn_update": "per-step", "schedule": Schedule(decay="poly", power=1)}
    plain |= {"optimizer": SGD(lr=0.02, weight_decay=1e-4)}
    if scale == "small":
        return RunSpec.parse({"model": "hoffer-f1", "data": "fashion-sample", "batch": 256, "epochs": 6, **plain})
    return hoffer.networks(scale)["VGG"].replace(batch=512, epochs=100, precision="float32", **plain)


def _ways(base: RunSpec, workers: int) -> dict[str, tuple[RunSpec, dict[str, Any]]]:
    """Each row's run, and the placement of its timings."""
    placements: dict[str, dict[str, Any]] = {
        EXACT: {},
        **{name: {"all_reduce": name} for name in ("ring", "halving-doubling", "hierarchical")},
        "uneven shares": {"shares": (5, 3)},
        "hybrid": {"parallel": "hybrid"},
    }
    syncs = {
        "16-bit": methods.Compression(),
        ONE_BIT: methods.OneBit(workers=workers),
        "parameter averaging": methods.ParameterAveraging(workers=workers),
        "model averaging": methods.ModelAveraging(workers=workers, every=BLOCK),
        "BMUF, classical": methods.BlockMomentum(workers=workers, every=BLOCK, nesterov=False),
        "BMUF, Nesterov": methods.BlockMomentum(workers=workers, every=BLOCK),
        "parameter server": methods.Server(),
        "asynchronous": methods.AsynchronousServer(workers=workers),
    }
    return {row: (base, placement) for row, placement in placements.items()} | {
        row: (base.replace(sync=sync), {}) for row, sync in syncs.items()
    }


def _timings(row: str, spec: RunSpec, ranks: int, scale: Scale, repeats: int, **timing: Any) -> list[Cell]:
    fast, slow = spec.timed(ranks, **timing), spec.timed(ranks, **timing, link_mbit=SLOW_MBIT[scale])
    columns = {SENT: (slow, metrics.SENT), FAST: (fast, metrics.STEP_TIME), SLOW: (slow, metrics.STEP_TIME)}
    return [Cell(row, column, each, repeats, metric, x=row) for column, (each, metric) in columns.items()]


def _contents(scale: Scale) -> Contents:
    small = scale == "small"
    workers, repeats = (2, 2) if small else (4, 3)
    length = {"warmup_steps": 3, "steps": BLOCK, "rounds": 1} if small else {}
    cells = []
    for row, (spec, placement) in _ways(recipe(scale), workers).items():
        cells.append(Cell(row, ACCURACY, spec, 3, metrics.FINAL_ACCURACY, x=row))
        cells += _timings(row, spec, workers, scale, repeats, **placement, **length)
    towers = krizhevsky.recipe("paper").replace(model="alexnet-two-tower", dense_batch=None)
    if small:
        towers = towers.replace(data="fashion-sample", batch=8, ghost_batch=4)
    for row, parallel in (("AlexNet, all-reduce", "data"), ("AlexNet, two towers", "towers")):
        length = {"warmup_steps": 2, "steps": 1, "rounds": 1} if small else {}
        cells += _timings(row, towers, 2, scale, 1 if small else repeats, parallel=parallel, **length)
    claims = (
        Claim("1-bit SGD keeps the accuracy, to within a point", (ONE_BIT, ACCURACY), (EXACT, ACCURACY), -1),
        Claim("On the slow network, 1-bit SGD has the shorter step", (EXACT, SLOW), (ONE_BIT, SLOW)),
    )
    notes = (
        f"{workers} workers; blocks of {BLOCK} steps. The fast network is the site's own, and on the slow one each "
        f"connection is held to {SLOW_MBIT[scale]} Mbit/s. The first six rows are placements of one run, and so "
        "share its accuracy. The last two time another network, on two ranks.",
    )
    points = Points(x_label="", logarithmic=(metrics.SENT.name, metrics.STEP_TIME.name))
    return Contents(cells, claims, (points,), notes)


table = Definition("sync-methods", "Ways to combine workers", _contents)
