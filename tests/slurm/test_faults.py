"""Each fault, on a real scheduler, ends with the weights of an unbroken run or with its true cause."""

import os
import re
import shutil
import signal
import time

import pytest
from site_support import attempts, cluster, queue, rank_process, slurm
from support import assert_same_run, wait_until

from largebatch.files import write_text
from largebatch.launch.watchdog import log_path

pytestmark = pytest.mark.slurm


def assert_resumed(grid, unbroken, first_outcome):
    (run,) = grid.wait()
    assert_same_run(run, unbroken)
    first, second, *_ = attempts(run)
    assert first["outcome"] == first_outcome and len(first["hosts"]) == 2 and first["loader_workers"] == 1
    assert second["first_step"] > 0
    if first_outcome == "stopped":  # no finished step was lost
        assert second["first_step"] == first["last_step"]
    return run


def test_time_limit(grid, unbroken):
    grid.site(time_limit_minutes=2, environment={"PASS_SLEEP_S": "4"}).start()
    wait_until(lambda: grid.run.last_attempt()["outcome"] != "running", 300, 1)
    for task in grid.results.glob(f"launch/*/{grid.run.id}.json"):  # the rest need not be slow
        faster = task.read_text().replace('"PASS_SLEEP_S": "4"', '"PASS_SLEEP_S": "0"')
        write_text(task, faster)  # atomically, since the job is reading it
    assert_resumed(grid, unbroken, "stopped")


@pytest.mark.parametrize(("grace_s", "mode"), [(0, "CANCEL"), (20, "REQUEUE"), (0, "REQUEUE")])
def test_preemption(grid, unbroken, grace_s, mode):
    slurm("scontrol", "update", "PartitionName=low", f"GraceTime={grace_s}", f"PreemptMode={mode}")
    if mode == "CANCEL":
        assert "requeue = false" in grid.site(partition="low").submit(ok=False)
    grid.site(partition="low", requeue=mode == "REQUEUE").start()
    slurm("sbatch", "--partition=high", "--nodes=4", "--exclusive", "--output=/dev/null", "--wrap=sleep 2")
    assert_resumed(grid, unbroken, "stopped")


def test_requeue(grid, unbroken):
    slurm("scontrol", "requeue", grid.start())
    assert_resumed(grid, unbroken, "stopped")
    assert grid.status()[0]["restarts"] == 1


@pytest.mark.parametrize(("requeue", "rank"), [(True, 1), (False, 0)])
def test_node_crash(grid, unbroken, requeue, rank):
    grid.site(requeue=requeue).start("--checkpoint-steps", 2)
    node = grid.run.last_attempt()["hosts"][rank]
    cluster("crash", node)
    try:
        wait_until(lambda: grid.run.result(), 600, 1)
    finally:
        cluster("boot", node)
    (run,) = grid.wait()
    assert_same_run(run, unbroken)
    assert node not in attempts(run)[-1]["hosts"] and attempts(run)[-1]["first_step"] > 0


def test_a_node_that_reboots_while_the_ranks_start(grid, unbroken):
    """It is back before SLURM misses it, so the job must notice by itself."""
    grid.site(stall_timeout_s=10, environment={}).submit()
    wait_until(lambda: rank_process(grid.run, 1))
    (node,) = re.findall(r"rank 1 of 2 on (\w+)", wait_until(lambda: log_path(grid.run, 1).read_text()))
    cluster("crash", node)
    cluster("boot", node)
    assert_same_run(*grid.wait(), unbroken)


def test_a_killed_rank(grid, unbroken):
    grid.start("--checkpoint-steps", 2)
    os.kill(rank_process(grid.run, 0), signal.SIGKILL)
    assert_resumed(grid, unbroken, "killed")


def test_a_killed_rank_is_the_cause_that_is_shown(grid):
    grid.site(max_retries=0).start()
    os.kill(rank_process(grid.run, 1), signal.SIGKILL)
    grid.wait()
    (status,) = grid.status()
    assert status["state"] == "failed" and status["reason"].startswith("rank 1 on n")
    assert "SIGKILL" in status["reason"]


def test_a_frozen_rank_is_named_and_the_run_resumes_on_other_ranks(grid, unbroken):
    grid.site(max_retries=0, stall_timeout_s=10).start()
    os.kill(rank_process(grid.run, 1), signal.SIGSTOP)
    grid.wait()
    assert grid.status()[0]["reason"].startswith("rank 1 on n") and "frozen" in grid.status()[0]["reason"]
    output = grid.command("logs")
    assert output.index("rank-1.log") < output.index("rank-0.log")
    grid.site(max_ranks=3, environment={}).submit()
    assert_same_run(*grid.wait(), unbroken)
    assert attempts(grid.run)[-1]["ranks"] == 3


def test_a_rank_that_raises_before_rendezvous_is_retried_and_then_named(grid):
    (grid.folder / "sitecustomize.py").write_text(
        "import os, sys\nif os.environ.get('SLURM_PROCID') == '1': sys.modules['torch'] = None\n"
    )
    grid.site(max_retries=1, setup=[f"export PYTHONPATH={grid.folder}"])
    output = grid.command("train", "--loader-workers", 1, ok=False)
    assert "rank 1 on n" in output and "ModuleNotFoundError" in output and "after 2 starts" in output
    grid.wait()


def test_a_job_whose_python_is_missing_says_so_even_after_a_pause(grid):
    assert "paused" in grid.site(max_ranks=1).command("train", "--stop-after", 1)
    assert "No such file" in grid.site(python=["/no/python"]).command("train", ok=False)


@pytest.mark.parametrize("requeue", [True, False])
def test_cancelling_saves_and_touches_no_other_job(grid, requeue):
    other = slurm("sbatch", "--parsable", "--output=/dev/null", "--wrap=sleep 600")
    grid.site(requeue=requeue).start()
    grid.command("cancel")
    wait_until(lambda: queue() == [other], 60, 1)
    slurm("scancel", other)
    grid.wait()
    assert grid.status()[0]["state"] == "stopped"
    assert grid.run.saved_step() == grid.run.last_attempt()["last_step"] > 0


def test_a_stale_lock_a_slow_disk_and_a_controller_that_drops_requests(grid, unbroken):
    """Every other call of scontrol and squeue fails, and one checkpoint takes 12 s to save."""
    for name in ("scontrol", "squeue"):
        real, toggle = shutil.which(name), grid.folder / f"{name}.failed"
        (grid.folder / name).write_text(
            f'#!/bin/sh\nrm {toggle} 2>/dev/null || {{ touch {toggle}; exit 1; }}\n{real} "$@"\n'
        )
        (grid.folder / name).chmod(0o755)
    (grid.folder / "sitecustomize.py").write_text(
        "import os, time\nreal = os.fsync\n"
        "is_slow = lambda fd: 'checkpoint-000000010' in os.readlink(f'/proc/self/fd/{fd}')\n"
        "os.fsync = lambda fd: (time.sleep(12 * is_slow(fd)), real(fd))\n"
    )
    setup = [f"export PATH={grid.folder}:$PATH PYTHONPATH={grid.folder}:$PYTHONPATH"]
    grid.site(setup=setup, stall_timeout_s=8, max_retries=0, sbatch={"hold": True}).submit("--checkpoint-steps", 10)
    with grid.run.writing():
        slurm("scontrol", "release", *queue())
        wait_until(lambda: rank_process(grid.run, 0))
        time.sleep(12)
    wait_until(lambda: grid.run.saved_step() == 10, 300)
    slurm("scancel", "--signal=USR2", *queue())
    assert_resumed(grid, unbroken, "stopped")


def test_scancel_ends_a_chain_too(grid):
    slurm("scancel", grid.site(requeue=False).start())
    grid.wait()
    assert [attempt["outcome"] for attempt in attempts(grid.run)] == ["stopped"]
