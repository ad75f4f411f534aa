"""Proving the network before a run spends time on it."""

import socket
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import distributed

from largebatch.errors import UserError
from largebatch.sync import memlock, nccl_log
from largebatch.sync.allreduce import AllReduce
from largebatch.sync.nccl_log import SOCKETS, UNKNOWN, Evidence
from largebatch.sync.world import World

PROBE_BYTES = {"cuda": 64 << 20, "cpu": 1 << 20}
PROBE_REPEATS = 5
REMEDIES = {
    SOCKETS: "Check that `ibv_devinfo` shows an active port inside a job (a container needs libibverbs and "
    "/dev/infiniband), and that NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET do not rule it out.",
    UNKNOWN: "The log is missing, or names a plugin that does not show its transport. NCCL_NET_PLUGIN=none selects "
    "NCCL's own InfiniBand code; require_infiniband = false trains without proof.",
}


@dataclass(frozen=True)
class RankReport:
    host: str
    evidence: Evidence
    locked_memory: int | None
    seconds: float  # per all-reduce


def start_log(folder: Path, rank: int) -> Path:
    """Prepare this process for NCCL, before its first use. Returns the log that NCCL will write."""
    memlock.lift()
    return nccl_log.direct_to(folder / f"nccl-{rank}.log")


def verify(world: World, nodes: int, log: Path, require_infiniband: bool) -> dict[str, object]:
    """What the attempt's record says of the network. All ranks call it, and all return or raise the same."""
    backend = str(distributed.get_backend())
    if backend == "nccl":
        print(f"NCCL's messages and warnings go to {log}")
    if nodes == 1:
        return {"transport": backend}
    try:
        seconds = _time_all_reduce(world.sum, world.size, world.device)
    except distributed.DistBackendError as error:
        pinning_failed = "Cannot allocate memory" in " ".join([str(error), *nccl_log.read(log).warnings])
        if pinning_failed and (shortage := memlock.shortage(memlock.limit())):
            raise UserError(f"NCCL could not pin its buffers: {shortage}. {memlock.REMEDY}") from error
        raise
    own = RankReport(socket.gethostname(), nccl_log.read(log), memlock.limit(), seconds)
    for warning in own.evidence.warnings:
        print(f"NCCL: {warning}")
    reports = world.gather(own)
    record = _summary(reports, backend, PROBE_BYTES[world.device.type])
    print(f"network: {record}")
    if require_infiniband:
        _require_rdma(reports, backend)
    return record


def bus_gb_per_s(world: World, members: range) -> float | None:
    """Among these ranks, as the slowest of them saw it. All ranks must call it. None for a single member."""
    if len(members) == 1:
        return None
    group = distributed.new_group(list(members)) if len(members) < world.size else None
    all_reduce = partial(distributed.all_reduce, group=group)
    own_s = _time_all_reduce(all_reduce, len(members), world.device) if world.rank in members else 0.0
    seconds = max(world.gather(own_s))
    return _bus_gb_per_s(PROBE_BYTES[world.device.type], len(members), seconds)


def _bus_gb_per_s(size: int, ranks: int, seconds: float) -> float:
    """Bus bandwidth, as nccl-tests defines it, does not depend on the number of ranks."""
    return float(f"{2 * (ranks - 1) / ranks * size / seconds / 1e9:.3g}")


def _time_all_reduce(all_reduce: AllReduce, ranks: int, device: torch.device) -> float:
    values = torch.ones(PROBE_BYTES[device.type] // 4, device=device)
    # The first one makes the connections, and NCCL logs them only then.
    all_reduce(values)
    if not values.eq(ranks).all():
        raise UserError("an all-reduce between the nodes gave a wrong sum; show this to the administrators")
    times = []
    for _ in range(PROBE_REPEATS):
        started = time.perf_counter()
        all_reduce(values)
        values[0].item()  # reading a value waits for the device
        times.append(time.perf_counter() - started)
    return sorted(times)[PROBE_REPEATS // 2]


def _summary(reports: list[RankReport], backend: str, probe_bytes: int) -> dict[str, object]:
    ranks, evidence = len(reports), [report.evidence for report in reports]
    limits = [report.locked_memory for report in reports if report.locked_memory is not None]
    record: dict[str, object] = {
        "transport": backend,
        "bus_gb_per_s": _bus_gb_per_s(probe_bytes, ranks, max(report.seconds for report in reports)),
        "locked_memory_bytes": min(limits, default=None),
    }
    if backend != "nccl":
        return record
    return record | {
        "transport": "+".join(sorted({transport for each in evidence for transport in each.transports})),
        "nccl_networks": sorted({network for each in evidence for network in each.networks}),
        "gpudirect": any(each.gpudirect for each in evidence),
        "sharp": any(each.sharp for each in evidence),
    }


def _require_rdma(reports: list[RankReport], backend: str) -> None:
    if backend != "nccl":
        raise UserError(f"InfiniBand is required, and ranks on CPUs use {backend}, which runs over sockets")
    for transport, finding in ((SOCKETS, "NCCL used sockets"), (UNKNOWN, "NCCL's transport is unknown")):
        ranks = [rank for rank, report in enumerate(reports) if transport in report.evidence.transports]
        if not ranks:
            continue
        first = reports[ranks[0]]
        sentences = [
            f"InfiniBand is required, and {finding} on {len(ranks)} of {len(reports)} ranks "
            f"(first: rank {ranks[0]} on {first.host}).",
            *(f'Its log says "{warning}".' for warning in first.evidence.warnings[:2]),
            REMEDIES[transport],
        ]
        if shortage := memlock.shortage(first.locked_memory):
            sentences.append(f"Also, {shortage}. {memlock.REMEDY}")
        raise UserError(" ".join(sentences))
