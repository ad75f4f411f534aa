"""One rank of a run. SLURM jobs, local runs and torchrun all start it through `run_rank`."""

import getpass
import os
import socket
import sys
import traceback
from contextlib import nullcontext
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from largebatch.errors import UserError
from largebatch.launch import failures
from largebatch.launch.seat import Seat, slurm_seat
from largebatch.launch.watchdog import BUSY, FAILED, supervise
from largebatch.locks import Busy
from largebatch.pulse import Pulse
from largebatch.task import Task

if TYPE_CHECKING:
    import torch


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


def _set_environment(task: Task) -> None:
    os.environ.update({name: str(value) for name, value in task.site.environment.items()})
    if task.site.local_scratch:
        cache = Path(os.path.expandvars(task.site.local_scratch)) / f"largebatch-{getpass.getuser()}" / "compiled"
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))
    if task.module_folders:
        sys.path[:0] = map(str, task.module_folders)
        os.chdir(task.module_folders[0])  # the files that the model reads were frozen with it


def _train(task: Task, seat: Seat, pulse: Pulse) -> None:
    _set_environment(task)
    from torch.distributed.rendezvous import rendezvous

    from largebatch.sync import network
    from largebatch.sync.world import LOOPBACK, World, connect, meet
    from largebatch.train.loop import train

    world = World(seat.rank, seat.ranks, _device(task, seat))
    launch: dict[str, object] = {"job_id": seat.job_id, "nodes": seat.nodes, "transport": None}
    if seat.ranks > 1:
        if seat.nodes == 1:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        nccl_log = network.start_log(task.run.launch_folder, seat.rank)
        if seat.launch_id is None:
            store = next(rendezvous("env://"))[0]
        else:
            address = task.run.launch_folder / f"address-{seat.launch_id}.json"
            store = meet(world, address, LOOPBACK if seat.nodes == 1 else socket.gethostname())
        connect(world, store)
        launch |= network.verify(world, seat.nodes, nccl_log, task.site.require_infiniband)
    if not world.gather(task.settled)[0]:  # rank 0 holds the lock, so its view is final
        print(train(_within_memory(task), world, pulse, launch))


def _within_memory(task: Task) -> Task:
    """The task with the micro-batch that is left after running out of memory."""
    limit = task.run.launch_folder / "micro-batch"
    return (
        replace(task, placement=replace(task.placement, micro_batch=int(limit.read_text()))) if limit.exists() else task
    )


def _device(task: Task, seat: Seat) -> "torch.device":
    import torch

    if task.placement.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} finds no usable GPU here. Install a build that suits the driver "
            "(docs/install.md), or set CUDA_VISIBLE_DEVICES= to train locally on the CPU."
        )
    # With one GPU per task, SLURM shows each rank only its own.
    device = torch.device("cuda", seat.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    oldest = min(
        int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() or ["sm_0"] if name.startswith("sm_")
    )
    major, minor = torch.cuda.get_device_capability(device)
    if torch.version.cuda and 10 * major + minor < oldest:
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. Install a "
            "build for an older CUDA (docs/install.md)."
        )
    return device


if __name__ == "__main__":
    sys.exit(run_rank(Task.from_json(Path(sys.argv[1]).read_text()), slurm_seat()))
