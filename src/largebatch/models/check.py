"""Checks an outside model before anything is queued. It is a program, so that its caller needs no torch.

Reads a task on stdin, and writes JSON to the file that it is given: an `error`, or the model's `footprint`
and its `sources`: the user's modules that it imported, and the files beside them that it read.
"""

import json
import os
import site
import sys
import sysconfig
import tempfile
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import largebatch
from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.models.probe import traits_of
from largebatch.task import Task


def _is_installed(path: Path) -> bool:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"), *largebatch.__path__]
    return any(path.is_relative_to(folder) for folder in folders)


def _loaded_modules(names: set[str]) -> dict[str, Path]:
    """The files of these modules, by their path below the folder from which they were imported."""
    files = {}
    for name in names:
        path = Path(getattr(getattr(sys.modules[name], "__spec__", None), "origin", None) or "")
        if path.is_file():
            depth = name.count(".") + 1 + (path.stem == "__init__")
            files["/".join(path.parts[-depth:])] = path
    return files


def check(task: Task) -> dict[str, Any]:
    header, loaded = read_header(task.pack), set(sys.modules)
    opened: set[Path] = set()

    def note_reads(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            opened.add(Path(arguments[0]).absolute())

    sys.addaudithook(note_reads)
    sys.path[:0] = map(str, task.module_folders)
    try:
        traits = traits_of(task.spec, header)
    except UserError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": f"model: {task.spec.model} raised an exception:\n{traceback.format_exc(limit=-3)}"}
    sources = {}
    if task.spec.own_model:
        module_name = task.spec.model.partition(":")[0]
        sources = {
            str(path.relative_to(folder)): path
            for folder in reversed(task.module_folders)
            for path in list(opened)
            if path.is_relative_to(folder) and path.is_file() and path.suffix != ".pyc" and ".." not in path.parts
            if folder != folder.parent and not path.is_relative_to(sys.prefix)
        } | _loaded_modules(set(sys.modules) - loaded)
        temporary = Path(tempfile.gettempdir())  # torch generates and imports modules there
        sources = {
            name: path
            for name, path in sources.items()
            if not _is_installed(path) and not (name.startswith("_remote_module") and path.is_relative_to(temporary))
        }
        if not sources:  # an installed model is not copied, and its entry module stands for it
            sources = {f"installed/{name}": path for name, path in _loaded_modules({module_name}).items()}
    return {"footprint": asdict(traits.footprint), "sources": {name: str(path) for name, path in sources.items()}}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(check(Task.from_json(sys.stdin.read()))))
