"""Checking an outside model before a launch, and pinning a run to the user's own."""

import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from largebatch import privacy
from largebatch.catalogue import Footprint
from largebatch.errors import UserError
from largebatch.pins.frozen import FrozenCopy, mirrored
from largebatch.pins.record import Inputs, Pin, inputs_path, keep_inputs, keep_locations, variant_of
from largebatch.store import Run
from largebatch.task import Task

ANSWER, COPY = "answer.json", "copy"  # what `model_check` leaves in its folder


@dataclass(frozen=True)
class Source:
    """One version of the user's model."""

    pin: Pin
    copy: FrozenCopy
    modules: dict[str, Path]  # by their path below the folder from which they were imported
    locations: dict[str, str]  # the paths of the pin's files that lie elsewhere
    inputs: Inputs | None  # None if it was itself read from a run's frozen copy

    @property
    def digest(self) -> str:
        return self.pin.digests[0]


@dataclass(frozen=True)
class CheckedModel:
    footprint: Footprint
    source: Source | None  # only the user's own model has one


def _run_check(task: Task, folder: Path) -> None:
    command = [sys.executable, "-P", "-B", "-m", "largebatch.launch.model_check", str(folder)]
    done = subprocess.run(command, input=task.to_json(), capture_output=True, text=True, errors="replace")
    if not (folder / ANSWER).exists():
        raise UserError(
            f"model: checking {task.spec.model} ended with status {done.returncode}:\n{done.stderr[-2000:]}"
        )


def check_model(task: Task, workspace: Path) -> CheckedModel:
    """The frozen copy of the user's own model is made below `workspace`."""
    folder = Path(tempfile.mkdtemp(dir=workspace)).resolve()
    _run_check(task, folder)
    found = json.loads((folder / ANSWER).read_text())
    if "error" in found:
        raise UserError(found["error"])
    source = None
    if task.spec.own_model:
        pin = Pin((found["digest"],), found["files"], variant_of(task.spec.resolved()))
        modules = {name: Path(path) for name, path in found["modules"].items()}
        inputs = Inputs(**found["inputs"]) if found["inputs"] else None
        source = Source(pin, FrozenCopy.read(folder / COPY), modules, found["locations"], inputs)
    return CheckedModel(Footprint(**found["footprint"]), source)


def differences(run: Run, source: Source) -> list[str]:
    """The files in which the source differs from the run's model."""
    pin = Pin.of_run(run)
    if pin is None:
        return []
    return [source.locations.get(name, name) for name in pin.differences(source.pin)]


def is_version_of(run: Run, source: Source) -> bool:
    """The digest alone cannot tell: it stays when two files of one name trade their contents."""
    return source.digest in run.source_digests() and not differences(run, source)


def accept_source(run: Run, source: Source) -> None:
    """Count the source as a version of the run's model."""
    if pin := Pin.of_run(run):
        pin.accepting(source.pin).write(run)
        keep_locations(run, source.locations)
        if source.inputs and source.pin.variant == pin.variant:
            keep_inputs(run, source.inputs)


def pin_source(run: Run, source: Source) -> None:
    """Make the source the only model of a run that has nothing to resume from."""
    if not is_version_of(run, source):
        for log in run.path.glob("*.csv"):  # of an earlier model that never saved
            log.unlink()
    source.pin.write(run)
    inputs_path(run).unlink(missing_ok=True)
    if source.inputs:
        keep_inputs(run, source.inputs)
    keep_locations(run, source.locations)
    shutil.rmtree(run.recorded_model, ignore_errors=True)
    python_files = {name: path for name, path in source.modules.items() if path.suffix == ".py"}
    committable = privacy.committable(run.path, python_files.values())
    for name, path in python_files.items():
        if committable is None or path in committable:
            (run.recorded_model / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source.copy.root / mirrored(path), run.recorded_model / name)
    privacy.write_run_rules(run, with_model=bool(committable))
