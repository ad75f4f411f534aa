"""Time each command at a usual size and at ten times that: python benchmarks/commands.py [grids | images | slurm]...

The runs of `grids` are made up, with 90 epochs of logs each. `slurm` needs tests/slurm/with-cluster.sh before it.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from largebatch.catalogue import DATA_SETS
from largebatch.cli.display import columns
from largebatch.papers import TABLES
from largebatch.store import DataRecord, Store
from largebatch.train.logs import METRIC_COLUMNS

NAMES = ["goyal-table1", "goyal-table2a", "goyal-table2b", "goyal-table2c", "goyal-figure1"]
COMMAND = [sys.executable, "-m", "largebatch"]
RUN = 'model = "resnet-tiny"\ndata = "{}"\nbatch = 64\nepochs = 1\n{}\n[optimizer]\nlr = 0.05\n'

Times = Iterator[tuple[str, str, float]]  # the command, its size, and its seconds


def timed(folder: Path, *arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([*COMMAND, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL, cwd=folder)
    return time.perf_counter() - started


def make_runs(store: Store, seeds: int) -> int:
    data = DataRecord("0" * 12, *DATA_SETS["imagenet"].counts)
    specs = {spec.hash: spec for name in NAMES for _, _, spec in TABLES[name]("paper").with_seeds(seeds).runs()}
    for spec in specs.values():
        run = store.run(f"{spec.hash}-{data.fingerprint}")
        run.create(spec, data)
        rows = [
            [epoch, *(8 if name == "ranks" else 24 + 60 / epoch + random.random() for name in METRIC_COLUMNS[1:])]
            for epoch in range(1, 91)
        ]
        run.metrics_csv.write_text("".join(",".join(map(str, row)) + "\n" for row in [METRIC_COLUMNS, *rows]))
        run.steps_csv.write_text("step,lr,loss\n" + "".join(f"{step},0.1,{random.random()}\n" for step in range(2000)))
        run.finish({"state": "finished", "steps": 1})
    return len(specs)


def grids(folder: Path, factor: int) -> Times:
    site = Path(__file__).parents[1] / "jobs" / "clusters" / "infiniband.toml"
    chosen = [*NAMES, "--seeds", 5 * factor]
    size = f"{make_runs(Store(folder / 'results'), 5 * factor):,} runs"
    for command in ("plan", "predict", "status"):
        yield command, size, timed(folder, command, *chosen, "--cluster", site)
    for command in ("table", "plot", "report", "export"):
        yield command, size, timed(folder, command, *chosen)


def images(folder: Path, factor: int) -> Times:
    """Photographs of 160 x 120 pixels, which a run crops to 64."""
    generator, count = np.random.default_rng(0), 1000 * factor
    for number in range(count):
        path = folder / "photos" / ("train" if number // 10 % 5 else "val") / str(number % 10) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(20 * (1 + number % 10), size=(6, 8, 3), dtype="u1")).resize((160, 120)).save(
            path
        )
    size = f"{count:,} images"
    (folder / "run.toml").write_text(RUN.format("pack", "image_size = 64"))
    (folder / "sharp.toml").write_text('parent = "run.toml"\n[measure]\nname = "sharpness"\niterations = 3\n')
    yield "prepare", size, timed(folder, "prepare", "photos", "pack")
    yield "train, one step", size, timed(folder, "train", "run.toml", "--stop-after", 1, "--results", "paused")
    yield "train, one epoch", size, timed(folder, "train", "run.toml")
    (run,) = (folder / "results" / "runs").iterdir()
    yield "evaluate", size, timed(folder, "evaluate", run)
    yield "sharpness", size, timed(folder, "train", "sharp.toml")
    sweep = ["--batches", 128, "--rules", "linear", "--optimizers", "sgd", "--seeds", 2, "--tolerance", 100]
    yield "sweep, three more runs", size, timed(folder, "sweep", "run.toml", *sweep)


def slurm(folder: Path, factor: int) -> Times:
    (folder / "held.toml").write_text(
        'partition = "main"\ngpus_per_node = 0\ncpus_per_node = 1\n[sbatch]\nhold = true\n'
    )
    chosen = ["goyal-figure1", "--scale", "small", "--seeds", 10 * factor, "--cluster", "held.toml"]
    for command in ("submit", "status", "cancel"):
        yield f"{command}, queued", f"{80 * factor} runs", timed(folder, command, *chosen)


if __name__ == "__main__":
    lines: dict[str, list[str]] = {}
    for part in sys.argv[1:] or ["grids", "images"]:
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as name:
                for command, size, seconds in {"grids": grids, "images": images, "slurm": slurm}[part](
                    Path(name), factor
                ):
                    lines.setdefault(command, [command]).extend([size, f"{seconds:.1f} s"])
    print(columns(list(lines.values())))
