"""ResNet-50 at 224 px with BN over 32, from JPEG files: largebatch against torchvision loops, in one run.

Every contender has the same precision, batch, BN group and transforms, and a process of its own. After all have
warmed up, they take turns at timed rounds of whole steps while the others are frozen. The median round counts.
"""

import argparse
import multiprocessing
import os
import platform
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torchvision
from peers import Tuning, stock_step
from photos import class_folders

from largebatch.data.prepare import prepare
from largebatch.files import write_json
from largebatch.papers import goyal
from largebatch.placement import Placement
from largebatch.process import CPU_ENVIRONMENT, die_with_parent
from largebatch.profile import usable_cores
from largebatch.pulse import Pulse
from largebatch.recipe import Schedule
from largebatch.spec import RunSpec
from largebatch.store import Run
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.attempt import device_name
from largebatch.train.compute import autocast_type
from largebatch.train.trainer import Trainer

OURS = "largebatch"
WARM_UP_SHARE = 0.65  # of the time limit


@dataclass(frozen=True)
class Setting:
    spec: RunSpec
    device: torch.device
    autocast: torch.dtype | None
    folder: Path
    steps_per_round: int


def contenders(cuda: bool) -> dict[str, Tuning | None]:
    """Each loop runs in several ways, and its best counts."""
    cores = usable_cores()
    tuned = Tuning(cores - 1 if cuda else 0, channels_last=True, fused=True)
    loops = {
        "plain loop, loader workers": Tuning(min(16, cores) if cuda else 1),
        "tuned loop, eager": tuned,
        "tuned loop, compiled": replace(tuned, compile="reduce-overhead" if cuda else "default"),
    }
    return {OURS: None} | loops | ({} if cuda else {"plain loop, no workers": Tuning(0)})


def our_step(setting: Setting) -> Callable[[], object]:
    """With the choices that the product makes for a run as long as Goyal's."""
    placement = Placement("cuda" if setting.device.type == "cuda" else "cpu", cores_per_rank=usable_cores())
    task = Task(setting.spec, Run(setting.folder / "run"), setting.folder / "pack", placement)
    return Trainer(task, World(device=setting.device), Pulse()).step


def serve(setting: Setting, tuning: Tuning | None, connection: Connection, parent: int) -> None:
    """Time a number of steps whenever asked to."""
    die_with_parent(parent)
    os.setpgrp()
    folder = setting.folder / "train"
    step = stock_step(setting.spec, folder, setting.device, setting.autocast, tuning) if tuning else our_step(setting)
    while steps := connection.recv():
        started = time.perf_counter()
        for _ in range(steps):
            step()
        if setting.device.type == "cuda":
            torch.cuda.synchronize()
        connection.send(time.perf_counter() - started)


def race(setting: Setting, rounds: int, limit_s: float) -> dict[str, list[float]]:
    """Images per second in each round that ends within `limit_s`. A contender that fails has none."""
    context, players = multiprocessing.get_context("spawn"), {}
    rates: dict[str, list[float]] = {}
    started = time.monotonic()
    try:
        for name, tuning in contenders(setting.device.type == "cuda").items():
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(setting, tuning, theirs, os.getpid()))
            with patch.dict(os.environ, CPU_ENVIRONMENT if name == OURS and setting.device.type == "cpu" else {}):
                process.start()  # as the launcher starts it
            theirs.close()
            ours.send(2)
            players[name], rates[name] = (process, ours), []
        deadline, ready = started + WARM_UP_SHARE * limit_s, []
        for name, (process, connection) in players.items():
            with suppress(EOFError, ConnectionError, ProcessLookupError):
                if wait([connection], max(0, deadline - time.monotonic())):
                    connection.recv()
                    ready.append(name)
                os.killpg(process.pid, signal.SIGSTOP)  # its loader would work ahead during the others' turns
        for name in ready * rounds:
            process, connection = players[name]
            with suppress(EOFError, ConnectionError, ProcessLookupError):
                os.killpg(process.pid, signal.SIGCONT)
                connection.send(setting.steps_per_round)
                if not wait([connection], max(0, started + limit_s - time.monotonic())):
                    break
                rates[name].append(setting.steps_per_round * setting.spec.batch / connection.recv())
                os.killpg(process.pid, signal.SIGSTOP)
    finally:
        for process, _ in players.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
    return rates


def benchmark(images: Path | None, limit_s: float = 3600) -> dict[str, Any]:
    cuda = torch.cuda.is_available()
    device = torch.device("cuda", 0) if cuda else torch.device("cpu")
    batch, rounds, steps = (
        (8192 if torch.cuda.get_device_capability(device) >= (8, 0) else 1024, 3, 3) if cuda else (64, 3, 1)
    )
    spec = goyal.recipe("paper").replace(
        batch=batch, epochs=100_000, interpolation="bilinear", optimizer={"lr": 0.01}, schedule=Schedule()
    )
    autocast = autocast_type(spec.precision, torch.cuda.get_device_capability(device) if cuda else None)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data = class_folders(images, folder, max(2 * batch, 1024))
        prepare(folder, folder / "pack")
        rates = race(Setting(spec, device, autocast, folder, steps), rounds, limit_s)
    return {
        "experiment": f"ResNet-50, 224 px, batch {batch}, BN over {spec.group}, {autocast or torch.float32}",
        "data": data,
        "hardware": f"{device_name(device)}, {usable_cores()} cores",
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, "
        f"torchvision {torchvision.__version__}",
        "images_per_s": rates,
    }


def summary(figures: dict[str, Any]) -> str:
    lines = [figures[key] for key in ("experiment", "data", "hardware", "versions")]
    medians = {name: statistics.median(rates) for name, rates in figures["images_per_s"].items() if rates}
    for name, rates in figures["images_per_s"].items():
        speed = f"{medians[name]:9.2f} images/s ({min(rates):.2f} to {max(rates):.2f})" if rates else "not measured"
        lines.append(f"  {name:28}{speed}")
    for peer in ("plain", "tuned"):
        best = max((rate for name, rate in medians.items() if name.startswith(peer)), default=None)
        if best and OURS in medians:
            lines.append(f"{OURS} is {medians[OURS] / best:.2f}x the best {peer} loop")
    return "\n".join(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with JPEGs below it; by default, synthetic ones")
    parser.add_argument("--json", type=Path, help="also write the figures there")
    arguments = parser.parse_args()
    measured = benchmark(arguments.images)
    print(summary(measured))
    if arguments.json:
        write_json(arguments.json, measured)
