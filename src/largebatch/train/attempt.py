"""The record of one attempt at a run: what ran it, where, and how it ended."""

import platform
import socket
from collections.abc import Mapping
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import torch

import largebatch
from largebatch.data.images import DECODER
from largebatch.files import read_json, write_json, write_text
from largebatch.pins.start import imported_packages
from largebatch.profile import usable_cores
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.compute import Compute

PACKAGES = ("torch", "torchvision", "numpy", "pillow", "pyarrow", "pydantic")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return names[0].partition(":")[2].strip() if names else platform.machine()


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Worker(Protocol):
    world: World
    compute: Compute
    steps_done: int


class Attempt:
    """All ranks create it, and rank 0 writes it."""

    def __init__(self, task: Task, worker: Worker, launch: Mapping[str, Any]) -> None:
        run, world, compute = task.run, worker.world, worker.compute
        ranks = world.gather((socket.gethostname(), device_name(world.device), usable_cores()))
        self.worker = worker
        self.record: dict[str, Any] = {
            "started": _now(),
            "seen": _now(),  # the last sign of life, if it is killed
            "ended": None,
            "outcome": "running",
            "first_step": worker.steps_done,
            **launch,
            "version": largebatch.__version__,
            "commit": task.code.get("commit"),
            "code_digest": task.code.get("digest"),
            "packages": {"python": platform.python_version()} | {name: version(name) for name in PACKAGES},
            "devices": sorted({device for _, device, _ in ranks}),
            "ranks": world.size,
            "cores_per_rank": sorted({cores for _, _, cores in ranks}),
            "shares": list(task.placement.shares),
            "all_reduce": task.placement.all_reduce,
            "parallel": task.placement.parallel,
            "threads": torch.get_num_threads(),
            "micro_batch": compute.micro_batch,
            "number_type": str(compute.number_type).removeprefix("torch."),
            "compiled": compute.compile,
            "fast_paths": list(compute.fast_paths),
            "loader_workers": compute.loader_workers,
            "decoder": DECODER,
        }
        earlier = run.attempt_paths()
        self.path = run.path / "attempts" / f"{len(earlier) + 1:04d}.json" if world.leader else None
        if self.path:
            if earlier and (previous := read_json(earlier[-1]))["outcome"] == "running":
                write_json(earlier[-1], previous | {"outcome": "killed"})
            if diff := task.code.get("diff"):
                write_text(self.path.with_suffix(".diff"), diff)
            if task.spec.own_model:
                self.record["packages"] = imported_packages() | self.record["packages"]
            run.record_hosts(self.path, [host for host, _, _ in ranks])
            write_json(self.path, self.record)

    def still_running(self) -> None:
        if self.path:
            self.record["seen"] = _now()
            write_json(self.path, self.record)

    def end(self, outcome: str) -> None:
        if self.path:
            ending = {"ended": _now(), "outcome": outcome, "last_step": self.worker.steps_done}
            write_json(self.path, self.record | ending)
