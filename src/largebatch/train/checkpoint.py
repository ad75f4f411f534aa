"""Checkpoints: written whole or not at all, the last two kept, and checked before they are trusted."""

import copy
import hashlib
import shutil
import time
import warnings
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from largebatch.errors import UserError
from largebatch.files import atomic_write, check_format
from largebatch.store import Run

FORMAT = 1
INTERVAL_S = (30.0, 600.0)
STUCK_S = 600.0  # after this, the next checkpoint waits for one that is still being written, under the watchdog


def next_due(saving_s: float) -> float:
    """On the monotonic clock: after 100 times as long as the last checkpoint took, within bounds."""
    return time.monotonic() + min(max(100 * saving_s, INTERVAL_S[0]), INTERVAL_S[1])


def save(run: Run, state: dict[str, Any]) -> None:
    with atomic_write(run.checkpoint_path(state["step"])) as file:
        try:
            torch.save({"format": FORMAT, "run": run.id, **state}, file)
        except RuntimeError as error:  # torch hides a full disk behind its failure to close the archive
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    for old in run.checkpoints()[:-2]:
        old.unlink()


def on_cpu(state: Any) -> Any:
    """A copy that training leaves alone, and that needs no GPU to be unpickled."""
    if isinstance(state, dict):
        copied = copy.copy(state)  # a state dict has attributes too
        copied.update((name, on_cpu(value)) for name, value in state.items())
        return copied
    if isinstance(state, list):
        return list(map(on_cpu, state))
    return state.to("cpu", copy=True) if isinstance(state, torch.Tensor) else state


class Writer:
    """Saves while training goes on, one checkpoint at a time."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._due = next_due(0)
        self._writing: Future[float] | None = None

    def is_due(self) -> bool:
        """It raises if the last one failed."""
        if self._writing and self._writing.done():
            self.wait()
        return time.monotonic() > self._due

    def start(self, state: dict[str, Any]) -> None:
        self.wait()
        started, snapshot = time.monotonic(), on_cpu(state)
        self._due = started + STUCK_S

        def write() -> float:
            save(self.run, snapshot)
            return next_due(time.monotonic() - started)

        thread = ThreadPoolExecutor(1)
        self._writing = thread.submit(write)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            self._due = writing.result()


def use_scratch(run: Run, scratch: Path) -> None:
    """Keep the run's checkpoints under `scratch` until it ends."""
    if not run.scratch_link.is_dir():
        folder = scratch / f"{run.id}-{hashlib.sha256(bytes(run.path)).hexdigest()[:8]}"
        folder.mkdir(parents=True, exist_ok=True)
        run.scratch_link.unlink(missing_ok=True)
        run.scratch_link.symlink_to(folder)


def keep_only_newest(run: Run) -> None:
    """Leave one checkpoint, in the run's own folder."""
    if checkpoints := run.checkpoints():
        kept = run.path / checkpoints[-1].name
        if checkpoints[-1] != kept:
            with checkpoints[-1].open("rb") as source, atomic_write(kept) as target:
                shutil.copyfileobj(source, target)
        for path in set(checkpoints) - {kept}:
            path.unlink()
    if run.scratch_link.is_symlink():
        with suppress(OSError):  # it is gone, or holds files that are not ours
            run.scratch_link.resolve().rmdir()
        run.scratch_link.unlink()


def is_whole(path: Path) -> bool:
    """torch.load does not verify the archive's checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, EOFError):
        return False


def newest_whole(run: Run) -> Path | None:
    """Only the run's writer may call it: it clears away what is damaged."""
    for partial in [*run.path.glob(".checkpoint*.partial"), *run.scratch_link.glob(".checkpoint*.partial")]:
        partial.unlink(missing_ok=True)
    for path in reversed(run.checkpoints()):
        if is_whole(path):
            return path
        warnings.warn(f"{path.name} is damaged, so the run resumes from an earlier step", stacklevel=1)
        path.unlink()
    return None


def load(run: Run, path: Path) -> dict[str, Any]:
    state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
    check_format(path, state, FORMAT)
    if state["run"] != run.id:
        raise UserError(f"{path} belongs to run {state['run']}, which has another spec or other data")
    return state


def final_weights(run: Run) -> dict[str, torch.Tensor]:
    result = run.result()
    if result is None or result["state"] != "finished":
        raise UserError(f"run {run.id} {'diverged' if result else 'is unfinished'}, so it has no final weights")
    path = run.checkpoint_path(result["steps"], final=True)
    if not path.exists() or not is_whole(path):
        raise UserError(f"{path} is missing or damaged. Delete the run's result.json to train it again.")
    weights: dict[str, torch.Tensor] = load(run, path)["model"]
    return weights
