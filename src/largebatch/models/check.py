"""Checks an outside model before anything is queued. `largebatch.launch.model_check` is the program that calls it."""

import sys
import traceback
from dataclasses import asdict
from typing import Any

from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.models.probe import traits_of
from largebatch.models.state import read_backbone
from largebatch.task import Task


def check(task: Task) -> dict[str, Any]:
    """An `error`, or the model's `footprint`."""
    header = read_header(task.pack)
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
    return {"footprint": asdict(traits.footprint)}
