"""One rank of the doctor's job. It exits with 0 whatever it finds, unless the other ranks must be stopped."""

import faulthandler
import os
import platform
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from largebatch.errors import UserError
from largebatch.launch import doctor_checks as checks
from largebatch.launch.doctor_checks import BIND_HINT
from largebatch.launch.doctor_records import Finding, RankRecord, Verdict, Visit, read_records
from largebatch.launch.rank_setup import device_for, join_ranks, set_environment
from largebatch.launch.seat import Seat, slurm_seat
from largebatch.store import Store
from largebatch.sync import memlock

if TYPE_CHECKING:
    from largebatch.sync.world import World

GRAPHS = "CUDA graphs"  # the one check whose failure stops no run
REMEDIES = {
    "results folder": f"Pass --results with a folder that all nodes can write. {BIND_HINT}",
    "file locks": "Pass --results with a folder on a file system that has POSIX locks.",
    "local scratch": "Set local_scratch to a folder that jobs can write.",
    "data": "Check that the packs' file system answers on this node.",
    "packages": "Install largebatch's dependencies for the profile's python. If they load slowly, raise --timeout.",
    "devices": "Check gpu_flag, the driver (`nvidia-smi` in a job) and a container's --nv.",
    "other ranks": "Check that all nodes share the results folder.",
    "network": "Each node must resolve the others' host names and reach their TCP ports. Name the interface that "
    "joins them in NCCL_SOCKET_IFNAME (on CPUs, GLOO_SOCKET_IFNAME) under [environment].",
    "checkpoint folder": f"Set checkpoint_folder to a folder that all nodes share and can write. {BIND_HINT}",
    GRAPHS: "Runs on several ranks work without them. To try again, repeat doctor, perhaps with a higher --timeout.",
}


class Examination:
    world: "World"  # once the device has been found

    def __init__(self, visit: Visit, seat: Seat) -> None:
        self.visit, self.seat, self.profile = visit, seat, visit.profile
        self.record = RankRecord(seat.rank, socket.gethostname(), sorted(os.sched_getaffinity(0)))

    def run(self) -> int:
        visit, record = self.visit, self.record
        set_environment(self.profile.site)
        memlock.lift()
        self._check("results folder", lambda: [checks.writable("results folder", visit.folder.parents[1])])
        self._check("file locks", lambda: checks.locks(visit, record.rank))
        self._check("local scratch", lambda: checks.scratch(self.profile))
        self._check("data", lambda: checks.packs(self.profile, record))
        record.findings.append(checks.locked_memory(visit, memlock.limit()))
        record.can_connect = self._check("packages", self._packages) and self._check("devices", self._devices)
        if not self._check("other ranks", self._compare_ranks):
            return 1
        records = read_records(visit.folder)
        if not all(each.can_connect for each in records) or checks.share_a_gpu(records):
            record.findings.append(Finding("network", "warning", "not checked", "Mend the failures above first."))
            record.write(visit.folder)
            return 0
        if not (self._check("network", self._network) and self._check("checkpoint folder", self._checkpoints)):
            return 1
        on_several_gpus = self.world.device.type == "cuda" and self.world.size > 1
        return int(on_several_gpus and not self._check(GRAPHS, self._graphs))

    def _check(self, name: str, find: Callable[[], Iterable[Finding]]) -> bool:
        """Returns whether the check came to its end."""
        record, timeout_s = self.record, self.visit.timeout_s
        record.checks_begun += 1
        failed: Verdict = "warning" if name == GRAPHS else "failed"
        record.unfinished = Finding(name, failed, f"the check crashed, or took over {timeout_s:g} s", REMEDIES[name])
        record.write(self.visit.folder)
        faulthandler.dump_traceback_later(timeout_s, exit=True)  # it ends even a rank that is stuck in C
        try:
            for finding in find():
                record.findings.append(finding)
        except Exception as error:
            traceback.print_exc()
            cause = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}".strip()
            # The transport check's refusals bring their own remedies.
            remedy = "" if isinstance(error, UserError) and name == "network" else REMEDIES[name]
            record.findings.append(Finding(name, failed, " ".join(cause.split())[:1000], remedy))
            return False
        else:
            return True
        finally:
            record.unfinished = None
            record.write(self.visit.folder)
            faulthandler.cancel_dump_traceback_later()

    def _packages(self) -> Iterator[Finding]:
        from largebatch.train.attempt import PACKAGES  # with all that training imports

        installed = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
        self.record.packages = str(installed)
        yield checks.versions(installed, self.visit.requirements)

    def _devices(self) -> Iterator[Finding]:
        import torch

        from largebatch.sync.world import World
        from largebatch.train.attempt import device_name

        device = device_for(self.visit.placement, self.seat)
        self.world = World(self.seat.rank, self.seat.ranks, device)
        images = torch.ones(1, 1, 4, 4, device=device)
        torch.conv2d(images, images).item()  # a broken driver or cuDNN shows only when a kernel runs
        if device.type == "cpu":
            yield Finding("devices", "ok", f"CPU: {device_name(device)}")
            return
        properties = torch.cuda.get_device_properties(device)
        self.record.gpu = str(properties.uuid)
        yield from checks.gpus(self.visit, device_name(device), properties.total_memory, torch.cuda.device_count())

    def _compare_ranks(self) -> Iterator[Finding]:
        """Through files, so that no rank waits on the network for one that cannot come."""
        while sum(each.can_connect is not None for each in read_records(self.visit.folder)) < self.seat.ranks:
            time.sleep(0.2)
        records = read_records(self.visit.folder)
        yield checks.cores(records, self.record.host, self.visit.placement.cores_per_rank)
        yield from checks.agreement(records)

    def _network(self) -> Iterator[Finding]:
        if self.seat.ranks == 1:
            yield Finding("network", "ok", "a single rank needs none")
            return
        found = join_ranks(self.world, self.seat, self.visit.folder, self.profile.site)
        yield checks.transport(self.visit, found)

    def _checkpoints(self) -> Iterator[Finding]:
        if folder := self.profile.checkpoint_folder:
            finding = checks.writable("checkpoint folder", folder)
            marker = folder / f".{self.visit.folder.name}"
            try:
                if self.world.leader:
                    marker.touch()
                self.world.gather(None)
                if not all(self.world.gather(marker in folder.iterdir())):
                    finding = Finding(finding.check, "failed", f"{folder} is not shared", REMEDIES[finding.check])
            finally:
                marker.unlink(missing_ok=True)
            yield finding

    def _graphs(self) -> Iterator[Finding]:
        from largebatch.trial.graphs_check import check_graphs

        visit = self.visit
        store = Store(visit.folder.parents[1])
        if fault := check_graphs(self.world, visit.placement, self.profile.site, store, visit.folder):
            yield Finding(GRAPHS, "warning", fault, REMEDIES[GRAPHS])
        else:
            yield Finding(GRAPHS, "ok", f"graphed steps on {self.world.size} ranks equal ungraphed ones")


if __name__ == "__main__":
    faulthandler.enable()
    instructions = Visit.read(Path(sys.argv[1]))
    local = [Seat("local", int(rank), instructions.placement.ranks, int(rank)) for rank in sys.argv[2:]]
    os._exit(Examination(instructions, local[0] if local else slurm_seat()).run())  # an orderly exit can hang
