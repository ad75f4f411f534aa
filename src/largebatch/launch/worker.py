"""One rank of a run. SLURM jobs, local runs and torchrun all start it through `run_rank`."""

import socket
import sys
import time
import traceback
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from largebatch.data.decoded import best_pack
from largebatch.data.staging import stage
from largebatch.launch import failures
from largebatch.launch.rank_setup import device_for, join_ranks, own_scratch, set_environment
from largebatch.launch.seat import Seat, slurm_seat
from largebatch.launch.watchdog import BUSY, FAILED, patience_s, supervise
from largebatch.locks import Busy
from largebatch.pins.start import enter_frozen_model, require_same_pack
from largebatch.pulse import Phase, Pulse, Stopped
from largebatch.store import read_rows
from largebatch.task import Task

if TYPE_CHECKING:
    from largebatch.sync.world import World

# Only sockets can be slowed.
NCCL_OVER_ONE_SOCKET: dict[str, str | int] = {
    "NCCL_NET": "Socket",
    **dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_MAX_NCHANNELS"], 1),
    **dict.fromkeys(["NCCL_SOCKET_NTHREADS", "NCCL_NSOCKS_PERTHREAD"], 1),
    "NCCL_NVLS_ENABLE": 0,
}


def run_rank(task: Task, seat: Seat) -> int:
    """Returns the exit status. What happened to the run is in its folder."""
    task.run.launch_folder.mkdir(exist_ok=True)
    return supervise(task, seat.rank, lambda pulse: _report_failure(task, seat, pulse))


def _report_failure(task: Task, seat: Seat, pulse: Pulse) -> int:
    print(f"--- {datetime.now(UTC):%F %T} UTC, rank {seat.rank} of {seat.ranks} on {socket.gethostname()}")
    try:
        with ExitStack() as held:
            if seat.rank == 0 and not _become_writer(task, held):
                task.run.duplicate_mark(seat.job_id).touch()
                return BUSY
            _train(task, seat, pulse)
    except BaseException as error:
        failure = failures.from_exception(error, seat.rank)
        try:
            failure.record(task.run)
        finally:
            traceback.print_exc()
        return FAILED
    return 0


def _become_writer(task: Task, held: ExitStack) -> bool:
    """False if another process is advancing the run. A lock that a dead node left behind is waited out."""
    run, deadline = task.run, time.monotonic() + patience_s(task.site, Phase.MEETING) / 2
    logged = len(read_rows(run.steps_csv))
    while time.monotonic() < deadline:
        try:
            held.enter_context(run.writing())
        except Busy:
            if run.result() or len(read_rows(run.steps_csv)) > logged:
                return False
        else:
            return True
    raise TimeoutError(f"a process that makes no progress holds {run.path / '.lock'}. End it, or delete that file.")


def _train(task: Task, seat: Seat, pulse: Pulse) -> None:
    if task.spec.timing and task.spec.timing.link_mbit:
        over_sockets = task.site.environment | NCCL_OVER_ONE_SOCKET
        task = replace(task, site=task.site.replace(environment=over_sockets, require_infiniband=False))
    set_environment(task.site)
    require_same_pack(task)
    task = enter_frozen_model(task)
    from largebatch.data.workers import start_fork_server
    from largebatch.sync.world import World

    if seat.ranks > 1:
        start_fork_server()
    world = World(seat.rank, seat.ranks, device_for(task.placement, seat))
    launch: dict[str, object] = {"job_id": seat.job_id, "nodes": seat.nodes, "transport": None}
    if seat.ranks > 1:
        pulse.beat(Phase.MEETING)
        launch |= join_ranks(world, seat, task.run.launch_folder, task.site)
        pulse.beat(Phase.STARTING)
    if not world.gather(task.settled)[0]:  # rank 0 holds the lock, so its view is final
        pack = best_pack(task.pack, task.spec.transform)
        if scratch := own_scratch(task.site):
            pack = stage(pack, scratch, lambda: pulse.beat(Phase.STARTING))
        if task.run.micro_batch_limit.exists():
            task = replace(
                task, placement=replace(task.placement, micro_batch=int(task.run.micro_batch_limit.read_text()))
            )
        print(_work(replace(task, pack=pack), world, pulse, launch))


def _work(task: Task, world: "World", pulse: Pulse, launch: dict[str, object]) -> str:
    """Choose the fast paths and do the job. Returns its outcome."""
    from largebatch.measure.run import measure
    from largebatch.measure.timing import time_steps
    from largebatch.train.loop import train
    from largebatch.trial.choice import fast_paths_chosen

    work = measure if task.spec.measure else time_steps if task.spec.timing else train
    if world.device.type == "cpu":
        return work(task, world, pulse, launch)
    try:
        with fast_paths_chosen(task, world, pulse) as (placed, choice):
            if choice.note and world.leader:
                print(choice.note)
            record = {"fast_paths_note": choice.note, "fast_paths_trial": choice.trial_file}
            return work(placed, world, pulse, launch | record)
    except Stopped:
        return "stopped"


if __name__ == "__main__":
    sys.exit(run_rank(Task.from_json(Path(sys.argv[1]).read_text()), slurm_seat()))
