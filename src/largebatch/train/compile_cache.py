"""A run's compiled kernels, kept while it is unfinished, since a requeued job may start on a node with no cache."""

import warnings
from contextlib import suppress
from pathlib import Path

import torch

from largebatch.files import atomic_write
from largebatch.store import Run


def path_of(run: Run) -> Path:
    return run.launch_folder / "compiled"


def keep(run: Run) -> None:
    """A full disk is for the checkpoint to report."""
    if artifacts := torch.compiler.save_cache_artifacts():
        with suppress(OSError), atomic_write(path_of(run)) as file:
            file.write(artifacts[0])


def restore(run: Run) -> None:
    """Entries are keyed on the code, the device and torch's version, so those that do not fit go unused."""
    try:
        torch.compiler.load_cache_artifacts(path_of(run).read_bytes())
    except FileNotFoundError:
        pass
    except Exception as error:
        warnings.warn(f"compiling again, since {path_of(run)} cannot be used: {error}", stacklevel=1)
