"""The limits of SLURM's partitions and nodes, from `scontrol show`."""

import re
from collections.abc import Mapping

from largebatch.launch import slurm


def minutes_in(limit: str) -> int | None:
    """scontrol writes [DAYS-]HH:MM:SS or UNLIMITED."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", limit)
    return max(1, int(match[1] or 0) * 1440 + int(match[2]) * 60 + int(match[3])) if match else None


def show(kind: str, *name: str) -> list[dict[str, str]]:
    lines = slurm.call("scontrol", "--oneliner", "show", kind, *name).splitlines()
    return [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "=" in line]


def limit_of(fields: Mapping[str, str], name: str) -> int | None:
    """None for UNLIMITED, 0 and a field that is absent."""
    return int(fields[name]) or None if fields.get(name, "").isdigit() else None


def _named(partition: str | None) -> list[dict[str, str]]:
    """The partitions of a list with commas, or the default one."""
    return [
        fields
        for fields in show("partition")
        if (fields["PartitionName"] in partition.split(",") if partition else fields.get("Default") == "YES")
    ]


def cancels_when_preempting(partition: str | None) -> bool:
    return any("CANCEL" in fields.get("PreemptMode", "") for fields in _named(partition))


def exceeded_limit(partition: str | None, nodes: int, minutes: int) -> str | None:
    """The limit that keeps such a job out of the partition, or out of each of a list of them."""
    excess = None
    for fields in _named(partition):
        if minutes > (minutes_in(fields["MaxTime"]) or minutes):
            excess = f"MaxTime={fields['MaxTime']} of partition {fields['PartitionName']}"
        elif nodes > (limit_of(fields, "MaxNodes") or nodes):
            excess = f"MaxNodes={fields['MaxNodes']} of partition {fields['PartitionName']}"
        else:
            return None
    return excess
