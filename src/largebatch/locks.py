"""POSIX file locks. They work over NFS, end with the process, and are not held by its forked children."""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from largebatch.errors import UserError


class Busy(UserError):
    """Another process holds the lock."""


@contextmanager
def locked(path: Path, patience_s: float, message: str) -> Iterator[None]:
    deadline = time.monotonic() + patience_s
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        while not _lockf(path, file.fileno(), os.F_TLOCK):
            if time.monotonic() > deadline:
                raise Busy(message)
            time.sleep(0.1)
        yield


def is_locked(path: Path) -> bool:
    """By another process. The holder must not ask: closing any descriptor of the file would unlock it."""
    if not path.exists():
        return False
    with path.open() as file:
        return not _lockf(path, file.fileno(), os.F_TEST)


def _lockf(path: Path, descriptor: int, operation: int) -> bool:
    try:
        os.lockf(descriptor, operation, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return False
        raise UserError(
            f"cannot lock {path}: {error.strerror}. The results folder needs a file system with POSIX locks "
            "(on Lustre, the flock mount option)."
        ) from None
    return True
