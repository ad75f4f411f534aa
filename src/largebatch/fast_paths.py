"""The names of the GPU's fast paths. Each computes what the stock path does, up to rounding."""

from typing import Literal, get_args

FastPath = Literal["cuda-graphs", "triton", "space-to-depth"]

FAST_PATHS: tuple[FastPath, ...] = get_args(FastPath)
CUDA_GRAPHS, TRITON, SPACE_TO_DEPTH = FAST_PATHS
