"""Drafting a cluster profile from what `sinfo` and `scontrol` say."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from largebatch.errors import UserError, unknown
from largebatch.launch import slurm
from largebatch.launch.partitions import limit_of, minutes_in, show
from largebatch.profile import Profile

MAX_MINUTES = 1440
MAX_RANKS = 256  # the largest of the papers' runs
MEMORY_SHARE = 0.95

CLOSING = """
local_scratch = "/tmp"  # on each node; variables such as "$TMPDIR" are expanded there
# checkpoint_folder = "/scratch/$USER/checkpoints"  # shared by all nodes

# Jobs use the Python that submits them, unless these say otherwise.
# setup = ["module load cuda"]
# python = ["apptainer", "exec", "--nv", "/images/largebatch.sif", "python"]

[environment]  # NCCL settings, from your site's documentation
# NCCL_SOCKET_IFNAME = "ib0"

[data]  # packs made by `largebatch prepare`
# imagenet = "/datasets/imagenet-pack"
"""


@dataclass(frozen=True)
class Node:
    partition: str
    name: str
    cpus: int
    memory_mb: int
    gpus: Mapping[str, int]  # by type, which is "" where SLURM knows none
    features: frozenset[str]


def write_draft(path: Path, partition: str | None) -> None:
    if path.exists() or path.is_symlink():
        raise UserError(f"{path} exists, and is left as it is. Name a new file with --cluster FILE.")
    text = draft(partition)
    Profile.parse(tomllib.loads(text), "the draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)


def gpus_in(gres: str) -> dict[str, int]:
    """From a list of NAME[:TYPE][:no_consume]:COUNT, each perhaps followed by its sockets, as in (S:0,2)."""
    found: Counter[str] = Counter()
    for resource in re.sub(r"\([^)]*\)", "", gres).split(","):
        name, *parts = (part for part in resource.split(":") if part != "no_consume")
        if name == "gpu":
            count = int(parts.pop()) if parts and parts[-1].isdigit() else 1
            found["".join(parts)] += count
    return dict(+found)


def _nodes() -> list[Node]:
    nodes = []
    for line in slurm.call("sinfo", "--noheader", "--Node", "--exact", "--format=%R|%N|%c|%m|%G|%f").splitlines():
        if line.count("|") >= 5:
            partition, name, cpus, memory, gres, features = line.strip().split("|", 5)
            sizes = (int(text.rstrip("+")) for text in (cpus, memory))
            tags = frozenset(features.split(",")) - {"(null)", ""}
            nodes.append(Node(partition, name, next(sizes), next(sizes), gpus_in(gres), tags))
    if not nodes:
        raise UserError("sinfo shows no nodes. Ask the administrators which partition you may use.")
    return nodes


def _least(size: int, *limits: int | None) -> int:
    return min([size, *(limit for limit in limits if limit)])


def _set(name: str, value: object, comment: str = "") -> str:
    return f"{name} = {json.dumps(value)}" + (f"  # {comment}" if comment else "")


def _choose_partition(nodes: list[Node], partitions: Mapping[str, Mapping[str, str]]) -> str:
    """One that is up and has GPUs: the default if it qualifies, or else the largest."""

    def merit(name: str) -> tuple[bool, bool, bool, int]:
        fields = partitions.get(name, {})
        gpus = sum(sum(node.gpus.values()) for node in nodes if node.partition == name)
        return fields.get("State") == "UP", gpus > 0, fields.get("Default") == "YES", gpus

    return max(dict.fromkeys(node.partition for node in nodes), key=merit)


def draft(partition: str | None) -> str:
    everywhere = _nodes()
    names = list(dict.fromkeys(node.partition for node in everywhere))
    partitions = {fields["PartitionName"]: fields for fields in show("partition")}
    if partition is not None and partition not in names:
        raise UserError(unknown("partition", partition, names))
    partition = partition or _choose_partition(everywhere, partitions)
    limits = partitions.get(partition, {})
    config = dict(re.findall(r"^(\w+) *= *(.*)", slurm.call("scontrol", "show", "config"), re.MULTILINE))
    others = ", ".join(name for name in names if name != partition)
    lines = [
        "# Drafted by `largebatch doctor --init`. Read it, then try it with `largebatch doctor --cluster FILE`.",
        "# Every field is described in docs/profiles.md.",
        "",
        _set("partition", partition, others and f"others: {others}"),
    ]
    for name, field in (("account", "AllowAccounts"), ("qos", "AllowQos")):
        allowed = limits.get(field, "ALL")
        hint = "if your site asks for one" if allowed == "ALL" else f"the partition allows {allowed}"
        lines.append("# " + _set(name, "NAME", hint))
    nodes = [node for node in everywhere if node.partition == partition]
    lines += ["", *_hardware(nodes, limits, config), "", *_queue(limits, config)]
    return "\n".join(lines) + "\n" + CLOSING


def _hardware(nodes: list[Node], limits: Mapping[str, str], config: Mapping[str, str]) -> list[str]:
    """Of a mixed partition, it describes the kind of node that holds most of the GPUs."""
    kinds = Counter(kind for node in nodes for kind in node.gpus.items())
    gpu_type, gpus = max(kinds, key=lambda kind: kinds[kind] * kind[1], default=("", 0))
    alike = [node for node in nodes if node.gpus.get(gpu_type, 0) >= gpus]
    lines = []
    if len(alike) < len(nodes):
        lines.append(f"# The partition mixes kinds of node. This describes {len(alike)} of its {len(nodes)}.")
    if features := sorted(frozenset.intersection(*(node.features for node in alike))):
        lines.append("# " + _set("constraint", features[0], f"these nodes all have: {', '.join(features)}"))
    lines.append(_set("gpus_per_node", gpus, "" if gpus else "SLURM lists no GPUs here, so ranks run on CPUs"))
    if gpus:
        flag = "gpus-per-node" if "cons_tres" in config.get("SelectType", "") else "gres"
        lines.append(_set("gpu_flag", flag, 'one of "gpus-per-node", "gres", "gpus-per-task" and "none"'))
        if gpu_type:
            types = ", ".join(sorted({name for name, _ in kinds}))
            lines.append(_set("gpu_type", gpu_type, f"the partition has: {types}"))
        lines += [
            "# " + _set("gpu_model", "A100", "for time estimates; `doctor` shows the model and its memory"),
            "# " + _set("gpu_memory_gb", 40),
            "# " + _set("require_infiniband", True, "stop before training if NCCL falls back to sockets"),
        ]
    node_count = _least(len(alike), limit_of(limits, "MaxNodes"))
    ranks = _least(node_count * max(gpus, 1), MAX_RANKS)
    return [*lines, *_sizes(alike, limits, config), _set("max_ranks", ranks, "the most that one run may take")]


def _sizes(nodes: list[Node], limits: Mapping[str, str], config: Mapping[str, str]) -> list[str]:
    """What the smallest of the nodes can give to a job. Some keep cores and memory for the system."""
    smallest = min(nodes, key=lambda node: (node.cpus, node.memory_mb))
    reserved = next(iter(show("node", smallest.name)), {})
    cpus = _least(smallest.cpus, limit_of(reserved, "CPUEfctv"), limit_of(limits, "MaxCPUsPerNode"))
    # A partition's memory limit replaces the cluster's.
    source = limits if limit_of(limits, "MaxMemPerNode") or limit_of(limits, "MaxMemPerCPU") else config
    memory_mb = _least(
        int(MEMORY_SHARE * (min(node.memory_mb for node in nodes) - (limit_of(reserved, "MemSpecLimit") or 0))),
        limit_of(source, "MaxMemPerNode"),
        (limit_of(source, "MaxMemPerCPU") or 0) * cpus,
    )
    lines = [_set("cpus_per_node", cpus, "shared equally among a node's ranks")]
    if memory_mb >= 1024 and "MEMORY" in config.get("SelectTypeParameters", "").upper():
        return [*lines, _set("memory_per_node_gb", memory_mb // 1024)]
    return [*lines, _set("memory_flag", "none", "this cluster does not allocate memory")]


def _queue(limits: Mapping[str, str], config: Mapping[str, str]) -> list[str]:
    longest = limits.get("MaxTime", "UNLIMITED")
    tasks = re.search(r"max_array_tasks=(\d+)", config.get("SchedulerParameters", ""))
    array_size = _least(int(config.get("MaxArraySize", 1001)), int(tasks[1]) if tasks else None)
    lines = [
        _set("time_limit_minutes", _least(MAX_MINUTES, minutes_in(longest)), f"of one job; MaxTime is {longest}"),
        _set("max_array_size", max(1, array_size), "" if array_size else "this cluster has no job arrays"),
        "# " + _set("max_queued_jobs", 100, "if `sacctmgr show qos` lists a MaxSubmit limit"),
    ]
    if "CANCEL" in limits.get("PreemptMode", ""):
        lines.append(_set("requeue", False, "a preempted job is cancelled here, so each queues a successor"))
    elif config.get("JobRequeue", "").strip() == "0":
        lines.append(_set("requeue", False, "JobRequeue is 0; true works too if the site lets a job ask for it"))
    return lines
