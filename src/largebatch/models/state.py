"""Other people's state dicts: reading them, and saying why one does not fit."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from largebatch.errors import UserError
from largebatch.task import digest_of

WRAPPERS = ("module.", "_orig_mod.")  # prefixes that DDP and torch.compile add


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict, alone or under "model" or "state_dict" in a checkpoint. No code in the file is run."""
    found = _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)
    if isinstance(found, Mapping):
        found = found.get("model", found.get("state_dict", found))
    if not (isinstance(found, Mapping) and found and all(isinstance(each, Tensor) for each in found.values())):
        raise UserError(f"{path} holds no state dict. Write one with torch.save(model.state_dict(), FILE).")
    weights = {str(name): tensor for name, tensor in found.items()}
    for prefix in WRAPPERS * 2:  # in either order
        if all(name.startswith(prefix) for name in weights):
            weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
    return weights


def _read_safetensors(path: Path) -> object:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is no safetensors file, or is damaged: {error}") from None


def _read_pickle(path: Path) -> object:
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):  # torchvision's and timm's checkpoints hold one
            return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, IndexError, ValueError):
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values. Write it with "
            "torch.save(model.state_dict(), FILE)."
        ) from None


def read_backbone(path: Path | None, digest: str) -> dict[str, Tensor]:
    if path is None or not path.is_file() or digest_of(path) != digest:
        raise UserError(f"backbone: {path} is gone or has changed since the run was submitted. Put the file back.")
    return read_weights(path)


def misfits(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> list[str]:
    """BN's counts of updates may be there or not."""
    ours, theirs = (
        {name: tuple(each.shape) for name, each in weights.items() if "num_batches_tracked" not in name}
        for weights in (wanted, given)
    )
    return [
        *(f"{name} is missing" for name in ours if name not in theirs),
        *(f"{name} is not part of it" for name in theirs if name not in ours),
        *(f"{name} is {theirs[name]}, not {shape}" for name, shape in ours.items() if theirs.get(name, shape) != shape),
    ]


def some_of(problems: list[str]) -> str:
    return "; ".join(problems[:3]) + (f"; and {len(problems) - 3} more" if len(problems) > 3 else "")
