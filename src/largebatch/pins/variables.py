"""The environment variables that a user's model reads. Only digests of their values are kept."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cache

UNSET = "unset"
HASH_ROUNDS = 200_000
# They say where and how a process runs, and differ between a login node and a job.
OF_THE_SITE = re.compile(
    r"(SLURMD?|SBATCH|SRUN|SUBMITIT|PMIX?|OMPI|MPI|CUDA|CUDNN|CUBLAS|NVIDIA|ROCR|HIP|NCCL|GLOO|UCX|TORCH|PYTORCH"
    r"|TORCHELASTIC|TORCHINDUCTOR|TRITON|OMP|MKL|KMP|OPENBLAS|LD|LC|XDG|SSH|CONDA|LMOD|APPTAINER|SINGULARITY|ENROOT"
    r"|LARGEBATCH)_\w+|PYTHON\w*|((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(HTTPS?|NO|ALL)_PROXY"
    r"|HOME|TMPDIR|TMP|TEMP|PATH|PWD|OLDPWD|USER|USERNAME|LOGNAME|HOST|HOSTNAME|SHELL|SHLVL|TERM|COLUMNS|LINES|LANG|TZ"
    r"|DISPLAY|ENVIRONMENT|VIRTUAL_ENV|GLIBC_TUNABLES|GPU_DEVICE_ORDINAL|HF_HOME|HF_HUB_\w+|_",
    re.IGNORECASE,
)
CREDENTIAL = re.compile(
    r"(\w+_)?(PASSWORD|PASSWD|SECRET|CREDENTIALS|(API|ACCESS|SECRET)_?KEY(_ID)?"
    r"|(HF|HUB|API|AUTH|ACCESS|SESSION|GITHUB)_TOKEN)",
    re.IGNORECASE,
)


def is_setting(name: str) -> bool:
    return not (OF_THE_SITE.fullmatch(name) or CREDENTIAL.fullmatch(name))


def value_digest(name: str, environment: Mapping[str, str] = os.environ) -> str:
    return _slow_digest(name, environment[name]) if name in environment else UNSET


@cache
def _slow_digest(name: str, value: str) -> str:
    """git takes the pin, so guessing a value must be costly."""
    return hashlib.pbkdf2_hmac("sha256", os.fsencode(value), os.fsencode(name), HASH_ROUNDS, dklen=6).hex()


def entry_of(name: str) -> str:
    """What a pin calls the variable."""
    return f"${name}"
