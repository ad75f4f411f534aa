"""The objects in a detection pack's images: a memory-mapped Arrow file for each split, with a row for each image.

In such a pack, an image's label is the number of its row.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from largebatch.data.header import objects_path
from largebatch.files import atomic_write

ROWS_PER_BATCH = 1024
_OBJECT = pa.struct(
    [
        ("label", pa.int32()),
        ("box", pa.list_(pa.float64(), 4)),
        ("area", pa.float64()),
        ("crowd", pa.bool_()),
        ("mask", pa.large_binary()),
    ]
)
SCHEMA = pa.schema([("id", pa.string()), ("height", pa.int32()), ("width", pa.int32()), ("objects", pa.list_(_OBJECT))])


class Object(TypedDict):
    label: int  # among the pack's classes, from 0
    box: list[float]  # left, top, width and height, as annotated
    area: float
    crowd: bool
    mask: bytes | None  # None in a data set of boxes


class Annotated(TypedDict):
    id: str  # the source's, as JSON
    height: int
    width: int
    objects: list[Object]


@dataclass(frozen=True)
class Annotations:
    """The objects of a detection data set."""

    tables: dict[str, pa.Table]  # by split, with a row for each image
    digest: str
    category_ids: list[int | str]  # the source's, for each class
    masks: bool


def table_of(images: Iterable[Annotated]) -> tuple[pa.Table, str]:
    """With a digest of its values."""
    remaining, batches, digest = iter(images), [], hashlib.sha256()
    while rows := list(islice(remaining, ROWS_PER_BATCH)):
        for row in rows:
            digest.update(repr([list(each.values()) for each in row["objects"]]).encode())
        batches.append(pa.RecordBatch.from_pylist(rows, SCHEMA))
    return pa.Table.from_batches(batches, SCHEMA), digest.hexdigest()


def write_objects(pack: Path, split: str, table: pa.Table) -> int:
    """Returns the size of the file."""
    with atomic_write(objects_path(pack, split)) as file, pa.ipc.new_file(file, SCHEMA) as out:
        out.write_table(table)
    return objects_path(pack, split).stat().st_size


class Objects:
    def __init__(self, pack: Path, split: str) -> None:
        self._arguments = (pack, split)
        self._table = pa.ipc.open_file(pa.memory_map(str(objects_path(pack, split)))).read_all()

    def __reduce__(self) -> tuple[object, ...]:
        """A worker that is sent these maps the file for itself."""
        return Objects, self._arguments

    def __getitem__(self, row: int) -> Annotated:
        image: Annotated = self._table.slice(row, 1).to_pylist()[0]
        return image

    def upright(self) -> NDArray[np.bool_]:
        """Whether each image is taller than it is wide."""
        return np.asarray(self._table["height"].to_numpy() > self._table["width"].to_numpy())
