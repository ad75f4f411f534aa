"""pycocotools, which only detection needs. A mask is kept as the `counts` of its compressed run-length code."""

import importlib
import importlib.util
from typing import Any

import numpy as np
from numpy.typing import NDArray

from largebatch.errors import UserError

MISSING = (
    "detection needs pycocotools, which is an optional extra. Install it with `pip install pycocotools`, or with "
    '`pip install -e ".[detection]"` in the checkout.'
)


def installed() -> bool:
    return importlib.util.find_spec("pycocotools") is not None


def module(name: str) -> Any:
    try:
        return importlib.import_module(f"pycocotools.{name}")
    except ModuleNotFoundError:
        raise UserError(MISSING) from None


def run_lengths(counts: bytes, height: int, width: int) -> dict[str, Any]:
    return {"size": [height, width], "counts": counts}


def encode(mask: NDArray[np.uint8]) -> bytes:
    counts: bytes = module("mask").encode(np.asfortranarray(mask))["counts"]
    return counts


def decode(masks: list[bytes], height: int, width: int) -> NDArray[np.uint8]:
    """Masks x height x width. In memory, the columns are contiguous."""
    if not masks:
        return np.zeros((0, height, width), np.uint8)
    stacked: NDArray[np.uint8] = module("mask").decode([run_lengths(each, height, width) for each in masks])
    return stacked.transpose(2, 0, 1)
