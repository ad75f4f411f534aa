"""Checks an outside model before anything is queued. It is a program, so that its caller needs no torch.

Reads a task on stdin, and writes JSON to the file that it is given: an `error`, or the model's `footprint`
and its `sources`: the user's modules that it imported, and the files beside them that it read.
"""

import json
import os
import site
import sys
import sysconfig
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

import largebatch
from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.models.probe import traits_of
from largebatch.models.state import read_backbone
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
        if task.spec.backbone:
            from largebatch.models.detector import build_detector, load_backbone

            weights = read_backbone(task.backbone, task.spec.backbone)
            load_backbone(build_detector(task.spec, 1, masks=False), weights, f"backbone: {task.backbone}")
    except UserError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": f"model: {task.spec.model} raised an exception:\n{traceback.format_exc(limit=-3)}"}
    sources = _sources(task, set(sys.modules) - loaded, set(opened)) if task.spec.own_model else {}
    return {"footprint": asdict(traits.footprint), "sources": {name: str(path) for name, path in sources.items()}}


def _sources(task: Task, imported: set[str], opened: set[Path]) -> dict[str, Path]:
    """By where each file must stand in a frozen copy."""
    modules = _loaded_modules(imported)
    read = {
        str(path.relative_to(folder)): path
        for folder in reversed(task.module_folders)
        for path in opened - set(modules.values())
        if path.is_relative_to(folder) and path.is_file() and path.suffix != ".pyc" and ".." not in path.parts
        if folder != folder.parent and not path.is_relative_to(sys.prefix)
    }
    generated = "_remote_module"  # torch writes and imports it
    own = {name: path for name, path in (read | modules).items() if not _is_installed(path) and generated not in name}
    entry = _loaded_modules({task.spec.model.partition(":")[0]})
    # An installed model is not frozen, and its entry module stands for it.
    return own | {f"installed/{name}": path for name, path in entry.items() if name not in own}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(check(Task.from_json(sys.stdin.read()))))
