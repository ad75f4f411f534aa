"""The names of the GPU's fast paths. Each computes what the stock path does, up to rounding."""

import os
from typing import Literal, get_args

from largebatch.errors import UserError, unknown

FastPath = Literal["cuda-graphs", "triton", "space-to-depth"]

FAST_PATHS: tuple[FastPath, ...] = get_args(FastPath)
CUDA_GRAPHS, TRITON, SPACE_TO_DEPTH = FAST_PATHS

VARIABLE = "LARGEBATCH_FAST_PATHS"  # overrides a profile's `fast_paths`, and stands in for it without a profile
STOCK = "stock"


def named_in_environment() -> tuple[FastPath, ...] | None:
    """The paths that the variable lists, none if it says "stock", and None if it is not set."""
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    if not names:
        return None
    if names == [STOCK]:
        return ()
    for name in names:
        if name == STOCK:
            raise UserError(f"{VARIABLE}: {STOCK!r} means no fast path, so it must stand alone")
        if name not in FAST_PATHS:
            raise UserError(f"{VARIABLE}: {unknown('path', name, [*FAST_PATHS, STOCK])}")
    return tuple(path for path in FAST_PATHS if path in names)
