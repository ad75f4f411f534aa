"""What a rank of the doctor's job finds out without torch, and how it judges what it sees."""

import operator
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from largebatch.data.header import SPLITS, read_header, split_path
from largebatch.errors import UserError
from largebatch.launch.doctor_records import Finding, RankRecord, Verdict, Visit
from largebatch.locks import is_locked, locked
from largebatch.placement import GIB
from largebatch.profile import Profile
from largebatch.store import Store
from largebatch.sync import memlock
from largebatch.sync.nccl_log import INFINIBAND, SOCKETS, UNKNOWN
from largebatch.trial.verdicts import Trial, trial_paths

BIND_HINT = "A container must bind it under the same path."
SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "wekafs", "panfs")
MIN_FREE_BYTES = GIB
GPU_MEMORY_RANGE = (0.9, 1.25)  # of the profile's figure; drivers and ECC keep up to a tenth


def versions(installed: Mapping[str, str], requirements: list[str]) -> Finding:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    for requirement in requirements:
        name = re.split(r"[^\w.-]", requirement)[0]
        for sign, bound in re.findall(r"(>=|<)([\d.]+)", requirement) if name in installed else ():
            if not {">=": operator.ge, "<": operator.lt}[sign](numbers(installed[name]), numbers(bound)):
                remedy = f"Install {requirement} for the profile's python."
                return Finding("packages", "failed", f"{name} {installed[name]} is not supported", remedy)
    return Finding("packages", "ok", ", ".join(f"{name} {version}" for name, version in installed.items()))


def locks(visit: Visit, rank: int) -> Iterator[Finding]:
    with locked(visit.folder / f"rank-{rank}.lock", 0, "a new lock file is already locked"):
        if is_locked(visit.lock):
            yield Finding("file locks", "ok", "ranks can lock, and see the submitting host's lock")
        else:
            yield Finding(
                "file locks",
                "warning",
                "a lock held on the submitting host is not seen here, so two jobs could write one run",
                "Use a results folder whose locks span nodes (Lustre: flock, not localflock; NFS: without nolock).",
            )


def writable(check: str, folder: Path) -> Finding:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(b"largebatch")
        file.flush()
        os.fsync(file.fileno())
    if shutil.disk_usage(folder).free < MIN_FREE_BYTES:
        return Finding(check, "warning", f"{folder} has under 1 GiB free", "Free some space, or use another folder.")
    return Finding(check, "ok", f"{folder} is writable")


def scratch(profile: Profile) -> Iterator[Finding]:
    remedy = 'Set local_scratch to a folder on each node\'s own disk, such as "/tmp".'
    if profile.local_scratch is None:
        yield Finding("local scratch", "ok", "none is set, so torch keeps compiled code in the temporary folder")
    elif "$" in (folder := os.path.expandvars(profile.local_scratch)):
        yield Finding("local scratch", "failed", f"{folder} holds a variable that is not set in jobs", remedy)
    elif (kind := file_system(Path(folder), Path("/proc/mounts").read_text())).startswith(SHARED_FILE_SYSTEMS):
        yield Finding("local scratch", "warning", f"{folder} is on shared storage ({kind})", remedy)
    else:
        yield writable("local scratch", Path(folder))


def file_system(folder: Path, mounts: str) -> str:
    kinds = {Path(point.replace("\\040", " ")): kind for _, point, kind, *_ in map(str.split, mounts.splitlines())}
    folder = folder.resolve()
    return next((kinds[each] for each in (folder, *folder.parents) if each in kinds), "")


def packs(profile: Profile, record: RankRecord) -> Iterator[Finding]:
    for name, pack in profile.data.items():
        try:
            header = read_header(pack)
            for split in SPLITS:
                with split_path(pack, split).open("rb") as file:
                    file.read(1)
        except (UserError, OSError) as error:
            yield Finding("data", "failed", f"{name}: {error}", f"Every node must be able to read it. {BIND_HINT}")
        else:
            record.packs[name] = header.fingerprint
            yield Finding("data", "ok", f"{name}: {header.counts['train']:,} training images ({header.fingerprint})")


def locked_memory(visit: Visit, limit: int | None) -> Finding:
    if not (shortage := memlock.shortage(limit)):
        return Finding("locked memory", "ok", "unlimited" if limit is None else f"{limit / GIB:.1f} GiB")
    if not visit.profile.gpus_per_node or visit.placement.nodes == 1:
        return Finding("locked memory", "ok", f"{shortage}, which matters only to GPUs on several nodes")
    verdict: Verdict = "failed" if visit.profile.require_infiniband else "warning"
    return Finding("locked memory", verdict, f"{shortage}, too little for InfiniBand", memlock.REMEDY)


def gpus(visit: Visit, name: str, memory: int, visible: int) -> Iterator[Finding]:
    profile = visit.profile
    per_task = profile.gpu_flag == "gpus-per-task" and profile.scheduler == "slurm"
    expected = 1 if per_task else visit.placement.ranks_per_node
    if visible < expected:
        remedy = "Correct gpus_per_node, or try another gpu_flag."
        yield Finding("devices", "failed", f"a rank sees {visible} GPUs, and the profile promises {expected}", remedy)
    detail = f"{name} with {memory / GIB:.1f} GiB, {visible} visible to a rank"
    share = memory / GIB / profile.gpu_memory_gb if profile.gpu_memory_gb else None
    remedy = f"Set gpu_memory_gb = {memory / GIB:.0f}, or ask for other GPUs with gpu_type or constraint."
    if share is None:
        yield Finding("devices", "warning", f"{detail}; without gpu_memory_gb, `plan` cannot tell what fits", remedy)
    elif GPU_MEMORY_RANGE[0] <= share <= GPU_MEMORY_RANGE[1]:
        yield Finding("devices", "ok", detail)
    else:
        detail += f"; the profile says {profile.gpu_memory_gb:g}"
        yield Finding("devices", "failed" if share < 1 else "warning", detail, remedy)


def cores(records: list[RankRecord], host: str, wanted: int) -> Finding:
    """Each rank may have enough cores, and yet all have the same ones."""
    granted = [record.cores for record in records if record.host == host]
    together = len({core for each in granted for core in each})
    if min(map(len, granted)) >= wanted and together >= wanted * len(granted):
        return Finding("cores", "ok", f"at least {wanted} for each rank")
    return Finding(
        "cores",
        "failed",
        f"a node's {len(granted)} ranks should have {wanted} each; they have {together} in all, and one has "
        f"{min(map(len, granted))}",
        "Correct cpus_per_node, and remove what binds CPUs (SLURM_CPU_BIND, taskset) from setup and python.",
    )


def agreement(records: list[RankRecord]) -> Iterator[Finding]:
    if len({record.packages for record in records} - {None}) > 1:
        yield Finding("packages", "failed", "the nodes have different versions", "Use one shared environment or image.")
    for name in records[0].packs:
        if len({record.packs.get(name) for record in records} - {None}) > 1:
            yield Finding("data", "failed", f"{name} differs between nodes", "Copy the same pack to every node.")
    if share_a_gpu(records):
        yield Finding(
            "devices",
            "failed",
            "two ranks were given the same GPU",
            "Correct gpus_per_node or gpu_flag, and do not set CUDA_VISIBLE_DEVICES in the profile.",
        )


def share_a_gpu(records: list[RankRecord]) -> bool:
    taken = [(record.host, record.gpu) for record in records if record.gpu]
    return len(set(taken)) < len(taken)


def transport(visit: Visit, network: Mapping[str, object]) -> Finding:
    """`network` is the record of a transport check that passed."""
    nodes, used = visit.placement.nodes, set(str(network["transport"]).split("+"))
    detail = f"{visit.placement.ranks} ranks on {nodes} node{'s' * (nodes > 1)} over {network['transport']}"
    if nodes > 1:
        detail += f", {network['bus_gb_per_s']} GB/s" + (", GPUDirect" if network.get("gpudirect") else "")
    if used & {SOCKETS, UNKNOWN}:
        remedy = "That is right for Ethernet. If the nodes have InfiniBand, set require_infiniband = true to see why."
    elif visit.profile.require_infiniband and nodes > 1 and used != {INFINIBAND}:
        remedy = "Runs accept any RDMA. If the nodes also have InfiniBand adapters, name them in NCCL_IB_HCA."
    elif used == {INFINIBAND} and not visit.profile.require_infiniband:
        remedy = "Set require_infiniband = true, so that a job stops if it ever falls back to sockets."
    else:
        return Finding("network", "ok", detail)
    return Finding("network", "warning", detail, remedy)


def fast_path_findings(profile: Profile, store: Store) -> list[Finding]:
    """The setting, and the verdicts of every trial in the results folder."""
    if not profile.gpus_per_node:
        return []
    if profile.fast_paths is not None:
        named = f"{', '.join(profile.fast_paths)}, without a trial" if profile.fast_paths else "the stock path"
        return [Finding("fast paths", "ok", f"the fast_paths setting asks for {named}")]
    untried = Finding("fast paths", "ok", "none has been tried yet; the first long run of each network will do it")
    return [_trial_finding(path) for path in trial_paths(store)] or [untried]


def _trial_finding(path: Path) -> Finding:
    remedy = f"To have the next run try again, delete {path}."
    try:
        trial = Trial.read(path)
    except UserError as error:
        return Finding("fast paths", "warning", str(error), remedy)
    lines = [f"{trial.subject}, torch {trial.key['versions']['torch']}"]
    lines += [f"{'used' if verdict.outcome == 'kept' else 'not used'}: {verdict}" for verdict in trial.verdicts]
    if all(verdict.outcome in ("kept", "slower") for verdict in trial.verdicts):
        return Finding("fast paths", "ok", "\n".join(lines))
    return Finding("fast paths", "warning", "\n".join(lines), remedy)
