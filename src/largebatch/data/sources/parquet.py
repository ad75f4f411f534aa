"""Hugging Face's parquet shards: a column of encoded images, a column of labels, and class names in the schema."""

import json
import re
import threading
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TypeGuard

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from largebatch.data.sources.source import SPLIT_NAMES, Labelled, Source, some
from largebatch.data.sources.tree import File, Folder, Span, base_name, parsing
from largebatch.errors import UserError

LABEL_COLUMNS = ("label", "fine_label", "labels")
NUMBERED = re.compile(r"-(\d+)-of-(\d+)")
_READING = threading.Lock()  # so that threads share a row group, and do not each read it


@dataclass(frozen=True, eq=False)
class _Shard:
    file: File
    path: str
    column: str  # of the images
    classes: list[str] | None
    labels: list[int | str | None]
    names: list[str | None]
    groups: list[tuple[int, int]]  # rows and bytes


def matches(folder: Folder) -> bool:
    return bool(_shard_files(folder, "train"))


def holds_validation(folder: Folder) -> bool:
    return bool(_shard_files(folder, "val"))


def read(folder: Folder) -> Source:
    """Images keep the shards' order: parquet has no quick random access."""
    files = {split: _complete(_shard_files(folder, split)) for split in SPLIT_NAMES}
    if both := {file.name for file in files["train"]} & {file.name for file in files["val"]}:
        raise UserError(f"by its name, {min(both)} could hold training or validation images. Rename or move it.")
    shards = {split: [_open(file) for file in each] for split, each in files.items()}
    if not shards["val"]:
        raise UserError(f"{folder.name} has no validation or test shards")
    defining = shards["train"] or shards["val"]  # the shards that give the class map
    first = defining[0]
    for shard in (*shards["train"], *shards["val"]):
        if shard.classes != first.classes:
            raise UserError(f"{shard.file.name} and {first.file.name} name different classes")
    seen = {label for shard in defining for label in shard.labels if _is_label(label)}
    values = sorted(seen) if first.classes is None else range(len(first.classes))
    label_of = {value: label for label, value in enumerate(values)}
    splits = {split: [row for shard in each for row in _rows(shard, label_of)] for split, each in shards.items()}
    return Source(first.classes or [str(value) for value in values], splits)


def _is_label(value: object) -> TypeGuard[int | str]:
    """Not an empty cell, the -1 of an unlabelled split, a score or a list of labels."""
    if isinstance(value, str):
        return bool(value.strip())
    return isinstance(value, int | float) and value != -1 and float(value).is_integer()


def _shard_files(folder: Folder, split: str) -> list[File]:
    """Either train-00000-of-00002.parquet, or train/0000.parquet."""
    for name in SPLIT_NAMES[split]:
        files = [file for base, file in folder.files.items() if re.match(rf"(.*[-_])?{name}[-_.]", base)]
        if isinstance(inner := folder.children.get(name), Folder):
            files += inner.files.values()
        if shards := [file for file in files if file.name.endswith(".parquet")]:
            return shards
    return []


def _complete(files: list[File]) -> list[File]:
    numbers = [(int(found[1]), int(found[2])) for file in files if (found := NUMBERED.search(base_name(file)))]
    if len({total for _, total in numbers}) > 1 or len(set(numbers)) < len(numbers):
        raise UserError(f"the shards beside {files[0].name} come from more than one download")
    if numbers and len(numbers) < (total := numbers[0][1]):
        missing = {f"{number:05d}" for number in range(total) if (number, total) not in numbers}
        raise UserError(f"of the {total} shards like {files[0].name}, these are missing: {some(missing)}")
    counted = {int(stem) for file in files if (stem := base_name(file).removesuffix(".parquet")).isdecimal()}
    if counted and max(counted) - min(1, *counted) + 1 > len(counted):
        raise UserError(f"the shards beside {files[0].name} are numbered with a gap, so some are missing")
    return files


def _open(file: File) -> _Shard:
    if not isinstance(file.load, Span) or file.load.offset:
        raise UserError(f"{file.name} is inside an archive. Unpack it first.")
    with parsing(file, "parquet"), pq.ParquetFile(file.load.path) as parquet:
        schema = parquet.schema_arrow
        pictures = [each.name for each in schema if pa.types.is_struct(each.type) and _has(each.type, "bytes")]
        label = next((name for name in LABEL_COLUMNS if name in schema.names), None)
        if len(pictures) != 1 or not label:
            raise UserError(
                f"{file.name} should have one column of images and one named {' or '.join(LABEL_COLUMNS)}, "
                f"but has {', '.join(schema.names)}"
            )
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        table = parquet.read([label, f"{pictures[0]}.path"])
        named = pictures[0] in table.column_names
        names = pc.struct_field(table[pictures[0]], "path").to_pylist() if named else [None] * len(table)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        sizes = [(group.num_rows, group.total_byte_size) for group in groups]
        classes = features.get(label, {}).get("names")
        return _Shard(file, file.load.path, pictures[0], classes, table[label].to_pylist(), names, sizes)


def _has(struct: pa.StructType, name: str) -> bool:
    return bool(struct.get_field_index(name) >= 0)


def _rows(shard: _Shard, label_of: dict[int | str, int]) -> Labelled:
    places = [(group, row, size // rows) for group, (rows, size) in enumerate(shard.groups) for row in range(rows)]
    found = []
    for number, (value, path, (group, row, size)) in enumerate(zip(shard.labels, shard.names, places, strict=True)):
        name = f"{shard.file.name} row {number}" + (f" ({path})" if path else "")
        if not _is_label(value) or value not in label_of:
            raise UserError(
                f"{name} has the label {value!r}, which is none of the training classes. An unlabelled test split "
                "cannot serve for validation."
            )
        found.append((label_of[value], File(name, size, shard.file.stamp, partial(_image, shard, group, row))))
    return found


def _image(shard: _Shard, group: int, row: int) -> bytes:
    with _READING:
        stored: bytes | None = _row_group(shard, group)[row].as_py()
    if stored is None:
        raise ValueError("the shard holds no bytes for this image")
    return stored


@lru_cache(maxsize=4)
def _row_group(shard: _Shard, group: int) -> pa.ChunkedArray:
    with pq.ParquetFile(shard.path) as parquet:
        return pc.struct_field(parquet.read_row_group(group, [shard.column])[shard.column], "bytes")
