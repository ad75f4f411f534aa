"""The copy of a user's model that its jobs import.

Each file stands at its own absolute path below the copy's root, so relative paths between files keep working.
"""

import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Self

from largebatch.errors import UserError
from largebatch.files import read_json, write_json
from largebatch.pins.listings import Listing
from largebatch.pins.record import file_digest
from largebatch.pins.variables import value_digest
from largebatch.store import Run

MAX_COPIED_BYTES = 16 << 20
MANIFEST = "frozen.json"


def mirrored(path: Path) -> str:
    """Where a file or folder stands in a copy, relative to its root."""
    return str(path.relative_to(path.anchor))


def copy_files(files: Iterable[Path], folders: Sequence[Path], root: Path) -> None:
    """Large files are linked. So is data from outside the model's folders, which may be private."""
    for folder in folders:
        (root / mirrored(folder)).mkdir(parents=True, exist_ok=True)
    for path in files:
        target = root / mirrored(path)
        target.parent.mkdir(parents=True, exist_ok=True)
        belongs_to_model = path.suffix == ".py" or any(map(path.is_relative_to, folders))
        if belongs_to_model and path.stat().st_size <= MAX_COPIED_BYTES:
            shutil.copy(path, target)
        else:
            target.symlink_to(path.resolve())


@dataclass(frozen=True)
class FrozenCopy:
    """Its paths are relative to the root, or absolute for what the model reads in place."""

    root: Path
    folders: list[str]  # where modules are looked for; the last is the working directory
    declared: list[str]  # the run file's `model_files`
    files: Mapping[str, str]  # the digest of every file that the model reads
    variables: Mapping[str, str] = field(default_factory=dict)  # and of every environment variable
    listings: list[list[str]] = field(default_factory=list)  # folder, pattern and digest of those made in place
    modules: Mapping[str, str] = field(default_factory=dict)  # the file of each copied module, by its name

    @classmethod
    def read(cls, root: Path) -> Self:
        return cls(root, **read_json(root / MANIFEST))

    @classmethod
    def of_run(cls, run: Run) -> Self:
        """Without a manifest, as in a clone or a folder of version 0.1.0, the modules lie in one plain folder."""
        if (run.frozen_model / MANIFEST).exists():
            return cls.read(run.frozen_model)
        return cls(run.frozen_model if run.frozen_model.exists() else run.recorded_model, ["."], [], {})

    @classmethod
    def around(cls, folder: Path) -> Self | None:
        """The copy in which the folder lies, if it does."""
        roots = (root for root in folder.parents if root.parts[-2:] == ("launch", "model"))
        return next((cls.read(root) for root in roots if (root / MANIFEST).exists()), None)

    def write(self) -> None:
        write_json(self.root / MANIFEST, {name: value for name, value in vars(self).items() if name != "root"})

    @property
    def module_folders(self) -> tuple[Path, ...]:
        return tuple(self.root / folder for folder in self.folders)

    def changed_files(self) -> list[Path]:
        files = [(self.root / name).resolve() for name in self.files if not self._is_unchanged(name)]
        run = Run(self.root.parent.parent)
        return files + [
            Path(folder, pattern)
            for folder, pattern, digest in self.listings
            if Listing(Path(folder), pattern).digest(run) != digest
        ]

    def _is_unchanged(self, name: str) -> bool:
        path = self.root / name
        if path.is_file():
            return file_digest(path) == self.files[name]
        # A container has its packages elsewhere, and a module that is really gone fails to import.
        return path.suffix == ".py" and Path(name).is_absolute()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """For Python's import system. It applies while the copy is on `sys.path`."""
        if name in self.modules and str(self.module_folders[0]) in sys.path:
            return spec_from_file_location(name, self.root / self.modules[name])
        return None

    def serve_modules(self) -> None:
        """Have its modules imported from their copies, whatever folders the model puts first on `sys.path`."""
        sys.meta_path[:] = [self, *(finder for finder in sys.meta_path if finder != self)]

    def require_unchanged(self) -> None:
        """Call it before importing from the copy. It holds for the copied modules only, so it serves those."""
        self.serve_modules()
        if changed := self.changed_files():
            raise UserError(
                f"the model's file {changed[0]} has changed, come or gone since the run was submitted. Put it back, or "
                "submit the run again from its run file or table."
            )
        for name, digest in self.variables.items():
            if value_digest(name) != digest:
                raise UserError(
                    f"the model reads the environment variable {name}, which is not as it was when the run was "
                    "submitted. Give it the same value in both places, such as in the profile's [environment]."
                )

    def install(self, run: Run) -> None:
        """Make it the run's copy. An equal one stays, since other ranks may be importing from it."""
        present = FrozenCopy.of_run(run)
        if replace(present, root=self.root, declared=self.declared) != self or present.changed_files():
            shutil.rmtree(run.frozen_model, ignore_errors=True)
            shutil.copytree(self.root, run.frozen_model, symlinks=True)
