"""The GPU tests, the races against the fastest peers, and a trial of the fast paths, within ten minutes on one GPU.

The file of figures is written again after every result, so a check that is cut short loses nothing.
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from experiments import EXPERIMENTS, device, our_task, sized
from race import Contender, Rules, race_as_ready
from rows import NO_GHOST, OUR_VARIANTS, OURS, Row
from training import machine

from largebatch.files import write_json
from largebatch.profile import usable_cores
from largebatch.pulse import Stopped
from largebatch.trial.isolation import CandidateFailed
from largebatch.trial.run import try_fast_paths

ROOT = Path(__file__).parents[1]
# A process for each, since a faulty kernel spoils all that follow it.
TESTS = {"stock path": "gpu/test_cuda.py", "triton": "test_triton.py", "cuda-graphs": "gpu/test_graphs.py"}
TESTS_LIMIT_S, RACE_LIMIT_S, LIMIT_S = 270, 400, 570  # from the start
GRAPHED_PEER = "tuned loop, accumulating, graphed"
# In the order in which they start: each row's fastest peer and largebatch, then the rest. `make bench` has all.
ENTRIES = [
    *(("resnet-50", name) for name in (GRAPHED_PEER, OURS)),
    *((row, name) for row in ("alexnet", "cifar-128", "cifar-4096", "resnet-50-32") for name in (GRAPHED_PEER, OURS)),
    *(("resnet-50", name) for name in ("tuned loop, chunked, compiled", "plain loop", *OUR_VARIANTS, NO_GHOST)),
]


class Tests:
    """They run while the contenders warm up."""

    def __init__(self, deadline: float) -> None:
        pytest = [sys.executable, "-m", "pytest", "-q", "-rs", "--tb=short", "--show-capture=no", "-m", "gpu"]
        if importlib.util.find_spec("xdist") and usable_cores() >= 12:
            pytest += ["-n", "2"]
        self.deadline = deadline
        self.processes = {
            name: subprocess.Popen([*pytest, ROOT / "tests" / file], process_group=0) for name, file in TESTS.items()
        }

    def outcomes(self) -> dict[str, str]:
        names = {None: "running", 0: "passed", -signal.SIGKILL: "timed out"}
        if time.monotonic() > self.deadline:
            self.close()
        return {name: names.get(process.poll(), "failed") for name, process in self.processes.items()}

    def close(self) -> None:
        for process in self.processes.values():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _has_room(contenders: list[Contender]) -> bool:
    """The estimates are generous, which leaves enough for the tests."""
    memory = torch.cuda.get_device_properties(device()).total_memory
    return len(contenders) <= usable_cores() and sum(contender.gpu_bytes for contender in contenders) <= memory


class Check:
    def __init__(self, output: Path, tiny: bool) -> None:
        start, self.tiny = time.monotonic(), tiny
        patience = 4 if tiny else 1  # a simulated GPU is slow
        self.deadline, self.tests = start + patience * LIMIT_S, Tests(start + patience * TESTS_LIMIT_S)
        self.race_deadline = start + patience * RACE_LIMIT_S
        self.trial_failed = False
        self.path = output / f"{re.sub(r'[^a-z0-9]+', '-', torch.cuda.get_device_name().lower()).strip('-')}.json"
        self.rows: dict[str, Row] = {}
        self.trial: dict[str, Any] = {"outcome": "not reached"}

    def write(self) -> None:
        libraries = {"cuda": torch.version.cuda, "nccl": str(torch.cuda.nccl.version())}
        rows = {name: row.figures() for name, row in self.rows.items()}
        write_json(self.path, machine() | libraries | {"tests": self.tests.outcomes(), "trial": self.trial} | rows)

    def race(self, photos: Path | None, folder: Path) -> None:
        for name in dict(ENTRIES):
            self.rows[name] = Row(sized(EXPERIMENTS[name], self.tiny), photos, folder / name)
        self.write()
        contenders = {(row, name): self.rows[row].contenders()[name] for row, name in ENTRIES}
        rules = Rules(1, 0.1, 0.1) if self.tiny else Rules(2, 1.0, 3.0)
        rules = replace(rules, deadline=self.race_deadline)
        for (row, name), rates in race_as_ready(contenders, rules, _has_room, self._may_time):
            self.rows[row].add(name, rates)
            print(f"{row}:{self.rows[row].line(name)}", flush=True)
            self.write()

    def _may_time(self, entry: tuple[str, str]) -> bool:
        """Nothing beside the tests, and largebatch only after a peer, without which its figure says little."""
        row, name = entry
        after_a_peer = not name.startswith(OURS) or GRAPHED_PEER in self.rows[row].images_per_s
        return after_a_peer and "running" not in self.tests.outcomes().values()

    def run_trial(self) -> None:
        """As a ResNet-50 run would. The race has left its compilations in the cache."""

        def tick() -> None:
            if time.monotonic() > self.deadline:
                raise Stopped

        row = self.rows["resnet-50"]
        try:
            trial = try_fast_paths(our_task(row.experiment.spec, row.data.pack, row.folder / "run"), device(), tick)
        except Stopped:
            self.trial = {"outcome": "ran out of time"}
        except CandidateFailed as failure:
            self.trial, self.trial_failed = {"outcome": f"the stock path {failure}"}, True
        else:
            self.trial_failed = any(verdict.outcome not in ("kept", "slower") for verdict in trial.verdicts)
            self.trial = {"outcome": "; ".join(f"{each.outcome}: {each}" for each in trial.verdicts), **asdict(trial)}

    def passed(self) -> bool:
        """A row that there was no time for is no failure. One in which largebatch crashed is."""
        ours = [row.images_per_s[OURS] for row in self.rows.values() if OURS in row.images_per_s]
        timed = bool(ours) and all(all(rates.values()) for rates in ours)
        return timed and not self.trial_failed and set(self.tests.outcomes().values()) == {"passed"}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="a folder with JPEGs below it; by default, synthetic ones")
    parser.add_argument("--output", type=Path, required=True, help="the folder for the figures")
    parser.add_argument("--tiny", action="store_true", help="rehearse, at sizes whose figures mean nothing")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"gpu-check needs a GPU, and torch {torch.__version__} finds none here")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # for each of the contenders that compile at once
    check = Check(arguments.output, arguments.tiny)
    with tempfile.TemporaryDirectory() as scratch, closing(check.tests):
        check.race(arguments.images, Path(scratch))
        check.run_trial()
    check.write()
    for row in check.rows.values():
        print("\n".join(row.figures()["lines"]))
    print(f"Trial: {check.trial['outcome']}")
    print(f"Tests: {', '.join(f'{name} {outcome}' for name, outcome in check.tests.outcomes().items())}")
    print(f"Wrote {check.path}")
    sys.exit(not check.passed())
