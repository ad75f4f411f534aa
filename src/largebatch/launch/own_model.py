"""Checking an outside model before a launch, and recording and freezing the source of the user's own."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from largebatch.catalogue import Footprint
from largebatch.errors import UserError
from largebatch.files import write_json
from largebatch.store import Run
from largebatch.task import Task

MAX_COPIED_BYTES = 16 << 20  # larger files, such as weights, are linked


@dataclass(frozen=True)
class CheckedModel:
    footprint: Footprint
    sources: dict[str, Path]

    @cached_property
    def digest(self) -> str:
        """Of the files' own names and contents, so it does not depend on the working directory."""
        parts = set()
        for path in self.sources.values():
            with path.open("rb") as file:
                parts.add(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
        return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:12]


def check_model(task: Task) -> CheckedModel:
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        command = [sys.executable, "-P", "-B", "-m", "largebatch.models.check", str(answer)]
        cwd = task.module_folders[-1] if task.module_folders else None
        done = subprocess.run(command, cwd=cwd, input=task.to_json(), capture_output=True, text=True, errors="replace")
        if not answer.exists():
            raise UserError(
                f"model: checking {task.spec.model} ended with status {done.returncode}:\n{done.stderr[-2000:]}"
            )
        found = json.loads(answer.read_text())
    if "error" in found:
        raise UserError(found["error"])
    return CheckedModel(Footprint(**found["footprint"]), {name: Path(path) for name, path in found["sources"].items()})


def require_same_source(run: Run, model: CheckedModel) -> None:
    """A run that has not trained yet is free to follow the source."""
    known = run.source_digests()
    if known and model.digest not in known and (run.result() or run.checkpoints() or run.has_writer()):
        raise UserError(
            f"the model's source has changed since run {run.id} was trained (its copy is in "
            f"{run.recorded_model}). If the edit changes the experiment, raise `revision` in the run file. If "
            "it changes nothing, repeat the command with --same-model."
        )


def record_source(run: Run, model: CheckedModel) -> None:
    trained = bool(run.result() or run.checkpoints())
    known = run.source_digests() if trained else []
    stamp = run.frozen_model / f".{model.digest}"
    if not run.result() and not stamp.exists():
        shutil.rmtree(run.frozen_model, ignore_errors=True)
        for name, path in model.sources.items():
            _copy(path, run.frozen_model / name)
        stamp.touch()
    if not known:
        shutil.rmtree(run.recorded_model, ignore_errors=True)
        for name, path in model.sources.items():
            if path.suffix == ".py":
                _copy(path, run.recorded_model / name)
    if model.digest not in known:
        write_json(run.path / "model.json", {"digests": [*known, model.digest]})


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_size > MAX_COPIED_BYTES:
        target.symlink_to(source.resolve())
    else:
        shutil.copyfile(source, target)
