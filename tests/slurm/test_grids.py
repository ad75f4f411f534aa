"""Submitting grids to a real scheduler."""

import csv
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from site_support import Grid, attempts, queue, slow_run_file, slurm
from support import CLI, ROOT, assert_same_run, cli, only_run, run_file, runs_in, wait_until, write_toml

from largebatch.store import read_rows

pytestmark = pytest.mark.slurm
TEST_SITE = ROOT / "jobs" / "clusters" / "test.toml"


def test_four_ranks_on_two_nodes_are_the_local_run(tmp_path, photo_pack, unbroken):
    results = tmp_path / 'it\'s a "$(name)" `here`'
    cli("train", slow_run_file(tmp_path, photo_pack), "--ranks", 4, "--cluster", TEST_SITE, "--results", results)
    run = only_run(results)
    assert_same_run(run, unbroken)
    assert (run.last_attempt()["ranks"], len(run.last_attempt()["hosts"])) == (4, 2)


def test_a_table_through_make(tmp_path):
    variables = ["TABLE=demo", "SCALE=smoke", "ONLY=batch 64", f"CLUSTER={TEST_SITE}", f"RESULTS={tmp_path}"]
    subprocess.run(
        ["make", "-o", "install", "reproduce-table", f"ENVIRONMENT={sys.prefix}", *variables], cwd=ROOT, check=True
    )
    with (tmp_path / "tables" / "demo-smoke.csv").open() as file:
        assert {row["state"] for row in csv.DictReader(file) if row["row"] == "batch 64"} == {"finished"}


def test_two_jobs_share_nodes_and_run_the_code_that_was_submitted(tmp_path, photo_pack, unbroken):
    files = [slow_run_file(tmp_path, photo_pack, f"seed{seed}", seed=seed) for seed in (0, 1)]
    grid = Grid(files, tmp_path).site(sbatch={"nodelist": "n1,n2", "hold": True})
    with ThreadPoolExecutor() as shells:
        outputs = list(shells.map(lambda _: grid.submit(env=os.environ | {"MASTER_PORT": "29500"}), range(2)))
    assert sorted(output.split()[1] for output in outputs) == ["0", "2"]
    assert [(run["state"], run["reason"]) for run in grid.status()] == [("queued", "JobHeldUser")] * 2
    (tmp_path / "user_models.py").write_text("raise RuntimeError('edited')")
    slurm("scontrol", "release", ",".join(queue()))
    runs = grid.wait()
    assert all(run.result()["state"] == "finished" and attempts(run)[0]["hosts"] == ["n1", "n2"] for run in runs)
    assert max(attempts(run)[0]["started"] for run in runs) < min(attempts(run)[0]["ended"] for run in runs)
    assert_same_run(next(run for run in runs if run.id == unbroken.id), unbroken)


def test_a_crash_after_sbatch_adds_nothing_twice(tmp_path, photo_pack):
    files = [run_file(tmp_path / f"{seed}.toml", photo_pack, seed=seed) for seed in range(4)]
    grid = Grid(files, tmp_path).site(sbatch={"hold": True}, max_array_size=2)
    real = slurm("sh", "-c", "command -v sbatch")
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\n{real} "$@"\nkill -KILL $PPID\n')
    (tmp_path / "sbatch").chmod(0o755)
    grid.submit(ok=False, env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert len(queue()) == 1
    assert "Queued 3 of 4" in grid.submit()
    assert len(queue()) == 4 and len(set(queue("%j"))) == 3


def test_a_full_queue_puts_several_runs_in_a_job(tmp_path, photo_pack):
    files = [run_file(tmp_path / f"{seed}.toml", photo_pack, seed=seed) for seed in range(3)]
    grid = Grid(files, tmp_path).site(max_queued_jobs=2, max_ranks=1)
    grid.submit()
    assert len(queue()) == 2
    assert [run.result()["state"] for run in grid.wait()] == ["finished"] * 3


@pytest.mark.parametrize("requeue", [True, False])
def test_a_child_of_two_waits_for_the_parent_that_is_interrupted(tmp_path, photo_pack, unbroken, requeue):
    slow_run_file(tmp_path, photo_pack, "parent")
    slow_run_file(tmp_path, photo_pack, "other", epochs=1)
    path = {"parent": "other.toml", "other_parent": "parent.toml", "measure": {"name": "interpolation", "points": 2}}
    child = write_toml(tmp_path / "child.toml", path | {"train_images": 40, "val_images": 8})
    grid = Grid([child], tmp_path).site(requeue=requeue, max_ranks=1)
    grid.submit()
    (parent,) = (run for run in runs_in(grid.results) if run.id == unbroken.id)
    wait_until(lambda: len(read_rows(parent.steps_csv)) >= 3, 300)
    slurm("scancel", "--signal=USR2", parent.last_attempt()["job_id"])
    assert [run.result()["state"] for run in grid.wait()] == ["finished"] * 3
    assert_same_run(parent, unbroken)
    first, second = attempts(parent)
    assert (first["job_id"] == second["job_id"]) == requeue


def test_submitting_from_inside_an_allocation(grid, unbroken):
    grid.site(cpus_per_node=2, memory_per_node_gb=1, environment={})
    command = [*CLI, "submit", *grid.files, "--loader-workers", 1, "--cluster", grid.folder / "site.toml"]
    slurm(
        "srun", "--ntasks=1", "--mem-per-cpu=50", "--cpu-bind=none", "--gres=gpu:1", *command, "--results", grid.results
    )
    assert_same_run(*grid.wait(), unbroken)


def test_standalone_scripts_may_be_submitted_twice(grid, unbroken):
    grid.site(memory_per_node_gb=1).command("plan", "--sbatch", grid.folder / "scripts")
    assert not queue()
    for _ in range(2):
        slurm("srun", "--mem-per-cpu=50", "bash", grid.folder / "scripts" / "submit-all.sh")
    assert grid.status()[0]["state"] in ("queued", "running")
    assert_same_run(*grid.wait(), unbroken)
    assert len(attempts(grid.run)) == 1


def test_the_example_sbatch_script_trains_inside_its_allocation_and_resumes(grid, unbroken):
    environment = [f"PATH={sys.prefix}/bin:{os.environ['PATH']}", "PASS_SLEEP_S=0.3"]
    options = [
        "--parsable",
        "--nodes=2",
        "--ntasks-per-node=1",
        "--gpus-per-node=0",
        "--cpus-per-task=1",
        "--output=/dev/null",
    ]
    script = [ROOT / "jobs" / "train.sbatch", *grid.files, "--results", grid.results]
    job = slurm("env", *environment, "sbatch", *options, *script)
    wait_until(lambda: runs_in(grid.results) and len(read_rows(grid.run.steps_csv)) >= 3, 300)
    slurm("scancel", "--signal=USR2", job)
    assert_same_run(*grid.wait(), unbroken)
    assert [(attempt["outcome"], attempt["ranks"]) for attempt in attempts(grid.run)] == [
        ("stopped", 2),
        ("finished", 2),
    ]


@pytest.mark.parametrize("gpu_flag", ["gres", "gpus-per-node", "gpus-per-task"])
def test_slurm_accepts_each_way_of_asking_for_gpus(tmp_path, photo_pack, gpu_flag):
    memory_flag = {"gres": "mem", "gpus-per-node": "mem-per-cpu", "gpus-per-task": "mem-per-gpu"}[gpu_flag]
    site = {"gpus_per_node": 4, "cpus_per_node": 8, "max_ranks": 8, "memory_per_node_gb": 4, "sbatch": {"hold": True}}
    grid = Grid([run_file(tmp_path / "run.toml", photo_pack, batch=64)], tmp_path)
    grid.site(**site, gpu_flag=gpu_flag, memory_flag=memory_flag).submit("--ranks", 8)
    described = slurm("scontrol", "show", "job", *queue())
    assert "gres/gpu=8" in described and "cpu=16" in described


def test_timings_wait_for_a_1_bit_run_that_is_requeued_and_then_for_each_other(tmp_path, photo_pack):
    run = slow_run_file(tmp_path, photo_pack, batch=32, epochs=4, sync={"name": "1-bit", "workers": 2})
    cli("train", run, "--results", tmp_path / "local")
    short = {"warmup_steps": 1, "steps": 2, "rounds": 1}
    timings = [run_file(tmp_path / f"{ranks}.toml", photo_pack, timing=short | {"ranks": ranks}) for ranks in (1, 2)]
    grid = Grid([run, *timings], tmp_path).site()
    grid.submit()
    (trained,) = (each for each in runs_in(grid.results) if not each.setup())
    wait_until(lambda: len(read_rows(trained.steps_csv)) >= 3, 300)
    slurm("scontrol", "requeue", trained.last_attempt()["job_id"])
    first, second = sorted((each for each in grid.wait() if each.setup()), key=lambda each: each.result()["nodes"])
    assert_same_run(trained, only_run(tmp_path / "local"))
    moments = [
        attempt[end] for each in (trained, first, second) for attempt in attempts(each) for end in ("started", "ended")
    ]
    assert len(moments) == 8 and moments == sorted(moments)
    assert second.result()["transport"] == "gloo" and len(read_rows(second.log("allreduce"))) == 3
    assert first.setup() == second.setup() and first.setup().host
