"""What was checked when a run was submitted is checked again when its job starts."""

import os
import sys
from dataclasses import replace
from importlib import metadata

from largebatch.data.header import header_path
from largebatch.errors import UserError
from largebatch.files import read_json
from largebatch.pins.frozen import FrozenCopy
from largebatch.task import Task


def require_same_pack(task: Task) -> None:
    """A pack that is merely gone passes: open files can still be read, and others fail by themselves."""
    header = header_path(task.pack)
    if task.pack_fingerprint and header.exists() and read_json(header)["fingerprint"] != task.pack_fingerprint:
        raise UserError(
            f"{task.pack} holds other data than when the run was submitted. Put the pack with fingerprint "
            f"{task.pack_fingerprint} back and submit again, or submit again to train on the new data, under a new id."
        )


def enter_frozen_model(task: Task) -> Task:
    """From here on, this process finds the run's copy of the user's model, and of the files that it reads."""
    if not task.spec.own_model:
        return task
    copy = FrozenCopy.of_run(task.run)
    copy.require_unchanged()
    sys.path[:0] = map(str, copy.module_folders)
    os.chdir(copy.module_folders[-1])
    return replace(task, module_folders=copy.module_folders)


def imported_packages() -> dict[str, str]:
    """The version of each installed package that this process has imported."""
    providers = metadata.packages_distributions()
    names = {name for module in list(sys.modules) for name in providers.get(module, ()) if name}
    return {name.lower(): metadata.version(name) for name in sorted(names)}
