"""Training speed: largebatch against the stock ways to run the same experiment, side by side in one run.

In a race, every contender has the same precision, batch, BN group and transforms. The median round counts.
"""

import argparse
import platform
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torchvision
from experiments import EXPERIMENTS, device, sized
from overheads import overheads
from race import SOURCES, Rules, race_as_ready, race_in_turns
from rows import OURS, Row
from small_table import small_table

from largebatch.files import write_json
from largebatch.profile import usable_cores
from largebatch.train.attempt import device_name

ROWS = [*EXPERIMENTS, "table", "overheads"]
GPU_ROWS = ("resnet-50-32", "alexnet", "cifar-128", "cifar-4096")


def raced(row: Row, rules: Rules, wanted: Callable[[str], bool]) -> dict[str, Any]:
    entered = {name: contender for name, contender in row.contenders().items() if wanted(name)}
    cpu = device().type == "cpu"
    for name, rates in race_in_turns(entered, rules) if cpu else race_as_ready(entered, rules, lambda _: False):
        row.add(name, rates)
    return row.figures()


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
            figures = raced(Row(sized(EXPERIMENTS[row], tiny), photos, Path(name)), rules, wanted)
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
    round_s = 0.1 if given.tiny else Rules.round_s
    rules = Rules(given.rounds, round_s, round_s, (given.source,) if given.source else SOURCES)
    if device().type == "cpu":  # it has no kernels to tune or graphs to record
        rules = replace(rules, warm_up_steps=1)

    def wanted(name: str) -> bool:
        return name == OURS or any(text in name for text in given.only or [""])

    print("; ".join(machine().values()), flush=True)
    measured = {row: measure(row, given.images, rules, wanted, given.tiny) for row in given.rows or ROWS}
    if given.json:
        write_json(given.json, machine() | measured)
    sys.exit(any(map(ours_failed, measured.values())))
