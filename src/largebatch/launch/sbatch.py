"""The text of a job script, and its submission, through submitit."""

import math
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import submitit
from submitit.core.utils import FailedJobError

from largebatch.errors import UserError
from largebatch.launch import code
from largebatch.launch.batch import Batch
from largebatch.placement import Placement
from largebatch.profile import Profile
from largebatch.store import Store


class Script(submitit.SlurmExecutor):
    """A job that runs our own commands. Submitit's pickled callables can neither resume nor stop safely."""

    def __init__(self, folder: Path, commands: list[str], parameters: dict[str, Any]) -> None:
        if unsafe := [character for character in "%\\\n\r" if character in str(folder)]:
            raise UserError(f"SLURM cannot write below {str(folder)!r}, which has {unsafe[0]!r} in its path")
        super().__init__(folder)
        self.commands = "\n".join(commands)
        self.update_parameters(use_srun=False, stderr_to_stdout=True, wckey=None, **parameters)

    @classmethod
    def affinity(cls) -> int:
        return 2  # a script can be written where there is no SLURM

    @property
    def text(self) -> str:
        return self._make_submission_file_text(self.commands, "")

    def send(self) -> str:
        """Returns the job's id. An allocation from which it is sent passes none of its settings on."""
        self.folder.mkdir(parents=True, exist_ok=True)
        configuration = {
            name: value for name, value in os.environ.items() if name in ("SLURM_CONF", "SLURM_CONF_SERVER")
        }
        with submitit.helpers.clean_env(extra_names=("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")):
            os.environ.update(configuration)
            try:
                return str(self._submit_command(self.commands).job_id)
            except FailedJobError as error:
                raise UserError(f"sbatch refused the job: {error}") from None


def resources(profile: Profile, placement: Placement) -> dict[str, Any]:
    """Submitit's parameters for a job of this shape at this site."""
    per_node = placement.ranks_per_node
    flags: dict[str, Any] = {"ntasks": placement.ranks, **profile.sbatch}
    if profile.gpus_per_node and profile.gpu_flag != "none":
        count = 1 if profile.gpu_flag == "gpus-per-task" else per_node
        request = f"{profile.gpu_type}:{count}" if profile.gpu_type else str(count)
        if profile.gpu_flag == "gres":  # the site may ask for other resources by the same flag
            request = ",".join([f"gpu:{request}", *([flags["gres"]] if "gres" in flags else [])])
        flags[profile.gpu_flag] = request
    if profile.memory_per_node_gb and profile.memory_flag != "none":
        per_rank = profile.memory_per_node_gb * 1024 / profile.slots_per_node
        share = {"mem": per_node, "mem-per-gpu": 1, "mem-per-cpu": 1 / placement.cores_per_rank}[profile.memory_flag]
        flags[profile.memory_flag] = f"{math.floor(per_rank * share)}M"
    return {
        **profile.model_dump(include={"partition", "account", "qos", "constraint"}),
        "nodes": placement.nodes,
        "ntasks_per_node": per_node,
        "cpus_per_task": placement.cores_per_rank,
        "time": profile.time_limit_minutes,
        # SLURM may send it up to a minute early, and a short job needs most of its time to train.
        "signal_delay_s": min(profile.warning_s, profile.time_limit_minutes * 60 // 6),
        "setup": list(profile.setup) or None,
        "additional_parameters": {name: value for name, value in flags.items() if value is not False},
    }


def srun_flags(profile: Profile, placement: Placement) -> list[str]:
    # Where cgroups confine devices, NCCL cannot reach a peer's GPU if each task is bound to its own.
    unbound = ["--gpu-bind=none"] if profile.gpus_per_node and profile.gpu_flag == "gpus-per-task" else []
    return ["--kill-on-bad-exit=1", f"--cpus-per-task={placement.cores_per_rank}", "--export=ALL", *unbound]


def enter_command(profile: Profile, store: Store) -> list[str]:
    """Followed by a module's name, it runs that module of the frozen code."""
    return [*(profile.python or [sys.executable]), "-u", str(code.frozen_folder(store) / "enter.py")]


def script_for(batch: Batch, profile: Profile, after_jobs: Sequence[str] = ()) -> Script:
    if batch.timed:
        profile = profile.replace(sbatch={"exclusive": True, **profile.sbatch})
    parameters = resources(profile, batch.placement)
    parameters["job_name"] = batch.name
    flags = parameters["additional_parameters"]
    flags["requeue" if profile.requeue else "no-requeue"] = True
    flags["output"] = str(batch.folder / "%j.log")
    if len(batch.lanes) > 1:
        limit = f"%{profile.max_running_per_array}" if profile.max_running_per_array else ""
        flags |= {"array": f"0-{len(batch.lanes) - 1}{limit}", "output": str(batch.folder / "%A_%a.log")}
    if after_jobs:
        flags |= {"dependency": ":".join(["afterany", *after_jobs])}
    commands = [
        f"enter=({shlex.join(enter_command(profile, batch.store))})",
        f"batch={shlex.quote(str(batch.folder))}",
        f"in_array={'yes' if len(batch.lanes) > 1 else ''}",
        f"srun_flags=({shlex.join(srun_flags(profile, batch.placement))})",
        f"resume_by={'requeue' if profile.requeue else 'successor'}",
        f"source {shlex.quote(str(code.frozen_folder(batch.store) / 'largebatch' / 'launch' / 'job.sh'))}",
    ]
    return Script(batch.folder, commands, parameters)
