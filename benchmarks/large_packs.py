"""Start-up, resume and workers' memory on generated packs of millions of tiny images."""

import argparse
import io
import itertools
import multiprocessing
import re
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image

from largebatch.data.loader import Batch, Canvases, Loader, training_orders
from largebatch.data.pack import Entry, Split, write_pack
from largebatch.spec import RunSpec

SIDE, CLASSES, BATCH, READINGS = 8, 10, 1024, 5
SPEC = RunSpec.parse(
    {
        "model": "resnet-tiny",
        "data": "generated",
        "batch": BATCH,
        "epochs": 1,
        "augmentation": "pad-crop",
        "image_size": SIDE,
        "optimizer": {"lr": 0.1},
    }
)


def generate(pack: Path, count: int, decoded: bool) -> None:
    entries = []
    for label in range(CLASSES):
        image, file = Image.new("L", (SIDE, SIDE), 20 * label), io.BytesIO()
        image.save(file, "PNG")
        entries.append(Entry.of(str(label), label, image.tobytes() if decoded else file.getvalue(), image, "train"))
    plain = [replace(entry, canvas=None) for entry in entries]  # adding to the mean image would take most of the time
    train = itertools.islice(itertools.chain(entries, itertools.cycle(plain)), count)
    write_pack(pack, [entry.name for entry in entries], {"train": train, "val": plain}, decoded=decoded)


def start(pack: Path, step: int, workers: int) -> tuple[float, Iterator[Batch]]:
    """Seconds from opening the pack to the batch of `step`, and the batches after it."""
    started = time.perf_counter()
    split = Split(pack, "train")
    loader = Loader(
        Canvases(split, SPEC.transform),
        lambda: training_orders(SPEC, len(split), [range(BATCH)], range(step, 2 * len(split) // BATCH)),
        torch.device("cpu"),
        training=True,
        workers=workers,
    )
    batches = iter(loader)
    next(batches)
    return time.perf_counter() - started, batches


def private_megabytes() -> float:
    """Of the largest worker: the pages that it alone has written, and its page tables."""

    def kilobytes(pid: int | None, file: str, field: str) -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())[0])

    pids = [worker.pid for worker in multiprocessing.active_children()]
    return (
        max(kilobytes(pid, "smaps_rollup", "Private_Dirty") + kilobytes(pid, "status", "VmPTE") for pid in pids) / 1e3
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1_300_000, help="images in the pack")
    parser.add_argument("--read", type=int, help="images to read; by default a whole epoch")
    parser.add_argument("--decoded", action="store_true", help="store pixels, not PNG files")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        pack = Path(name) / "pack"
        generate(pack, arguments.count, arguments.decoded)
        resume_s = start(pack, arguments.count // BATCH // 2, arguments.workers)[0]
        first_s, batches = start(pack, 0, arguments.workers)
        print(f"{arguments.count:,} images: first batch after {first_s:.2f} s, in mid-epoch after {resume_s:.2f} s")
        steps = min(arguments.read or arguments.count, arguments.count) // BATCH // READINGS
        for reading in range(1, READINGS + 1):
            for _ in range(steps):
                next(batches)
            print(f"after {reading * steps * BATCH:>10,} images a worker has {private_megabytes():.1f} MB of its own")


if __name__ == "__main__":
    main()
