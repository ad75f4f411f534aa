"""Which hardware a timing made from here would belong to."""

import re
import socket
from pathlib import Path

from largebatch.errors import UserError
from largebatch.launch import slurm
from largebatch.placement import timed_cores
from largebatch.profile import Profile
from largebatch.store import Setup, digest

HARDWARE_FIELDS = {
    *("scheduler", "partition", "constraint", "gpu_type", "gpu_model"),
    *("gpus_per_node", "cpus_per_node", "ranks_per_node", "shares", "environment"),
}


def _host(profile: Profile) -> list[str] | None:
    if profile.scheduler == "local":
        return [socket.gethostname(), *re.findall(r"^model name.*", Path("/proc/cpuinfo").read_text(), re.M)[:1]]
    try:
        configuration = slurm.call("scontrol", "show", "config")
    except UserError:  # plans and tables need no SLURM
        return None
    return re.findall(r"^(?:ClusterName|SlurmctldHost\[0\]) *= *(.*)", configuration, re.M)


def setup_of(profile: Profile, choices: str = "", look_up_host: bool = True) -> Setup:
    host = _host(profile) if look_up_host else None
    if profile.gpus_per_node and profile.fast_paths is not None:
        choices = ", ".join(filter(None, [choices, f"fast_paths = {sorted(profile.fast_paths)}"]))
    return Setup(
        site=digest(profile.model_dump(include=HARDWARE_FIELDS)),
        host=None if host is None else digest(host),
        device="cuda" if profile.gpus_per_node else "cpu",
        gpu_model=profile.gpu_model,
        ranks_per_node=None if profile.is_local_cpu else profile.slots_per_node,
        cores_per_rank=timed_cores(profile),
        network_gbit=profile.network_gbit,
        infiniband=profile.require_infiniband,
        choices=choices,
    )
