"""Packs: each split is one memory-mapped Arrow file of images, labels and source names."""

import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image

from largebatch.data import images
from largebatch.data.header import index_path, read_header, split_path
from largebatch.data.writer import Entry, image_bounds, write_pack

__all__ = ["Entry", "Split", "from_pixels", "source_names", "write_pack"]

READS_PER_MAPPING = 2048


class _MappedFile:
    """A mapping that is renewed now and then. One that lasted would grow, in every loader worker, page tables
    of 2 MB for each GB of the file."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._renew()

    def _renew(self) -> None:
        self._mapping, self._reads = mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ), 0

    def __getitem__(self, span: slice) -> memoryview:
        self._reads += 1
        if self._reads > READS_PER_MAPPING:
            self._renew()  # the old mapping goes with the last view of it
        page = span.start - span.start % mmap.PAGESIZE
        self._mapping.madvise(mmap.MADV_WILLNEED, page, span.stop - page)  # fetch this image, not megabytes around it
        return memoryview(self._mapping)[span]


class Split:
    """Random access to one split of a pack, or to `limit` images evenly spaced through it."""

    def __init__(self, pack: Path, split: str, limit: int | None = None) -> None:
        self._arguments = (pack, split, limit)
        self.header = read_header(pack)
        self._bytes: memoryview | _MappedFile
        if self.header.compressed:
            table = _table(pack, split)
            column = table["image"].combine_chunks()
            bounds = image_bounds(column)
            index = np.stack([table["label"].to_numpy(), bounds[:-1], bounds[1:]])
            self._bytes = memoryview(column.buffers()[2])
        else:
            index = np.asarray(np.load(index_path(pack, split), mmap_mode="c"))
            self._bytes = _MappedFile(split_path(pack, split))
        if limit and limit < (count := index.shape[1]):
            index = index.take(np.arange(limit) * count // limit, axis=1)
        self.labels: NDArray[np.int64] = index[0]
        self._starts, self._ends = index[1:]

    def __reduce__(self) -> tuple[object, ...]:
        """A worker that is sent a split maps the files for itself."""
        return Split, self._arguments

    def __len__(self) -> int:
        return len(self.labels)

    def stored(self, index: int) -> memoryview:
        return self._bytes[int(self._starts[index]) : int(self._ends[index])]

    def image(self, index: int) -> Image.Image:
        return from_pixels(self.pixels(index)) if self.header.decoded else images.decode(self.stored(index))

    def pixels(self, index: int) -> images.Pixels:
        """An image of a decoded pack, without a copy."""
        return np.frombuffer(self.stored(index), np.uint8).reshape(*self.header.size or (), self.header.pixel_bytes)


def from_pixels(pixels: images.Pixels) -> Image.Image:
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)


def source_names(pack: Path, split: str) -> Iterator[str]:
    """Where in the source each image came from."""
    return (name for chunk in _table(pack, split)["name"].chunks for name in chunk.to_pylist())


def _table(pack: Path, split: str) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(split_path(pack, split)))).read_all()
