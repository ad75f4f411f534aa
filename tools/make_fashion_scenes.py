"""Rebuild the embedded detection pack: python tools/make_fashion_scenes.py

Each scene is one to three items of the embedded Fashion-MNIST sample, resized and placed apart on black. An item's
mask is its bright pixels. The scenes are written in COCO's format, and prepared as any other data set is.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from scipy.ndimage import binary_fill_holes

from largebatch.catalogue import DATA_SETS
from largebatch.data import cocotools
from largebatch.data.header import SPLITS
from largebatch.data.pack import Split
from largebatch.data.prepare import LOCK_NAME, prepare

SIDE = 64
ITEM_SIDES = (22, 34)
BRIGHT = 24


def place_items(canvas: np.ndarray, items: Split, generator: np.random.Generator) -> Iterator[dict[str, Any]]:
    taken = np.zeros(canvas.shape, bool)
    for index in generator.integers(len(items), size=12):
        side = generator.integers(*ITEM_SIDES)
        top, left = generator.integers(SIDE - side + 1, size=2)
        window = np.s_[top : top + side, left : left + side]
        if taken[window].any() or taken.mean() > 0.45:
            continue
        taken[window] = True
        canvas[window] = items.image(index).resize((side, side), Image.Resampling.BILINEAR)
        mask = np.zeros(canvas.shape, np.uint8)
        mask[window] = binary_fill_holes(canvas[window] > BRIGHT)
        shape = {"size": [SIDE, SIDE], "counts": cocotools.encode(mask).decode()}
        yield {"category_id": int(items.labels[index]), "segmentation": shape}


def write_split(folder: Path, items: Split, count: int, generator: np.random.Generator) -> None:
    folder.mkdir()
    images, annotations = [], []
    for number in range(count):
        canvas = np.zeros((SIDE, SIDE), np.uint8)
        annotations += [each | {"image_id": number} for each in place_items(canvas, items, generator)]
        images.append({"id": number, "file_name": f"{number}.png", "height": SIDE, "width": SIDE})
        Image.fromarray(canvas).save(folder / f"{number}.png", optimize=True)
    categories = [{"id": label, "name": name} for label, name in enumerate(items.header.classes)]
    whole = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(whole))


if __name__ == "__main__":
    sample, scenes = DATA_SETS["fashion-sample"], DATA_SETS["fashion-scenes"]
    assert sample.embedded and scenes.embedded and scenes.counts
    with tempfile.TemporaryDirectory() as source:
        for seed, (split, count) in enumerate(zip(SPLITS, scenes.counts, strict=False)):
            write_split(Path(source, split), Split(sample.embedded, split), count, np.random.default_rng(seed))
        shutil.rmtree(scenes.embedded, ignore_errors=True)
        header = replace(prepare(Path(source), scenes.embedded), source=None)
    header.write(scenes.embedded)
    (scenes.embedded / LOCK_NAME).unlink()
    shutil.copy(sample.embedded / "LICENSE", scenes.embedded)
    print(header)
