"""Throw random faults at a grid on the test cluster. Every run must end as its unbroken twin does.

make soak        or: tests/slurm/with-cluster.sh python tests/slurm/soak.py [FAULTS] [SEED]
"""

import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

sys.path.insert(0, str(Path(__file__).parents[1]))

from site_support import Grid, cluster, queue, rank_process, slow_run_file, slurm
from support import assert_same_run, cli, runs_in, wait_until

from largebatch.store import read_rows

RUNS = 3
EPOCHS = 12  # of 32 steps


def signal_rank(number):
    def strike(run, chance):
        if pid := rank_process(run, chance.randrange(2)):
            os.kill(pid, number)

    return strike


def crash_node(run, chance):
    node = chance.choice(run.last_attempt()["hosts"])
    cluster("crash", node)
    cluster("boot", node)


def preempt(run, chance):
    node = chance.choice(run.last_attempt()["hosts"])
    slurm("sbatch", "--partition=high", f"--nodelist={node}", "--exclusive", "--output=/dev/null", "--wrap=true")


def cut_checkpoint(run, chance):
    """A torn newest checkpoint, and a kill that makes the run need it."""
    if pid := rank_process(run, 0):
        os.kill(pid, signal.SIGKILL)
        for path in run.checkpoints()[-1:]:
            os.truncate(path, chance.randrange(path.stat().st_size))


FAULTS = {
    "kill a rank": signal_rank(signal.SIGKILL),
    "freeze a rank": signal_rank(signal.SIGSTOP),
    "warn one rank": signal_rank(signal.SIGTERM),
    "warn of the time limit": lambda run, chance: slurm("scancel", "--signal=USR2", run.last_attempt()["job_id"]),
    "requeue": lambda run, chance: slurm("scontrol", "requeue", run.last_attempt()["job_id"]),
    "preempt": preempt,
    "crash a node": crash_node,
    "cut a checkpoint": cut_checkpoint,
}


def soak(folder, count, chance):
    changes = {"data": "fashion-sample", "augmentation": "resized-crop", "train_images": 1280, "val_images": 100}
    files = [slow_run_file(folder, None, f"seed{seed}", seed=seed, epochs=EPOCHS, **changes) for seed in range(RUNS)]
    cli("submit", *files, "--results", folder / "unbroken")
    grid = Grid(files, folder).site(partition="low", stall_timeout_s=15, environment={"PASS_SLEEP_S": "0.2"})
    grid.submit("--checkpoint-steps", 2)
    thrown, struck = Counter(), {}

    def targets():
        """Runs in an attempt that no fault has hit yet, some steps into it."""
        assert queue(), f"the grid ended after {thrown.total()} faults:\n{grid.command('status')}"
        found = []
        for run in runs_in(grid.results):
            attempt = run.last_attempt()
            if attempt and attempt["outcome"] == "running" and struck.get(run) != len(run.attempt_paths()):
                found += [run] * (run.saved_step() >= attempt["first_step"] + 4 and run.has_writer())
        return found

    while thrown.total() < count:
        run, name = chance.choice(wait_until(targets, 600, 0.3)), chance.choice(list(FAULTS))
        time.sleep(chance.uniform(0, 0.4))
        struck[run] = len(run.attempt_paths())
        with suppress(ProcessLookupError, FileNotFoundError, CalledProcessError):  # an earlier fault got there first
            FAULTS[name](run, chance)
            thrown[name] += 1
            print(f"{thrown.total():3} {run.id} at step {run.saved_step()}: {name}", flush=True)
    for run, twin in zip(grid.wait(), runs_in(folder / "unbroken"), strict=True):
        assert_same_run(run, twin)
        print(f"{run.id}: unbroken weights, {len(read_rows(run.steps_csv))} rows, {len(run.attempt_paths())} attempts")
    print(dict(thrown))


if __name__ == "__main__":
    workspace = Path(tempfile.mkdtemp(prefix="largebatch-soak."))
    print(f"Working in {workspace}, which stays if the soak fails")
    soak(workspace, int(sys.argv[1]) if sys.argv[1:] else 50, random.Random(int(sys.argv[2]) if sys.argv[2:] else 0))
    shutil.rmtree(workspace)
