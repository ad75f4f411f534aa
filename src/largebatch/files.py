"""Files that are either whole or absent, and the format version that they carry."""

import errno
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from largebatch.errors import UserError


@contextmanager
def atomic_write(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """Write under a hidden name, and rename to `path` once the bytes are on disk.

    Only its owner can read a `private` file.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch(0o600 if private else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a failed write names no file
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, private: bool = False) -> None:
    with atomic_write(path, private) as file:
        file.write(text.encode())


def make_untracked(folder: Path) -> None:
    """A folder that git ignores wherever it lies. Job scripts and logs may hold a site's secrets."""
    if not (folder / ".gitignore").exists():
        write_text(folder / ".gitignore", "*\n")


def csv_text(text: str) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def write_json(path: Path, record: Mapping[str, Any], private: bool = False) -> None:
    write_text(path, json.dumps(record, indent=2, allow_nan=False) + "\n", private)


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
