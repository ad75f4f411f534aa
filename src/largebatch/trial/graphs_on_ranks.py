"""When several ranks may use CUDA graphs: `doctor` has passed them on the cluster, and they save more than they cost.

A graphed step sums its gradients after the backward pass, where DDP would have hidden most of that time.
"""

import os
import socket
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

import torch

from largebatch.files import check_format, read_json, write_json
from largebatch.profile import Site
from largebatch.store import Store, digest
from largebatch.train.attempt import device_name
from largebatch.trial.subject import versions
from largebatch.trial.verdicts import FORMAT, Key, verdict_folder


def cluster_key(site: Site, device: torch.device) -> Key:
    """The cluster's name and NCCL's settings are digests, since results folders get published."""
    return {
        "cluster": digest(os.environ.get("SLURM_CLUSTER_NAME") or socket.gethostname()),
        "environment": digest(site.environment),
        "gpu": device_name(device),
        "versions": versions(),
    }


def clearance_path(store: Store, key: Key) -> Path:
    return verdict_folder(store) / f"graphs-{digest(key)}.json"


@dataclass(frozen=True)
class Clearance:
    """`doctor`'s record that graphed steps on its ranks equalled ungraphed ones, with the bus bandwidths it found."""

    key: Key
    inside_gb_per_s: float | None  # among the ranks of one node; None if a node had only one
    between_gb_per_s: float | None  # None if the job had only one node

    def all_reduce_s(self, size: int, ranks: int, nodes: int) -> float | None:
        """For `size` bytes. None if the doctor's job did not have such links."""
        gb_per_s = self.between_gb_per_s if nodes > 1 else self.inside_gb_per_s
        return 2 * (ranks - 1) / ranks * size / (1e9 * gb_per_s) if gb_per_s else None

    def write(self, store: Store) -> None:
        write_json(clearance_path(store, self.key), {"format": FORMAT, **asdict(self)})

    @classmethod
    def find(cls, store: Store, key: Key) -> Self | None:
        path = clearance_path(store, key)
        if path not in path.parent.glob("graphs-*.json"):
            return None
        record = read_json(path)
        check_format(path, record, FORMAT)
        return cls(record["key"], record["inside_gb_per_s"], record["between_gb_per_s"])
