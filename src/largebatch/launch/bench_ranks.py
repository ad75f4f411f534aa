"""The ranks of `bench allreduce`: those of srun or torchrun, or else processes started here."""

import multiprocessing
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

import torch

from largebatch.errors import UserError
from largebatch.files import make_untracked
from largebatch.launch.rank_setup import device_for, join_ranks, set_environment
from largebatch.launch.seat import Seat, inherited_seat
from largebatch.measure.allreduce import AlgorithmTime, time_algorithms
from largebatch.placement import Placement
from largebatch.process import die_with_parent
from largebatch.profile import Profile, usable_cores
from largebatch.sync.world import World
from largebatch.train.attempt import device_name


def _rank(
    seat: Seat, profile: Profile, folder: Path, sizes: Sequence[int], rounds: int
) -> tuple[str, list[AlgorithmTime]]:
    set_environment(profile.site)
    torch.set_num_threads(1)
    world = World(seat.rank, seat.ranks, device_for(Placement("cuda" if profile.gpus_per_node else "cpu"), seat))
    transport = join_ranks(world, seat, folder, profile.site).get("transport")
    setting = (
        f"{seat.ranks} ranks on {seat.nodes} node{'s' * (seat.nodes > 1)}; {device_name(world.device)}; {transport}"
    )
    crowded = seat.nodes == 1 and not seat.job_id and seat.ranks > usable_cores()
    return setting + "; ranks share cores" * crowded, time_algorithms(world, sizes, rounds)


def _helper(parent: int, seat: Seat, profile: Profile, folder: Path, sizes: Sequence[int], rounds: int) -> None:
    die_with_parent(parent)
    _rank(seat, profile, folder, sizes, rounds)


def bench_allreduce(
    profile: Profile, folder: Path, ranks: int | None, sizes: Sequence[int], rounds: int
) -> tuple[str, list[AlgorithmTime]] | None:
    """On rank 0, a line about the hardware, and the timings. `folder` must be shared by the nodes."""
    make_untracked(folder)
    if seat := inherited_seat():
        found = _rank(seat, profile, folder, sizes, rounds)
        return None if seat.rank else found
    if profile.scheduler == "slurm":
        raise UserError("on a cluster, start this command with srun, with a task for each GPU")
    ranks = ranks or max(2, profile.gpus_per_node)
    if 0 < profile.gpus_per_node < ranks:
        raise UserError(f"{ranks} ranks need a GPU each. To time the CPU, set CUDA_VISIBLE_DEVICES=.")
    launch_id = uuid.uuid4().hex
    first, *others = (Seat(launch_id, rank, ranks, rank) for rank in range(ranks))
    for other in others:
        arguments = (os.getpid(), other, profile, folder, sizes, rounds)
        multiprocessing.get_context("fork").Process(target=_helper, args=arguments, daemon=True).start()
    found = _rank(first, profile, folder, sizes, rounds)
    for helper in multiprocessing.active_children():
        helper.join()
    return found
