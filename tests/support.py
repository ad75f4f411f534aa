"""Helpers that the tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from largebatch.placement import Placement
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.store import Run, read_rows
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.trainer import Trainer

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "largebatch"]
# 130 images make 3 steps an epoch, of 5 groups each.
BASE = {
    "model": "resnet-tiny",
    "data": "photos",
    "batch": 40,
    "ghost_batch": 8,
    "epochs": 2,
    "precision": "float64",
    "augmentation": "resized-crop",
    "image_size": 16,
    "optimizer": {"lr": 0.05, "weight_decay": 1e-3},
}


def make_spec(**changes):
    return RunSpec.parse(BASE | changes)


def make_trainer(spec, pack, device="cpu", **placement):
    placed = Placement(device, **{"loader_workers": 0} | placement)
    world = World(device=torch.device("cuda", 0) if device == "cuda" else torch.device("cpu"))
    return Trainer(Task(spec, Run(Path("unused")), pack, placed, (Path(__file__).parent,)), world, Pulse())


def write_toml(path, values):
    def lines(section):
        return [f"{name} = {json.dumps(value)}" for name, value in section.items() if not isinstance(value, dict)]

    sections = [[f"[{name}]", *lines(value)] for name, value in values.items() if isinstance(value, dict)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines(values) + [line for section in sections for line in section]) + "\n")
    return path


def run_file(path, pack, **changes):
    return write_toml(path, BASE | {"data": str(pack)} | changes)


def cli(*arguments, ok=True, **options):
    """Everything that the command printed."""
    done = subprocess.run([*CLI, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)
    output = done.stdout + done.stderr
    assert (done.returncode == 0) == ok, output
    return output


def runs_in(results):
    return [Run(path.parent) for path in sorted(results.glob("runs/*/spec.json"))]


def only_run(results):
    (run,) = runs_in(results)
    return run


def weights(run):
    (path,) = run.checkpoints()
    return torch.load(path, map_location="cpu")["model"]


def column(path, name):
    return [float(row[name]) for row in read_rows(path)]


def assert_same_run(run, reference, tolerance=1e-9):
    """The same id, weights, BN statistics and logs, with each row once."""
    assert run.id == reference.id
    assert run.result()["state"] == "finished"
    torch.testing.assert_close(weights(run), weights(reference), atol=tolerance, rtol=0)
    metrics = ["epoch", "step", "val_count", "train_loss", "train_top1_error", "val_loss", "val_top1_error"]
    for log, names in (("steps.csv", ["step", "lr", "loss"]), ("metrics.csv", metrics)):
        for name in names:
            ours, theirs = (torch.tensor(column(each.path / log, name), dtype=float) for each in (run, reference))
            torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


def wait_until(condition, timeout_s=120, pause_s=0.02):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause_s)
    return value


def processes_mentioning(text):
    """Live processes that have `text` in their command line or hold a file below it open."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            words = [(folder / "cmdline").read_text(), *(str(link.readlink()) for link in (folder / "fd").iterdir())]
        except OSError:
            continue
        if any(str(text) in word for word in words):
            found.append(int(folder.name))
    return found
