"""One rank of a run. SLURM jobs, local runs and torchrun all start it through `run_rank`."""

import os
import socket
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from largebatch.launch import failures
from largebatch.launch.rank_setup import device_for, join_ranks, set_environment
from largebatch.launch.seat import Seat, slurm_seat
from largebatch.launch.watchdog import BUSY, FAILED, supervise
from largebatch.locks import Busy
from largebatch.pulse import Pulse
from largebatch.task import Task


def run_rank(task: Task, seat: Seat) -> int:
    """Returns the exit status. What happened to the run is in its folder."""
    task.run.launch_folder.mkdir(exist_ok=True)
    return supervise(task, seat.rank, lambda pulse: _report_failure(task, seat, pulse))


def _report_failure(task: Task, seat: Seat, pulse: Pulse) -> int:
    print(f"--- {datetime.now(UTC):%F %T} UTC, rank {seat.rank} of {seat.ranks} on {socket.gethostname()}")
    try:
        with task.run.writing() if seat.rank == 0 else nullcontext():
            _train(task, seat, pulse)
    except Busy:
        return BUSY
    except BaseException as error:
        failure = failures.from_exception(error, seat.rank)
        try:
            failure.record(task.run)
        finally:
            traceback.print_exc()
        return FAILED
    return 0


def _train(task: Task, seat: Seat, pulse: Pulse) -> None:
    set_environment(task.site)
    if task.module_folders:
        sys.path[:0] = map(str, task.module_folders)
        os.chdir(task.module_folders[0])  # the files that the model reads were frozen with it
    from largebatch.sync.world import World
    from largebatch.train.loop import train

    world = World(seat.rank, seat.ranks, device_for(task.placement, seat))
    launch: dict[str, object] = {"job_id": seat.job_id, "nodes": seat.nodes, "transport": None}
    if seat.ranks > 1:
        launch |= join_ranks(world, seat, task.run.launch_folder, task.site)
    if not world.gather(task.settled)[0]:  # rank 0 holds the lock, so its view is final
        print(train(_within_memory(task), world, pulse, launch))


def _within_memory(task: Task) -> Task:
    """The task with the micro-batch that is left after running out of memory."""
    limit = task.run.launch_folder / "micro-batch"
    return (
        replace(task, placement=replace(task.placement, micro_batch=int(limit.read_text()))) if limit.exists() else task
    )


if __name__ == "__main__":
    sys.exit(run_rank(Task.from_json(Path(sys.argv[1]).read_text()), slurm_seat()))
