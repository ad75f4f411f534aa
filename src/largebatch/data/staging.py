"""Copying a pack to a node's own disk, once for all the ranks and jobs that run there."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from largebatch.data.header import data_paths, header_path, read_header
from largebatch.errors import UserError
from largebatch.locks import Busy, locked

BLOCK_BYTES = 64 << 20
SPARE_BYTES = 2 << 30  # left free for compile caches and other jobs
TICK_S = 0.5


def stage(pack: Path, scratch: Path, tick: Callable[[], None]) -> Path:
    """The pack's copy below `scratch`, this user's folder on the node; or `pack`, if no copy can be made there.

    `tick` is called often while this process copies, or waits for another that does.
    """
    fingerprint = read_header(pack).fingerprint
    copy = scratch / "packs" / f"{fingerprint}-{hashlib.sha256(header_path(pack).read_bytes()).hexdigest()[:8]}"
    try:
        while not _is_whole(copy):
            tick()
            with suppress(Busy), locked(copy.with_suffix(".lock"), TICK_S, "another process is staging"):
                if not _is_whole(copy):
                    _copy_pack(pack, copy, tick)
                    break
    except OSError as error:
        print(f"reading {pack} in place, since it cannot be staged to {scratch}: {error}", file=sys.stderr)
        return pack
    return copy


def _is_whole(copy: Path) -> bool:
    try:
        read_header(copy)
    except (UserError, FileNotFoundError):
        return False
    return True


def _copy_pack(pack: Path, copy: Path, tick: Callable[[], None]) -> None:
    shutil.rmtree(copy, ignore_errors=True)  # what a killed job left
    files = [path for path in data_paths(pack) if path.exists()]
    needed, free = sum(path.stat().st_size for path in files) + SPARE_BYTES, shutil.disk_usage(copy.parent).free
    if needed > free:
        raise OSError(f"it needs {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")
    copy.mkdir()
    try:
        for path in [*files, header_path(pack)]:  # the header last, since it marks a whole pack
            with path.open("rb") as source, (copy / path.name).open("wb") as target:
                while block := source.read(BLOCK_BYTES):
                    tick()
                    target.write(block)
                    target.flush()
                    os.fsync(target.fileno())  # block by block, so that no wait outlasts the watchdog
    except BaseException:
        shutil.rmtree(copy)
        raise
