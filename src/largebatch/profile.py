"""A cluster profile: all that a site needs, in one TOML file."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from largebatch.fast_paths import FastPath, named_in_environment
from largebatch.settings import Settings, read_toml

# These values become #SBATCH lines, where a line break would start a command.
Flag = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.,:&|*()\[\]+=/@-]+$")]
OWN_FLAGS = {
    *("array", "cpus-per-task", "dependency", "error", "job-name", "nodes", "ntasks", "ntasks-per-node", "output"),
    *("gpus", "gpus-per-node", "gpus-per-task", "mem", "mem-per-cpu", "mem-per-gpu", "no-requeue", "signal", "time"),
}


class Site(Settings):
    """The part of a profile that workers need."""

    require_infiniband: bool = False
    environment: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], str | int] = Field(default_factory=dict)
    local_scratch: str | None = None  # may hold variables, which the node expands
    checkpoint_folder: Path | None = None
    max_retries: int = Field(3, ge=0)  # in a row, without a new checkpoint
    stall_timeout_s: float = Field(300, gt=0)
    startup_timeout_s: float = Field(1800, gt=0)
    runs_per_gpu: int = Field(1, ge=1, le=64)  # small ones, on a local machine
    fast_paths: tuple[FastPath, ...] | None = None  # to be used without a trial; None: those that win theirs


class Profile(Site):
    scheduler: Literal["slurm", "local"] = "slurm"
    partition: Flag | None = None
    account: Flag | None = None
    qos: Flag | None = None
    constraint: Flag | None = None
    sbatch: dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], Flag | bool | int] = Field(default_factory=dict)

    gpus_per_node: int = Field(ge=0, le=1024)  # 0: ranks run on CPUs
    gpu_flag: Literal["gpus-per-node", "gres", "gpus-per-task", "none"] = "gpus-per-node"
    gpu_type: Flag | None = None  # SLURM's name for it, to ask for that type
    gpu_model: str | None = None  # for estimates
    gpu_memory_gb: float | None = Field(None, gt=0)
    network_gbit: float | None = Field(None, gt=0)  # of a node's link, for estimates
    cpus_per_node: int = Field(ge=1)
    ranks_per_node: int | None = Field(None, ge=1)
    shares: tuple[Annotated[float, Field(gt=0)], ...] = ()  # the ranks' speeds, repeated if there are more ranks
    max_ranks: int | None = Field(None, ge=1)
    memory_per_node_gb: float | None = Field(None, gt=0)
    memory_flag: Literal["mem", "mem-per-cpu", "mem-per-gpu", "none"] = "mem"

    time_limit_minutes: int = Field(1440, ge=1)
    warning_s: int = Field(180, ge=1, le=65535)
    requeue: bool = True
    max_queued_jobs: int | None = Field(None, ge=1)
    max_array_size: int = Field(1000, ge=1)
    max_running_per_array: int | None = Field(None, ge=1)

    setup: tuple[str, ...] = ()
    python: tuple[str, ...] = ()  # the command and its arguments; by default, the submitting interpreter
    data: dict[str, Path] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.gpus_per_node and self.slots_per_node > self.gpus_per_node:
            raise ValueError(f"ranks_per_node must be at most gpus_per_node = {self.gpus_per_node}")
        if self.slots_per_node > self.cpus_per_node:
            raise ValueError(f"cpus_per_node must be at least {self.slots_per_node}, one for each rank")
        if not self.gpus_per_node and (self.require_infiniband or self.memory_flag == "mem-per-gpu"):
            raise ValueError('require_infiniband and memory_flag = "mem-per-gpu" need gpus_per_node above 0')
        if self.runs_per_gpu > 1 and (self.scheduler != "local" or not self.gpus_per_node):
            raise ValueError('runs_per_gpu needs scheduler = "local" and gpus_per_node above 0')
        if not self.requeue and self.max_queued_jobs == 1:
            raise ValueError("max_queued_jobs must be at least 2 with requeue = false: each job has a successor")
        for section in ("sbatch", "environment", "data"):
            # In TOML, every line below a [section] is part of it.
            if misplaced := set(getattr(self, section)) & set(type(self).model_fields):
                raise ValueError(f"{min(misplaced)!r} belongs at the top, above [{section}]")
        for flag in self.sbatch:
            if flag.replace("_", "-") in OWN_FLAGS:
                raise ValueError(f"sbatch.{flag}: largebatch sets this flag from the other fields; remove it")
        return self

    @property
    def site(self) -> Site:
        return Site(**self.model_dump(include=set(Site.model_fields)))

    @property
    def is_local_cpu(self) -> bool:
        return self.scheduler == "local" and not self.gpus_per_node

    @property
    def slots_per_node(self) -> int:
        return self.ranks_per_node or self.gpus_per_node or 1

    @property
    def rank_limit(self) -> int:
        """The most ranks that one run may take: one node's, unless the profile allows more."""
        limit = self.max_ranks or self.slots_per_node
        return min(limit, self.slots_per_node) if self.scheduler == "local" else limit


def load_profile(path: Path) -> Profile:
    profile = Profile.parse(read_toml(path), path)

    def absolute(given: Path) -> Path:
        return (path.parent / Path(os.path.expandvars(given)).expanduser()).resolve()

    return _with_environment(profile).replace(
        data={name: absolute(pack) for name, pack in profile.data.items()},
        checkpoint_folder=profile.checkpoint_folder and absolute(profile.checkpoint_folder),
    )


def _with_environment(profile: Profile) -> Profile:
    named = named_in_environment()
    return profile if named is None else profile.replace(fast_paths=named)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def this_machine() -> Profile:
    """The profile of a run that names no cluster."""
    names, cores = [], usable_cores()
    if shutil.which("nvidia-smi"):
        listing = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True)
        names = re.findall(r"^GPU \d+: ([^(\n]*)", listing.stdout, re.MULTILINE)
    gpus = len(names)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = min(gpus, sum(name not in ("", "-1") for name in visible.split(",")))
    model = names[0].strip() if gpus else None
    profile = Profile(scheduler="local", gpus_per_node=min(gpus, cores), gpu_model=model, cpus_per_node=cores)
    return _with_environment(profile)
