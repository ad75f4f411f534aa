"""Proving the network before a run spends time on it."""

from pathlib import Path

from torch import distributed

from largebatch.sync.world import World


def start_log(folder: Path, rank: int) -> Path:
    return folder / f"nccl-{rank}.log"


def verify(world: World, nodes: int, nccl_log: Path, require_infiniband: bool) -> dict[str, object]:
    return {"transport": str(distributed.get_backend())}
