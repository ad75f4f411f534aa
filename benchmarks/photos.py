"""A folder of JPEGs for the benchmarks."""

import itertools
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

CLASSES = 10
SYNTHETIC = 100


def synthetic_photos(folder: Path) -> list[Path]:
    """Noise at several scales, at ImageNet's usual size (500x375) and file size (about 110 kB)."""
    generator = np.random.default_rng(0)
    folder.mkdir(parents=True)
    for number in range(SYNTHETIC):
        pixels = np.zeros((375, 500, 3))
        for side, weight in ((4, 0.5), (32, 0.3), (250, 0.2)):
            noise = Image.fromarray(generator.integers(256, size=(side, side, 3), dtype=np.uint8))
            pixels += weight * np.asarray(noise.resize((500, 375), Image.Resampling.BILINEAR))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.jpg", quality=94, subsampling=0)
    return sorted(folder.iterdir())


def class_folders(source: Path | None, folder: Path, count: int) -> str:
    """Link `count` training images into `folder`, repeating the source's if need be. Returns what they are."""
    if source:
        files = sorted(path.resolve() for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
        if not files:
            raise SystemExit(f"{source} holds no JPEG files")
    else:
        files = synthetic_photos(folder / "synthetic")
    for number, file in zip(range(count), itertools.cycle(files)):
        link = folder / "train" / str(number % CLASSES) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    for number, file in zip(range(CLASSES), itertools.cycle(files)):
        mirrored = folder / "val" / str(number) / f"{number}.jpg"  # `prepare` refuses training images there
        mirrored.parent.mkdir(parents=True)
        ImageOps.mirror(Image.open(file).convert("RGB")).save(mirrored)
    used = files[:count]
    kilobytes = sum(file.stat().st_size for file in used) / len(used) / 1000
    return f"{len(used)} {f'JPEGs from {source.name}' if source else 'synthetic JPEGs'}, {kilobytes:.0f} kB on average"
