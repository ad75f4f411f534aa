"""A user's project in miniature: models whose weights say which source they came from, packs, and grids."""

from pathlib import Path

import numpy as np
from PIL import Image
from support import weights, write_toml

from largebatch.data.prepare import prepare
from largebatch.files import write_text

RUN = {
    "model": "net:build",
    "data": "fashion-sample",
    "batch": 8,
    "epochs": 2,
    "train_images": 16,
    "val_images": 16,
    "precision": "float64",
    "optimizer": {"lr": 0.01},
}
NET = """
import os, sys
from pathlib import Path
import torch
from torch import nn
HERE = Path(__file__).parent
{top}
def build(num_classes, **arguments):
    width = int({width})
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4, width), nn.Linear(width, num_classes))
"""
GRID = """
from largebatch.api import Cell, Claim, RunSpec, Table
from largebatch.papers.metrics import FINAL_LOSS
def tables(scale):
    base = RunSpec.parse({run!r})
    cells = [Cell(row, "loss", base.replace(**changes), {seeds}, FINAL_LOSS) for row, changes in {rows!r}.items()]
    return [Table("mine", {title!r}, cells, plots=())]
"""


def write(path, text):
    write_text(Path(path), str(text))
    return Path(path)


def write_net(width, path="net.py", top=""):
    """`width` is Python's text for the width of its hidden layer."""
    return write(path, NET.format(width=width, top=top))


def width_of(run):
    return len(weights(run)["2.weight"])


def write_run(path="run.toml", **changes):
    return write_toml(Path(path), RUN | changes)


def write_grid(path="grid.py", rows=None, seeds=1, title="Mine", **changes):
    rows = rows or {"small": {"batch": 4}, "large": {"batch": 8}}
    return write(path, GRID.format(run=RUN | changes, rows=rows, seeds=seeds, title=title))


def make_pack(folder, seed):
    """Grey 8 x 8 images in two classes."""
    generator = np.random.default_rng(seed)
    for split in ("train", "val"):
        for number in range(16):
            path = folder / "images" / split / str(number % 2) / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(generator.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
    prepare(folder / "images", folder / "pack")
    return folder / "pack"
