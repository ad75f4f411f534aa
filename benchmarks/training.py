"""Training speed: largebatch against the stock ways to run the same experiment, side by side in one run.

In a race, every contender has the same precision, batch, BN group and transforms. The median round counts.
"""

import argparse
import platform
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torchvision
from experiments import EXPERIMENTS, Data, Experiment, device, make_data, our_task, our_trainer, sized
from overheads import overheads
from peers import Peer, Tuning
from race import SOURCES, Contender, Rules, race
from small_table import small_table

from largebatch.files import write_json
from largebatch.models import opt_in
from largebatch.process import CPU_ENVIRONMENT
from largebatch.profile import usable_cores
from largebatch.train.attempt import device_name
from largebatch.train.compute import autocast_type

OURS = "largebatch"
ROWS = [*EXPERIMENTS, "table", "overheads"]
GPU_ROWS = ("alexnet", "cifar-128", "cifar-4096")


def _autocast(experiment: Experiment) -> torch.dtype | None:
    cuda = device().type == "cuda"
    return autocast_type(experiment.spec.precision, torch.cuda.get_device_capability() if cuda else None)


def contenders(experiment: Experiment, data: Data, folder: Path) -> dict[str, Contender]:
    spec, cores = experiment.spec, usable_cores()

    def ours(*paths: str) -> Contender:
        environment = {opt_in.VARIABLE: ",".join(paths)} | (CPU_ENVIRONMENT if device().type == "cpu" else {})
        return Contender(partial(our_trainer, our_task(spec, data.pack, folder / "run")), environment)

    def peer(tuning: Tuning) -> Contender:
        return Contender(partial(Peer, spec, data.for_peers, device(), _autocast(experiment), tuning))

    if device().type == "cuda":
        opted = [(opt_in.TRITON,)] + [(opt_in.CUDA_GRAPHS,), opt_in.PATHS] * (spec.batch <= experiment.chunked_pass)
        found = {OURS: ours()} | {f"{OURS} with {' and '.join(paths)}": ours(*paths) for paths in opted}
        found["plain loop"] = peer(Tuning(min(16, cores)))
        tuned, modes = Tuning(cores - 1, True), {"eager": None, "compiled": "default", "graphed": "reduce-overhead"}
    else:
        tuned, modes = Tuning(0, True), {"eager": None, "compiled": "default"}
        found = {OURS: ours(), "plain loop, no worker": peer(Tuning(0)), "plain loop, one worker": peer(Tuning(1))}
        found["tuned loop, our heap"] = replace(peer(tuned), environment=CPU_ENVIRONMENT, keeps_freed_memory=True)
    forms = {"accumulating": None} | ({"chunked": experiment.chunked_pass} if spec.groups > 1 else {})
    for form, chunked_pass in forms.items():
        for name, mode in modes.items():
            found[f"tuned loop, {form}, {name}"] = peer(replace(tuned, compile=mode, chunked_pass=chunked_pass))
    return found


def _ratios(medians: dict[str, float], source: str) -> list[str]:
    """Against the best plain loop and the best tuned one."""
    best = {
        kind: max(rates)
        for kind in ("plain", "tuned")
        if (rates := [rate for name, rate in medians.items() if name.startswith(kind)])
    }
    return [
        f"  {source}: {name} is "
        + " and ".join(f"{rate / peer:.2f}x the best {kind} loop timed" for kind, peer in best.items())
        for name, rate in medians.items()
        if name.startswith(OURS) and best
    ]


def raced(
    experiment: Experiment, photos: Path | None, folder: Path, rules: Rules, wanted: Callable[[str], bool]
) -> dict[str, Any]:
    spec, data = experiment.spec, make_data(experiment, photos, folder)
    entered = {name: each for name, each in contenders(experiment, data, folder).items() if wanted(name)}
    rates = {
        name: {source: [spec.batch * rate for rate in rounds] for source, rounds in by_source.items()}
        for name, by_source in race(entered, rules, in_turns=device().type == "cpu").items()
    }
    number_type = str(_autocast(experiment) or torch.float32).removeprefix("torch.")
    lines = [f"{experiment.title}: batch {spec.batch}, BN over {spec.group}, {number_type}; {data.description}"]
    for name, by_source in rates.items():
        cells = [
            f"{source} {statistics.median(each):,.2f} images/s ({min(each):,.2f} to {max(each):,.2f})"
            if each
            else f"{source} not measured"
            for source, each in by_source.items()
        ]
        lines.append(f"  {name:40}{', '.join(cells)}")
    for source in rules.sources:
        lines += _ratios(
            {name: statistics.median(each[source]) for name, each in rates.items() if each[source]}, source
        )
    return {"lines": lines, "images_per_s": rates}


def measure(
    row: str, photos: Path | None, rules: Rules, wanted: Callable[[str], bool], tiny: bool = False
) -> dict[str, Any]:
    """Prints the row's `lines`, and returns them with its figures."""
    with tempfile.TemporaryDirectory() as name:
        if row == "table":
            figures = small_table(Path(name), tiny)
        elif row == "overheads":
            figures = overheads(photos, Path(name), rules, tiny)
        elif row in GPU_ROWS and device().type == "cpu" and not tiny:
            figures = {"lines": [f"{row}: not measured, since it needs a GPU"]}
        else:
            figures = raced(sized(EXPERIMENTS[row], tiny), photos, Path(name), rules, wanted)
    print("\n".join(figures["lines"]), flush=True)
    return figures


def machine() -> dict[str, str]:
    versions = f"Python {platform.python_version()}, torch {torch.__version__}, torchvision {torchvision.__version__}"
    return {"hardware": f"{device_name(device())}, {usable_cores()} cores", "versions": versions}


def ours_failed(figures: dict[str, Any]) -> bool:
    return not all(figures.get("images_per_s", {}).get(OURS, {}).values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"by default, all of: {', '.join(ROWS)}")
    parser.add_argument("--images", type=Path, help="a folder with JPEGs below it; by default, synthetic ones")
    parser.add_argument("--only", action="append", metavar="TEXT", help="race only the peers whose name has this")
    parser.add_argument("--source", choices=SOURCES, help="by default, both")
    parser.add_argument("--rounds", type=int, default=Rules.rounds)
    parser.add_argument("--tiny", action="store_true", help="try the rows' code at sizes whose figures mean nothing")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    given = parser.parse_args()
    if strange := set(given.rows) - set(ROWS):
        parser.error(f"no row is named {min(strange)}; choose from {', '.join(ROWS)}")
    if given.rounds < 1:
        parser.error("--rounds must be at least 1")
    rules = Rules(given.rounds, 0.1 if given.tiny else Rules.round_s, (given.source,) if given.source else SOURCES)
    if device().type == "cpu":  # it has no kernels to tune or graphs to record
        rules = replace(rules, warm_up_steps=1)

    def wanted(name: str) -> bool:
        return name == OURS or any(text in name for text in given.only or [""])

    print("; ".join(machine().values()), flush=True)
    measured = {row: measure(row, given.images, rules, wanted, given.tiny) for row in given.rows or ROWS}
    if given.json:
        write_json(given.json, machine() | measured)
    sys.exit(any(map(ours_failed, measured.values())))
