"""Files that are either whole or absent, and the format version that they carry."""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from largebatch.errors import UserError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write under a hidden name, and rename to `path` once the bytes are on disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def make_untracked(folder: Path) -> None:
    """A folder that git ignores wherever it lies. Job scripts and logs may hold a site's secrets."""
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", "*\n")


def csv_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, json.dumps(record, indent=2, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}") from error
    return record


def check_format(path: Path, record: Mapping[str, Any], supported: int) -> None:
    if record.get("format") != supported:
        raise UserError(
            f"{path} has format {record.get('format')}, and this version of largebatch reads format "
            f"{supported}. Upgrade largebatch."
        )
