"""Keeping what is private out of `git add`, in whichever repository a results folder lies."""

import getpass
import json
import os
import re
import shutil
import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from largebatch.files import write_text
from largebatch.spec import RunSpec
from largebatch.store import Run, Store

RUNS_RULES = """\
# Written by largebatch. A run's logs may be committed; its weights, locks and others' code may not.
.*
/*/checkpoint*
/*/launch/
/*/attempts/*.diff
/*/model/
"""


def write_rules(store: Store) -> None:
    path = store.root / "runs" / ".gitignore"
    if not path.exists():
        write_text(path, RUNS_RULES)


def write_run_rules(run: Run, with_model: bool = False) -> None:
    """`with_model`: the run's copy of the model holds only the repository's own code."""
    path = run.path / ".gitignore"
    if private_arguments(RunSpec.parse(run.record()["spec"])):
        write_text(path, "# Its model_args name an account or a host.\n*\n")
    elif with_model:
        write_text(path, "!/model/\n")
    else:
        path.unlink(missing_ok=True)


def ignore(path: Path) -> None:
    """Have git ignore one file."""
    rules = path.with_name(".gitignore")
    lines = rules.read_text().splitlines() if rules.exists() else ["/.gitignore"]
    if f"/{path.name}" not in lines:
        write_text(rules, "\n".join([*lines, f"/{path.name}", ""]))


@cache
def _private_name() -> re.Pattern[str]:
    """Matches a home folder, and this account's or host's name as a part of a path."""
    names = [socket.gethostname()]
    with suppress(KeyError, OSError):  # a container may run under an id that has no name
        names.append(getpass.getuser())
    return re.compile(rf"(?:(?<=/home/)|(?<=/Users/))[^/\"]+|(?<=[/~])(?:{'|'.join(map(re.escape, names))})(?=[/\"])")


def names_account(text: str) -> bool:
    """Whether a path in the text names an account or this host."""
    return bool(_private_name().search(text))


def private_arguments(spec: RunSpec) -> bool:
    """A model's arguments are part of a run's id, so a path among them cannot be left out of its records."""
    return names_account(json.dumps(spec.model_args)) or any(map(private_arguments, spec.parents))


def without_names(text: str) -> str:
    return _private_name().sub("...", text)


def _git(folder: Path, *arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", "--literal-pathspecs", *arguments], cwd=folder, capture_output=True)
    return None if done.returncode else os.fsdecode(done.stdout)


def committable(folder: Path, files: Iterable[Path]) -> set[Path] | None:
    """Those of the files that the repository around `folder` holds, or would add. None if there is no repository."""
    if (answer := _git(folder, "rev-parse", "--show-toplevel")) is None:
        return None
    repository = Path(answer.removesuffix("\n"))
    inside = {path.resolve(): path for path in files if path.resolve().is_relative_to(repository)}
    if not inside:
        return set()
    listing = _git(repository, "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--", *map(str, inside))
    listed = {repository / name for name in (listing or "").split("\0")}
    return {path for resolved, path in inside.items() if resolved in listed}
