"""GPU paths that stay off until `make gpu-check` has passed them on real hardware."""

import os

from largebatch.errors import UserError, unknown

VARIABLE = "LARGEBATCH_OPT_IN"
PATHS = TRITON, CUDA_GRAPHS = "triton", "cuda-graphs"


def opted_in() -> list[str]:
    names = os.environ.get(VARIABLE, "").replace(",", " ").split()
    for name in names:
        if name not in PATHS:
            raise UserError(f"{VARIABLE}: {unknown('path', name, PATHS)}")
    return names
