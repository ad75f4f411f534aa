import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from coco_support import write_coco
from fake_cluster import cluster, warm_process  # noqa: F401 (fixtures)
from PIL import Image

from largebatch.data.prepare import prepare

with suppress(ImportError):  # the GPU tests run without it
    from hypothesis import settings

    settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("quick")


@pytest.fixture(scope="session")
def real_data():
    """Public data sets, which are not part of the repository."""
    folder = Path(os.environ.get("LARGEBATCH_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set LARGEBATCH_TEST_DATA to a folder of real images")
    return folder


@pytest.fixture(scope="session")
def photo_folder(tmp_path_factory):
    """130 + 23 colour JPEGs of unequal sizes in 7 classes, each class with its own tint."""
    folder = tmp_path_factory.mktemp("photos")
    generator = np.random.default_rng(0)
    tints = generator.integers(128, size=(7, 3))
    for split, count in (("train", 130), ("val", 23)):
        for number in range(count):
            pixels = generator.integers(128, size=(*generator.integers(24, 48, size=2), 3)) + tints[number % 7]
            path = folder / split / f"class{number % 7}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


@pytest.fixture(scope="session")
def photo_pack(photo_folder, tmp_path_factory):
    pack = tmp_path_factory.mktemp("packs") / "photos"
    prepare(photo_folder, pack)
    return pack


@pytest.fixture(scope="session")
def coco_folder(tmp_path_factory):
    return write_coco(tmp_path_factory.mktemp("coco"))


@pytest.fixture(scope="session")
def coco_pack(coco_folder, tmp_path_factory):
    pack = tmp_path_factory.mktemp("packs") / "shapes"
    prepare(coco_folder, pack)
    return pack


@pytest.fixture(scope="session")
def two_packs(tmp_path_factory):
    """Of equal shape, with other images."""
    from projects import make_pack

    return [make_pack(tmp_path_factory.mktemp("grey"), seed) for seed in (1, 2)]
