"""A program that tries an outside model, freezes the user's own, and tries that again from the frozen copy.

It reads a task on stdin. In the folder that it is given it leaves `answer.json` and the copy. Being a program, it
spares its caller the import of torch.
"""

import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from largebatch.launch.own_model import ANSWER, COPY
from largebatch.models.check import check
from largebatch.pins.frozen import FrozenCopy, copy_files, mirrored
from largebatch.pins.listings import Listing
from largebatch.pins.observe import Observer, is_installed
from largebatch.pins.record import Inputs, file_digest, look_up, model_digest, search_path
from largebatch.pins.variables import entry_of, is_setting
from largebatch.privacy import names_account
from largebatch.store import digest
from largebatch.task import Task

ADVICE = 'If it reads a file in a way that cannot be observed, list that in the run file: model_files = ["FILE"].'


@dataclass(frozen=True)
class Trial:
    answer: dict[str, Any]  # an `error`, or the model's `footprint`
    modules: dict[str, Path]
    files: set[Path]  # the modules too
    variables: dict[str, str]  # their digests
    listings: set[Listing]
    searched: set[Path]  # `sys.path`, as the model left it


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _found(text: str, task: Task) -> list[Path]:
    """What the text names, as a path from any of the model's folders."""
    expanded = os.path.expanduser(text)  # noqa: PTH111 (Path's method raises for a text such as "~x")
    candidates = [Path(os.path.normpath(folder / expanded)) for folder in task.module_folders]
    return list(filter(os.path.exists, candidates))[:1]


def _named_by_arguments(task: Task) -> list[Path]:
    return [path for text in _texts_in(task.spec.model_args) for path in _found(text, task)]


def _observe(task: Task, copy: FrozenCopy | None) -> Trial:
    if copy:
        copy.serve_modules()
    os.chdir(task.module_folders[-1])
    os.environ.update({name: str(value) for name, value in task.site.environment.items() if is_setting(name)})
    observer = Observer(task.spec.model.partition(":")[0], task.module_folders)
    declared = [path for name in task.model_files for path in _found(name, task)]
    for folder in filter(Path.is_dir, _named_by_arguments(task)):
        observer.note_listing(Listing(folder, "*"))
    with observer.watching():
        answer = check(task)
    modules = observer.modules()
    named = set(filter(Path.is_file, _named_by_arguments(task)))
    for path in declared:
        named |= {file for file in (path, *path.rglob("*")) if file.is_file() and file.suffix != ".pyc"}
    read = {path for path in observer.files() if not path.is_relative_to(task.pack)}
    listings = {
        each for listing in observer.listings() for each in _narrowed(listing, read - {*modules.values()}, task)
    }
    listings |= {Listing(folder, "**/*") for folder in declared if folder.is_dir()}
    return Trial(
        answer, modules, {*modules.values(), *read, *named}, observer.variables(), listings, set(search_path(()))
    )


def _narrowed(listing: Listing, read: set[Path], task: Task) -> list[Listing]:
    """Run files and logs come and go beside a model. So there, only the kinds of file that it read are listed."""
    if listing.folder.is_relative_to(task.pack) or listing == Listing(Path(tempfile.gettempdir()), "*"):
        return []
    if listing.pattern in ("*", "**/*") and any(
        folder.is_relative_to(listing.folder) for folder in task.module_folders
    ):
        suffixes = {path.suffix for path in read if listing.folder in path.parents and path.suffix}
        return [Listing(listing.folder, listing.pattern + suffix) for suffix in suffixes]
    return [listing]


def _try_in_new_process(task: Task, copy: FrozenCopy | None) -> Trial:
    """Each trial must import the user's modules afresh. A fork has torch already."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(_observe, task, copy).result()


def _freeze(task: Task, trial: Trial, root: Path) -> FrozenCopy:
    own_modules = {name: path for name, path in trial.modules.items() if not is_installed(str(path))}
    imported_from = {path.parents[name.count("/")] for name, path in own_modules.items()}
    others = sorted(imported_from - set(task.module_folders))
    folders = [*task.module_folders, *others, task.module_folders[-1]]
    copy_files(trial.files - {path for path in trial.modules.values() if is_installed(str(path))}, folders, root)
    for listing in trial.listings:
        for folder in filter(os.path.isdir, (listing.folder, listing.folder / listing.pattern)):
            (root / mirrored(folder)).mkdir(parents=True, exist_ok=True)
    modules = {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): mirrored(path)
        for name, path in own_modules.items()
        if path.suffix == ".py"
    }
    return FrozenCopy(root, list(map(mirrored, folders)), list(task.model_files), {}, modules=modules)


def _name_of(path: Path, task: Task, follows_the_model: bool) -> str | None:
    """The name by which `look_up` finds the file. None if there is none that may be published."""
    names = [str(path.relative_to(each)) for each in search_path(task.module_folders) if path.is_relative_to(each)]
    if follows_the_model:
        names += [os.path.relpath(path, folder) for folder in task.module_folders]
    for name in names:
        found = look_up(name, task.module_folders)
        if found and found.samefile(path) and not names_account(f"/{name}"):
            return name
    return None


def _name_listing(listing: Listing, task: Task, in_place: bool) -> tuple[str, list[Any]]:
    """Its name in the pin, and its entry in `Inputs`."""
    first, last = task.module_folders[0], task.module_folders[-1]
    start = -1 if listing.folder.is_relative_to(last) and not listing.folder.is_relative_to(first) else 0
    folder = str(listing.folder) if in_place else os.path.relpath(listing.folder, task.module_folders[start])
    name = str(Path(folder, listing.pattern))
    if in_place or names_account(f"/{name}"):
        name = f"elsewhere/{digest(name)}"
    elif start:
        name += " in the working directory"
    return f"the listing of {name}", [start, folder, listing.pattern]


def check_own_model(task: Task, root: Path) -> dict[str, Any]:
    from_a_copy = FrozenCopy.around(task.module_folders[0])
    original = _try_in_new_process(task, from_a_copy)
    if "error" in original.answer:
        return original.answer
    copy = _freeze(task, original, root)
    frozen = _try_in_new_process(replace(task, module_folders=copy.module_folders), copy)
    if "error" in frozen.answer:
        return {"error": f"{frozen.answer['error']}\nThat was from the copy that its jobs would use. {ADVICE}"}
    if frozen.answer != original.answer or model_digest(frozen.files) != model_digest(original.files):
        return {"error": f"model: {task.spec.model} is another model in the copy that its jobs would use. {ADVICE}"}

    used = {str(path.relative_to(root) if path.is_relative_to(root) else path): path for path in sorted(frozen.files)}
    in_place = sorted(original.listings & frozen.listings)
    # A folder that is only named, such as a scratch folder, may be another on a compute node.
    only_named = {
        Listing(path, "*")
        for path in _named_by_arguments(task)
        if not any(path in file.parents for file in frozen.files)
    }
    replace(
        copy,
        files={name: file_digest(path) for name, path in used.items()},
        variables=frozen.variables,
        listings=[
            [str(each.folder), each.pattern, each.digest(task.run)] for each in in_place if each not in only_named
        ],
    ).write()
    files, locations = {}, {}
    # The model names these folders by absolute paths, so their files do not move with it.
    fixed = {folder for folder in frozen.searched if mirrored(folder) in copy.folders} - set(task.module_folders)
    for path in sorted(original.files):
        name = _name_of(path, task, follows_the_model=mirrored(path) in used and fixed.isdisjoint(path.parents))
        if name is None:
            name = f"elsewhere/{digest(str(path))}"
            locations[name] = str(path)
        files[name] = [file_digest(used.get(mirrored(path), path))]
    found_files = list(files)
    files |= {entry_of(name): [value] for name, value in original.variables.items()}
    inputs = Inputs([name for name in original.variables if name not in task.site.environment], found_files, {})
    copied = [each for each in original.listings if (root / mirrored(each.folder), each.pattern) in frozen.listings]
    # The folders of a run's copy hold only what the model read.
    for listing in in_place if from_a_copy else sorted({*in_place, *copied}):
        absolute = listing in in_place or not fixed.isdisjoint((listing.folder, *listing.folder.parents))
        name, inputs.listings[name] = _name_listing(listing, task, absolute)
        files[name] = [listing.digest(task.run)]
        if absolute:
            locations[name] = f"the listing of {listing.folder / listing.pattern}"
    modules = {name: str(path) for name, path in original.modules.items() if not is_installed(str(path))}
    pinned = {"digest": model_digest(frozen.files), "files": files, "locations": locations, "modules": modules}
    return original.answer | pinned | {"inputs": None if from_a_copy else asdict(inputs)}


def write_answer(task: Task, folder: Path) -> None:
    answer = check_own_model(task, folder / COPY) if task.spec.own_model else check(task)
    (folder / ANSWER).write_text(json.dumps(answer))


if __name__ == "__main__":
    write_answer(Task.from_json(sys.stdin.read()), Path(sys.argv[1]))
