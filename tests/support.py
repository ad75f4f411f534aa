"""Helpers that the tests share."""

import json
import subprocess
import sys
import time
from pathlib import Path

import torch

from largebatch.data.canvases import Canvases
from largebatch.data.pack import Split
from largebatch.placement import Placement
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.store import DataRecord, Run, Store, read_rows
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.trainer import Trainer

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "largebatch"]
IMAGENET = DataRecord("a" * 12, 1_281_167, 50_000, 1000)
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


def make_trainer(spec, pack, device="cpu", world=None, **placement):
    placed = Placement(device, **{"loader_workers": 0} | placement)
    world = world or World(device=torch.device("cuda", 0) if device == "cuda" else torch.device("cpu"))
    return Trainer(Task(spec, Run(Path("unused")), pack, placed, (Path(__file__).parent,)), world, Pulse())


def inputs_of(trainer, pack, split, order):
    canvases, table = Canvases(Split(pack, split), trainer.spec.transform)[order]
    return trainer.objective.finish(canvases, table[:, 2:6] if split == "train" else None), table[:, 1]


def fake_run(results, spec, last_errors, state="finished", data=IMAGENET):
    """A run folder whose epochs took 9 s each on two ranks."""
    run = Store(results).run(f"{spec.hash}-{data.fingerprint}")
    run.create(spec, data)
    errors = [90] * (spec.epochs - len(last_errors)) + last_errors if state == "finished" else last_errors
    steps = data.train_images // spec.batch
    rows = [f"{epoch},{epoch * steps},{error},{error - 1},9,2\n" for epoch, error in enumerate(errors, 1)]
    run.metrics_csv.write_text("epoch,step,val_top1_error,train_top1_error,train_s,ranks\n" + "".join(rows))
    if state:
        run.finish({"state": state, "steps": 1})
    return run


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


def assert_same_run(run, reference, tolerance=1e-9, scores=("train_top1_error", "val_loss", "val_top1_error")):
    """The same id, weights, BN statistics and logs, with each row once."""
    assert run.id == reference.id
    assert run.result()["state"] == "finished"
    torch.testing.assert_close(weights(run), weights(reference), atol=tolerance, rtol=0)
    metrics = ["epoch", "step", "val_count", "train_loss", *scores]
    logs = {"steps.csv": ["step", "lr", "loss"], "metrics.csv": [*metrics, "distance"]}
    for log, names in (
        logs | {"noise.csv": ["step", "signal", "noise"], "layers.csv": ["step", "trust_ratio"]}
    ).items():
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
