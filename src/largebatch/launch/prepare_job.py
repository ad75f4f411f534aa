"""`largebatch prepare` as a SLURM job, on CPUs."""

import hashlib
import shlex
from pathlib import Path

from largebatch.launch import code, slurm
from largebatch.launch.sbatch import Script, enter_command, resources
from largebatch.placement import Placement
from largebatch.profile import Profile
from largebatch.store import Store

MAX_CORES = 16  # beyond these, the one thread that writes is the limit


def prepare_script(profile: Profile, store: Store, pack: Path, arguments: list[str]) -> Script:
    """A job that runs `largebatch prepare ARGUMENTS`, with its cores' share of a node's memory."""
    cores = min(profile.cpus_per_node, MAX_CORES)
    without_gpus = profile.replace(
        gpus_per_node=0,
        require_infiniband=False,
        ranks_per_node=profile.cpus_per_node // cores,
        memory_flag="mem" if profile.memory_flag == "mem-per-gpu" else profile.memory_flag,
    )
    name = f"prepare-{hashlib.sha256(bytes(pack.resolve())).hexdigest()[:10]}"
    folder = store.launch_folder / name
    parameters = resources(without_gpus, Placement(cores_per_rank=cores))
    parameters["job_name"] = name
    parameters["additional_parameters"] |= {
        "requeue" if profile.requeue else "no-requeue": True,
        "dependency": "singleton",  # a repeated submission waits for this one, and then does what is left
        "output": str(folder / "%j.log"),
    }
    command = [*enter_command(profile, store), "largebatch", "prepare", *arguments]
    return Script(folder, [shlex.join(command)], parameters)


def submit_prepare(profile: Profile, store: Store, pack: Path, arguments: list[str]) -> tuple[str, Path]:
    """Returns the job's id and its log."""
    slurm.call("sbatch", "--version")  # says so if there is no SLURM here
    script = prepare_script(profile, store, pack, arguments)
    code.freeze(store)
    job = script.send()
    return job, script.folder / f"{job}.log"
