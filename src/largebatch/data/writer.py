"""Writing a pack, a record batch at a time, so that a killed writer can go on from its last one."""

import hashlib
import io
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from largebatch.data import images
from largebatch.data.header import SPLITS, Header, ObjectFiles, index_path, mean_image_path, read_header, split_path
from largebatch.data.objects import Annotations, write_objects
from largebatch.data.overlap import Overlap
from largebatch.errors import UserError
from largebatch.files import atomic_write
from largebatch.spec import CAFFE_CANVAS

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

SCHEMA = pa.schema([("image", pa.large_binary()), ("label", pa.int32()), ("name", pa.string())])
RECORD_BATCH_BYTES = 128 << 20
RECORD_BATCH_IMAGES = 4096
ARROW_MAGIC_BYTES = 8  # after them, an Arrow file reads as a stream, which needs no footer


@dataclass(frozen=True)
class Entry:
    name: str
    label: int
    stored: bytes  # the source file, or raw pixels in a decoded pack
    shape: tuple[int, int, int]  # height, width, channels
    canvas: images.Pixels | None  # for the mean image; given for training images
    trail: str = ""  # a digest of the source's listing up to this image

    @classmethod
    def of(cls, name: str, label: int, stored: bytes, image: Image.Image, split: str) -> "Entry":
        canvas = images.to_pixels(images.caffe_canvas(image)) if split == "train" else None
        return cls(name, label, stored, (image.height, image.width, len(image.getbands())), canvas)


def journal_path(pack: Path) -> Path:
    return pack / ".journal.npz"


@dataclass
class Journal:
    """What is known of the entries that are safely on disk."""

    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    batches: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    file_bytes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SPLITS, 0))
    trail: str = ""
    sizes: list[list[int]] = field(default_factory=list)  # the first two that differ
    channels: int = 1
    grey_sum: NDArray[np.int64] = field(default_factory=lambda: np.zeros((CAFFE_CANVAS, CAFFE_CANVAS, 1), np.int64))
    colour_sum: NDArray[np.int64] = field(default_factory=lambda: np.zeros((CAFFE_CANVAS, CAFFE_CANVAS, 3), np.int64))

    def add(self, split: str, entry: Entry) -> None:
        self.counts[split] += 1
        self.trail = entry.trail
        if len(self.sizes) < 2 and list(entry.shape[:2]) not in self.sizes:
            self.sizes.append(list(entry.shape[:2]))
        self.channels = max(self.channels, entry.shape[2])
        if entry.canvas is not None:
            total = self.grey_sum if entry.shape[2] == 1 else self.colour_sum
            total += entry.canvas

    def mean_image(self) -> NDArray[np.float32]:
        return ((self.grey_sum + self.colour_sum)[..., : self.channels] / self.counts["train"]).astype(np.float32)

    def save(self, pack: Path) -> None:
        plain = {name: value for name, value in vars(self).items() if not name.endswith("_sum")}
        with atomic_write(journal_path(pack)) as file:
            np.savez(file, plain=json.dumps(plain), grey_sum=self.grey_sum, colour_sum=self.colour_sum)

    @classmethod
    def load(cls, pack: Path) -> Self:
        """An empty journal, unless the folder still holds all that the saved one records."""
        if not journal_path(pack).exists():
            return cls()
        with np.load(journal_path(pack)) as saved:
            journal = cls(**json.loads(str(saved["plain"])), grey_sum=saved["grey_sum"], colour_sum=saved["colour_sum"])
        files = [(split_path(pack, split), size) for split, size in journal.file_bytes.items() if size]
        return journal if all(path.exists() and path.stat().st_size >= size for path, size in files) else cls()


class _ResumedFile(io.BufferedWriter):
    """Passes over its first `kept` bytes. Arrow cannot append, but it can be shown the old batches again."""

    def __init__(self, path: Path, kept: int) -> None:
        super().__init__(io.FileIO(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "w"))
        self.truncate(kept)
        self.kept = kept

    def write(self, data: "ReadableBuffer") -> int:
        if self.tell() >= self.kept:
            return super().write(data)
        self.seek(size := memoryview(data).nbytes, os.SEEK_CUR)
        return size

    def sync(self) -> None:
        self.flush()
        os.fsync(self.fileno())


def write_pack(
    pack: Path,
    classes: list[str],
    splits: Mapping[str, Iterable[Entry]],
    decoded: bool = False,
    compression: str | None = None,
    resume: Journal | None = None,
    original: Path | None = None,
    features: bool = False,
    annotations: Annotations | None = None,
    overlap: Overlap | None = None,
) -> Header:
    """`compression` trades memory mapping for size, and suits only packs that fit in memory.

    With `resume`, `splits` hold only the entries after the journal's. A pack made from an `original` one takes
    that one's fingerprint and mean image.
    """
    journal = resume or Journal()
    pack.mkdir(parents=True, exist_ok=True)
    journal.save(pack)
    digest = hashlib.sha256(json.dumps(len(classes)).encode())
    for split in SPLITS:
        for batch in _write_split(pack, split, splits[split], journal, compression):
            for label, stored in () if original else _rows(batch):
                digest.update(f"{split} {label} {len(stored)} ".encode())
                digest.update(stored)
                if overlap:
                    overlap.add(split, stored)
        if not compression:
            _write_index(pack, split, journal.counts[split])
    if overlap:
        overlap.check()
    objects = None
    if annotations:
        digest.update(annotations.digest.encode())
        sizes = {split: write_objects(pack, split, annotations.tables[split]) for split in SPLITS}
        objects = ObjectFiles(sizes, annotations.category_ids, annotations.masks)
    elif journal.counts["train"]:
        with atomic_write(mean_image_path(pack)) as file:
            np.save(file, np.load(mean_image_path(original)) if original else journal.mean_image())
    header = Header(
        fingerprint=read_header(original).fingerprint if original else digest.hexdigest()[:12],
        classes=classes,
        counts=journal.counts,
        file_bytes={split: split_path(pack, split).stat().st_size for split in SPLITS},
        channels=journal.channels,
        size=journal.sizes[0] if len(journal.sizes) == 1 else None,
        decoded=decoded,
        compressed=bool(compression),
        features=features,
        source=journal.trail or None,
        objects=objects,
    )
    header.write(pack)
    journal_path(pack).unlink()
    return header


def _write_split(
    pack: Path, split: str, entries: Iterable[Entry], journal: Journal, compression: str | None
) -> Iterator[pa.RecordBatch]:
    """Yields every batch of the file, old and new."""
    path = split_path(pack, split)
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec(compression, 19) if compression else None)
    with _ResumedFile(path, journal.file_bytes[split]) as file:
        with pa.ipc.new_file(file, SCHEMA, options=options) as out:
            if journal.batches[split]:
                kept = pa.ipc.open_stream(pa.memory_map(str(path)).read_buffer()[ARROW_MAGIC_BYTES:])
                for batch in itertools.islice(kept, journal.batches[split]):
                    out.write_batch(batch)
                    yield batch
                if file.tell() != file.kept:
                    raise UserError(f"{path} was begun by another version of pyarrow. Delete {pack}, and start again.")
            for batch in _batches(entries, split, journal):
                out.write_batch(batch)
                file.sync()
                journal.batches[split] += 1
                journal.file_bytes[split] = file.tell()
                journal.save(pack)
                yield batch
        file.sync()


def _batches(entries: Iterable[Entry], split: str, journal: Journal) -> Iterator[pa.RecordBatch]:
    remaining = iter(entries)
    while True:
        rows, size = [], 0
        for entry in itertools.islice(remaining, RECORD_BATCH_IMAGES):
            journal.add(split, entry)
            rows.append((entry.stored, entry.label, entry.name))
            if (size := size + len(entry.stored)) >= RECORD_BATCH_BYTES:
                break
        if not rows:
            return
        yield pa.record_batch([list(column) for column in zip(*rows, strict=True)], SCHEMA)


def image_bounds(column: pa.LargeBinaryArray) -> NDArray[np.int64]:
    """Where each image starts in the column's data, and where the last one ends."""
    return np.frombuffer(column.buffers()[1], np.int64, len(column) + 1)


def _rows(batch: pa.RecordBatch) -> Iterator[tuple[int, memoryview]]:
    data, spans = memoryview(batch["image"].buffers()[2]), itertools.pairwise(image_bounds(batch["image"]).tolist())
    return ((label, data[start:end]) for label, (start, end) in zip(batch["label"].to_pylist(), spans, strict=True))


def _write_index(pack: Path, split: str, count: int) -> None:
    """With it, opening a split reads nothing from the split's own file, however large."""
    mapped = pa.memory_map(str(split_path(pack, split))).read_buffer()
    reader, index, row = pa.ipc.open_file(mapped), np.empty((3, count), np.int64), 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        bounds = image_bounds(batch["image"]) + (batch["image"].buffers()[2].address - mapped.address)
        index[:, row : row + len(batch)] = batch["label"].to_numpy(), bounds[:-1], bounds[1:]
        row += len(batch)
    with atomic_write(index_path(pack, split)) as file:
        np.save(file, index)
