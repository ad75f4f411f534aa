"""The tests of CUDA, NCCL and the opt-in paths, then their speed, within ten minutes on one GPU."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from race import Rules
from training import OURS, machine, measure, ours_failed

from largebatch.files import write_json

# A process for each, since a faulty kernel spoils all that follow it.
TESTS = {"default paths": "gpu/test_cuda.py", "triton": "test_triton.py", "cuda-graphs": "test_graphs.py"}
TESTS_LIMIT_S = 200
ROW_LIMITS_S = {"cifar-128": 380, "resnet-50": 570}  # from the start. `make bench` has every peer, and no limit.


def run_tests(deadline: float) -> dict[str, str]:
    pytest = [sys.executable, "-m", "pytest", "-q", "-rs", "-m", "gpu"]
    started = {
        name: subprocess.Popen([*pytest, Path(__file__).parents[1] / "tests" / file]) for name, file in TESTS.items()
    }
    outcomes = {}
    for name, process in started.items():
        try:
            outcomes[name] = "failed" if process.wait(max(0, deadline - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            process.kill()
            outcomes[name] = "timed out"
    return outcomes


def wanted(contender: str) -> bool:
    return contender.startswith(OURS) or contender in ("plain loop", "tuned loop, accumulating, graphed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with JPEGs below it; by default, synthetic ones")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none here")
    start = time.monotonic()
    tests = run_tests(start + TESTS_LIMIT_S)
    rows = {
        row: measure(row, arguments.images, Rules(2, 2.0, deadline=start + limit_s), wanted)
        for row, limit_s in ROW_LIMITS_S.items()
    }
    path = arguments.output / f"{re.sub(r'[^a-z0-9]+', '-', torch.cuda.get_device_name().lower())}.json"
    write_json(
        path, machine() | rows | {"tests": tests, "cuda": torch.version.cuda, "nccl": str(torch.cuda.nccl.version())}
    )
    print(f"Tests: {', '.join(f'{name} {outcome}' for name, outcome in tests.items())}. Wrote {path}")
    sys.exit(set(tests.values()) != {"passed"} or any(map(ours_failed, rows.values())))
