"""Telling the user where their model failed."""

import traceback
from pathlib import Path

MODEL_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError, TypeError)
LIBRARIES = {"torch", "torchvision", "largebatch"}


def _in_users_code(error: Exception) -> list[traceback.FrameSummary | None]:
    """The calls that led to the error, with None for those in the libraries."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    calls = zip(modules, traceback.extract_tb(error.__traceback__), strict=True)
    return [None if module.partition(".")[0] in LIBRARIES else call for module, call in calls]


def is_models_own(error: Exception) -> bool:
    """Whether the model's code raised it. torch meets a tensor of the wrong shape with a RuntimeError."""
    last = _in_users_code(error)[-1]
    return bool(last and (not isinstance(error, RuntimeError) or (last.line or "").startswith("raise")))


def describe_error(error: Exception) -> str:
    calls = [call for call in _in_users_code(error) if call]
    place = f" ({Path(calls[-1].filename).name}, line {calls[-1].lineno})" if calls else ""
    return f"{type(error).__name__}: {error}{place}"
