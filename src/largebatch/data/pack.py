"""Packs: each split is one memory-mapped Arrow file of images, labels and source names."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from largebatch.data import images
from largebatch.data.header import SPLITS, Header, mean_image_path, read_header, split_path
from largebatch.files import atomic_write
from largebatch.spec import CAFFE_CANVAS

SCHEMA = pa.schema([("image", pa.large_binary()), ("label", pa.int32()), ("name", pa.string())])
RECORD_BATCH_BYTES = 128 << 20


@dataclass(frozen=True)
class Entry:
    name: str
    label: int
    stored: bytes  # the source file, or raw pixels in a decoded pack
    shape: tuple[int, int, int]  # height, width, channels
    canvas: images.Pixels | None  # for the mean image; given for training images

    @classmethod
    def of(cls, name: str, label: int, stored: bytes, image: Image.Image, split: str) -> "Entry":
        canvas = images.to_pixels(images.caffe_canvas(image)) if split == "train" else None
        return cls(name, label, stored, (image.height, image.width, len(image.getbands())), canvas)


class _Summary:
    """Gathers what the header records while entries stream past."""

    def __init__(self, classes: int) -> None:
        self.digest = hashlib.sha256(json.dumps(classes).encode())
        self.counts = dict.fromkeys(SPLITS, 0)
        self.sizes: set[tuple[int, int]] = set()
        self.channels = 1
        self.canvas_sums = {channels: np.zeros((CAFFE_CANVAS, CAFFE_CANVAS, channels), np.int64) for channels in (1, 3)}

    def add(self, split: str, entry: Entry) -> None:
        self.digest.update(f"{split} {entry.label} {len(entry.stored)} ".encode())
        self.digest.update(entry.stored)
        self.counts[split] += 1
        if len(self.sizes) < 2:
            self.sizes.add(entry.shape[:2])
        self.channels = max(self.channels, entry.shape[2])
        if entry.canvas is not None:
            self.canvas_sums[entry.shape[2]] += entry.canvas

    def mean_image(self) -> NDArray[np.float32]:
        total = (self.canvas_sums[1] + self.canvas_sums[3])[..., : self.channels]
        return (total / self.counts["train"]).astype(np.float32)


def write_pack(
    pack: Path,
    classes: list[str],
    splits: Mapping[str, Iterable[Entry]],
    decoded: bool = False,
    compression: str | None = None,
) -> Header:
    """`compression` trades memory mapping for size, and suits only packs that fit in memory."""
    summary = _Summary(len(classes))
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec(compression, 19) if compression else None)
    for split in SPLITS:
        with atomic_write(split_path(pack, split)) as file, pa.ipc.new_file(file, SCHEMA, options=options) as out:
            for chunk in _chunks(splits[split], split, summary):
                out.write_batch(pa.record_batch([list(column) for column in zip(*chunk, strict=True)], SCHEMA))
    with atomic_write(mean_image_path(pack)) as file:
        np.save(file, summary.mean_image())
    header = Header(
        fingerprint=summary.digest.hexdigest()[:12],
        classes=classes,
        counts=summary.counts,
        file_bytes={split: split_path(pack, split).stat().st_size for split in SPLITS},
        channels=summary.channels,
        size=list(summary.sizes.pop()) if len(summary.sizes) == 1 else None,
        decoded=decoded,
    )
    header.write(pack)
    return header


def _chunks(entries: Iterable[Entry], split: str, summary: _Summary) -> Iterator[list[tuple[bytes, int, str]]]:
    chunk, size = [], 0
    for entry in entries:
        summary.add(split, entry)
        chunk.append((entry.stored, entry.label, entry.name))
        size += len(entry.stored)
        if size >= RECORD_BATCH_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class Split:
    """Random access to one split of a pack, or to `limit` images evenly spaced through it."""

    def __init__(self, pack: Path, split: str, limit: int | None = None) -> None:
        self.header = read_header(pack)
        table = pa.ipc.open_file(pa.memory_map(str(split_path(pack, split)))).read_all()
        self._chunks = table["image"].chunks
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        count = min(len(table), limit or len(table))
        self._rows = np.arange(count) * len(table) // count
        self.labels: NDArray[np.int64] = table["label"].to_numpy()[self._rows].astype(np.int64)

    def __len__(self) -> int:
        return len(self._rows)

    def stored(self, index: int) -> memoryview:
        row = self._rows[index]
        chunk = int(self._starts.searchsorted(row, "right")) - 1
        return memoryview(self._chunks[chunk][row - self._starts[chunk]].as_buffer())

    def image(self, index: int) -> Image.Image:
        if not self.header.decoded:
            return images.decode(self.stored(index))
        return Image.fromarray(self.pixels(index).squeeze(2) if self.header.channels == 1 else self.pixels(index))

    def pixels(self, index: int) -> images.Pixels:
        """An image of a decoded pack, without a copy."""
        return np.frombuffer(self.stored(index), np.uint8).reshape(*self.header.size or (), self.header.channels)
