"""One rank's work as a run of its own, to time or to try it without the others."""

from dataclasses import replace
from typing import Any

from largebatch.placement import Placement
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.compute import Compute


class Alone(World):
    @property
    def connected(self) -> bool:
        return False


def task_alone(task: Task, compute: Compute, **spec_changes: Any) -> Task:
    """A task for one rank, without loader workers, whose passes compute as those of `compute` do."""
    spec = task.spec.replace(ghost_batch=task.spec.group, sync=None, timing=None, **spec_changes)
    if spec.precision == "mixed" and compute.autocast_type is None:  # some methods rule out fp16
        spec = spec.replace(precision="float32")
    placement = Placement(
        task.placement.device,
        cores_per_rank=task.placement.cores_per_rank,
        micro_batch=compute.micro_batch,
        compile=compute.compile,
        loader_workers=0,
        fast_paths=compute.fast_paths,
    )
    return replace(task, spec=spec, placement=placement)
