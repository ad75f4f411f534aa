"""A rank's place in its launch, however it was launched."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Seat:
    launch_id: str | None  # shared by the ranks of one start and by no others; None under torchrun
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0  # also the index of its GPU
    nodes: int = 1
    job_id: str | None = None


def slurm_seat() -> Seat:
    environment = os.environ
    job = environment["SLURM_JOB_ID"]
    array = "_".join(environment.get(f"SLURM_ARRAY_{name}_ID", "") for name in ("JOB", "TASK"))
    return Seat(
        f"{job}.{environment.get('SLURM_RESTART_COUNT', 0)}.{environment['SLURM_STEP_ID']}",
        int(environment["SLURM_PROCID"]),
        int(environment["SLURM_STEP_NUM_TASKS"]),
        int(environment["SLURM_LOCALID"]),
        int(environment["SLURM_STEP_NUM_NODES"]),
        job if array == "_" else array,
    )


def inherited_seat() -> Seat | None:
    """This process's seat if torchrun, or an srun of several tasks, started it."""
    environment = os.environ
    if "TORCHELASTIC_RUN_ID" in environment:
        numbers = (int(environment[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "GROUP_WORLD_SIZE"))
        rank, ranks, local_rank, nodes = numbers
        return Seat(None, rank, ranks, local_rank, nodes, environment.get("SLURM_JOB_ID"))
    # In an interactive shell (srun --pty), the other tasks do not run this command.
    if int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in environment:
        return slurm_seat()
    return None
