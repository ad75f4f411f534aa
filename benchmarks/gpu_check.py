"""The correctness tests on CUDA and NCCL, then the training benchmark, within ten minutes on one GPU."""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path

import torch
from training import benchmark, summary

from largebatch.files import write_json

TESTS_LIMIT_S = 200
TOTAL_LIMIT_S = 530  # leaves a minute for making the images


def run_tests() -> str:
    tests = Path(__file__).parents[1] / "tests" / "test_cuda.py"
    try:
        done = subprocess.run([sys.executable, "-m", "pytest", "-q", "-rs", "-m", "gpu", tests], timeout=TESTS_LIMIT_S)
    except subprocess.TimeoutExpired:
        return "timed out"
    return "failed" if done.returncode else "passed"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with JPEGs below it; by default, synthetic ones")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the figures")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none here")
    started = time.monotonic()
    tests = run_tests()
    figures = benchmark(arguments.images, TOTAL_LIMIT_S - (time.monotonic() - started))
    figures |= {"tests": tests, "cuda": torch.version.cuda, "nccl": str(torch.cuda.nccl.version())}
    path = arguments.output / f"{re.sub(r'[^a-z0-9]+', '-', torch.cuda.get_device_name().lower())}.json"
    write_json(path, figures)
    print(f"{summary(figures)}\nTests: {tests}. Wrote {path}")
    sys.exit(tests != "passed" or not figures["images_per_s"]["largebatch"])
