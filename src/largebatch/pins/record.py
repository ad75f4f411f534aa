"""A run's `model.json`: the digests of the user's model, and comparing them with other runs' and with files."""

import hashlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from largebatch.files import make_untracked, read_json, write_json
from largebatch.pins.listings import Listing
from largebatch.pins.variables import entry_of, value_digest
from largebatch.spec import RunSpec
from largebatch.store import Run, digest

WHOLE = "all files with "  # starts the entry that stands for the whole model


def file_digest(path: Path) -> str:
    status = path.stat()
    return _file_digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@cache
def _file_digest(path: Path, version: tuple[int, ...]) -> str:
    """A table's runs share their files, so each version of a file is read once."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_digest(files: Iterable[Path]) -> str:
    """Of the files' own names and contents, so it does not depend on where they lie."""
    parts = {os.fsencode(path.name) + bytes.fromhex(file_digest(path)) for path in files}
    return hashlib.sha256(b"".join(sorted(parts))).hexdigest()[:12]


def search_path(module_folders: Sequence[Path]) -> list[Path]:
    return [*module_folders, *(Path(folder).absolute() for folder in sys.path)]


def look_up(name: str, module_folders: Sequence[Path]) -> Path | None:
    """The file that a model would now find under this name."""
    candidates = (folder / name for folder in search_path(module_folders))
    return next(filter(os.path.isfile, candidates), None)


@dataclass(frozen=True)
class Pin:
    """The versions of a model that count as one. There are several after `--same-model`."""

    digests: tuple[str, ...]  # of the whole model
    files: Mapping[str, Sequence[str]]  # the digests of each file and other input, by its name
    variant: str  # runs of one variant read the same files

    @classmethod
    def of_run(cls, run: Run) -> Self | None:
        """None unless the run has a model of the user's own."""
        path = run.path / "model.json"
        if not path.exists():
            return None
        record = read_json(path)
        files = record["files"] if "files" in record else _files_of_copy(run, record["digests"])
        return cls(tuple(record["digests"]), files, variant_of(run.record()["resolved"]))

    def write(self, run: Run) -> None:
        path, record = run.path / "model.json", {"digests": list(self.digests), "files": self.files}
        if not path.exists() or read_json(path) != record:
            write_json(path, record)

    @property
    def entries(self) -> dict[str, set[str]]:
        return {name: set(digests) for name, digests in self.files.items()} | {WHOLE + self.variant: set(self.digests)}

    def differences(self, other: "Pin") -> list[str]:
        """The files that both models have, and in other versions. Other arguments may lead to other files."""
        return conflicts(self.entries, other.entries)

    def accepting(self, other: "Pin") -> "Pin":
        """With the other's versions counted as the same model."""
        same_files = other.variant == self.variant
        digests = (*self.digests, *other.digests) if same_files else self.digests
        files = dict(self.files)
        for name in other.files:
            if same_files or name in files:
                files[name] = list(dict.fromkeys([*files.get(name, ()), *other.files[name]]))
        return Pin(tuple(dict.fromkeys(digests)), files, self.variant)


def variant_of(resolved_spec: Mapping[str, Any]) -> str:
    return digest([resolved_spec["model_args"], resolved_spec["data"]])


def latest_revisions(specs: Iterable[RunSpec]) -> dict[str, int]:
    """By model. Beside a later revision, an earlier one stands for an earlier source."""
    return {spec.model: spec.revision for spec in sorted(specs, key=lambda spec: spec.revision)}


def conflicts(entries: Mapping[str, set[str]], others: Mapping[str, set[str]]) -> list[str]:
    names = sorted(name for name in entries.keys() & others.keys() if not entries[name] & others[name])
    files = [name for name in names if not name.startswith(WHOLE)]
    return files or (["the set of its files"] if names else [])


def _files_of_copy(run: Run, digests: Sequence[str]) -> dict[str, list[str]]:
    """Version 0.1.0 listed no files. Its copy of the model tells them, unless `--same-model` added a version."""
    folder = run.frozen_model if run.frozen_model.exists() else run.recorded_model
    copied = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink() and path.suffix != ".pyc"]
    named = {str(path.relative_to(folder)): [file_digest(path)] for path in copied if not path.name.startswith(".")}
    return named if len(digests) == 1 else {}


def _locations_path(run: Run) -> Path:
    return run.launch_folder / "model-locations.json"


def _locations(run: Run) -> dict[str, str]:
    return read_json(_locations_path(run)) if _locations_path(run).exists() else {}


def keep_locations(run: Run, locations: Mapping[str, str]) -> None:
    """The absolute paths behind some names. They may name an account, so they stay out of `model.json`."""
    known = _locations(run)
    if not locations.items() <= known.items():
        make_untracked(run.launch_folder)
        write_json(_locations_path(run), {**known, **locations})


@dataclass(frozen=True)
class Inputs:
    """What one version of a model found where it was submitted. A clone has other surroundings, and lacks this."""

    variables: list[str]  # but for those that the profile set
    files: list[str]  # by their names in the pin, like the listings
    listings: dict[str, list[Any]]  # which module folder each starts from, its folder from there, and its pattern

    def changed(self, run: Run, pin: Pin, module_folders: Sequence[Path]) -> list[str]:
        now = {entry_of(name): value_digest(name) for name in self.variables}
        for name, (start, folder, pattern) in self.listings.items():
            now[name] = Listing(Path(os.path.normpath(module_folders[start] / folder)), pattern).digest(run)
        locations = _locations(run)
        changed = [name for name, found in now.items() if found not in pin.files.get(name, [found])]
        gone = [name for name in self.files if not _find(name, locations, module_folders)]
        return [locations.get(name, name) for name in (*gone, *changed)]


def _find(name: str, locations: Mapping[str, str], module_folders: Sequence[Path]) -> Path | None:
    return look_up(locations.get(name, name), module_folders)


def inputs_path(run: Run) -> Path:
    return run.launch_folder / "model-inputs.json"


def _inputs(run: Run) -> list[Inputs]:
    return [Inputs(**each) for each in read_json(inputs_path(run))["versions"]] if inputs_path(run).exists() else []


def keep_inputs(run: Run, inputs: Inputs) -> None:
    if inputs not in (known := _inputs(run)):
        make_untracked(run.launch_folder)
        write_json(inputs_path(run), {"versions": [asdict(each) for each in (*known, inputs)]})


def edited_files(run: Run, module_folders: Sequence[Path]) -> list[str]:
    """Which of the run's model files a request from these folders would find changed. It needs no torch.

    In a colleague's clone, a file that is not at hand tells nothing.
    """
    pin, locations = Pin.of_run(run), _locations(run)
    if pin is None:
        return []
    edited: list[str] = min((each.changed(run, pin, module_folders) for each in _inputs(run)), key=len, default=[])
    for name, digests in pin.files.items():
        path = _find(name, locations, module_folders)
        if path and os.access(path, os.R_OK) and file_digest(path) not in digests:
            edited.append(path.name)
    return edited
