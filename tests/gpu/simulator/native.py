"""Builds native.cpp, once for each version of it and of torch, and loads it."""

import ctypes
import fcntl
import hashlib
import shutil
import subprocess
from pathlib import Path

import torch

SOURCE = Path(__file__).with_suffix(".cpp")
BUILDS = SOURCE.parents[3] / "build" / "simulator"


def build():
    if not (torch.backends.cuda.is_built() and shutil.which("g++")):
        raise ImportError("the simulated GPU needs g++ and a CUDA build of torch, such as the locked one")
    path = BUILDS / f"{torch.__version__}-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.so"
    BUILDS.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            home, partial = Path(torch.__file__).parent, path.with_suffix(".partial")
            options = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
            subprocess.run(["g++", *options, SOURCE, "-o", partial, "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(path)
    return path


library = ctypes.PyDLL(str(build()))
on_host = torch.ops.simulator.on_host.default._op
on_device = torch.ops.simulator.on_device.default._op
follow = torch.ops.simulator.follow.default._op
mark_as_number = torch.ops.simulator.mark_as_number.default._op
