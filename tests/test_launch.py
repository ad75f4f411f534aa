"""Profiles, batches, job scripts and the decisions of a job, with no scheduler."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, make_spec, run_file, write_toml

from largebatch import api
from largebatch.errors import UserError
from largebatch.launch import budget, code, failures, slurm
from largebatch.launch.batch import Batch, make_batches
from largebatch.launch.failures import Failure
from largebatch.launch.job import EXCUSED, Starts, next_action
from largebatch.launch.sbatch import script_for
from largebatch.launch.slurm import NoAnswer
from largebatch.launch.submit import Guards, Submission, scripts, write_scripts
from largebatch.placement import Placement
from largebatch.profile import Profile, Site, load_profile
from largebatch.store import Store, last_row, read_rows
from largebatch.task import Task

SITE = {"gpus_per_node": 4, "cpus_per_node": 32, "max_ranks": 16}


@pytest.mark.parametrize("path", sorted((ROOT / "jobs" / "clusters").glob("*.toml")), ids=lambda path: path.stem)
def test_the_example_profiles_hold_with_their_comments_switched_on(path, tmp_path):
    lines = {
        line.removeprefix("# ").partition(" = ")[0]: line.removeprefix("# ")
        for line in path.read_text().splitlines()
        if re.match(r"(# )?\w+ = |\[", line)
    }
    (tmp_path / "all.toml").write_text("\n".join(lines.values()))
    assert load_profile(tmp_path / "all.toml").gpus_per_node == load_profile(path).gpus_per_node


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"partiton": "a"}, "did you mean 'partition'"),
        ({"partition": "a\nrm b"}, "partition"),
        ({"gpu_flag": "gpus_per_node"}, "did you mean 'gpus-per-node'"),
        ({"ranks_per_node": 5}, "at most gpus_per_node"),
        ({"sbatch": {"time": 5}}, "sets this flag"),
        ({"data": {"account": "a"}}, r"belongs at the top, above \[data\]"),
    ],
)
def test_a_bad_profile_is_refused(changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_profile(write_toml(tmp_path / "site.toml", SITE | changes))


def task(store, name, ranks=1, parents=(), seed=0, **site):
    run = store.run(name)
    placement = Placement("cuda", -(-ranks // 4), ranks, 8)
    return Task(
        make_spec(seed=seed), run, store.root, placement, parents=tuple(map(store.run, parents)), site=Site(**site)
    )


def flags(tmp_path, **site):
    store = Store(tmp_path)
    text = script_for(Batch([[task(store, name, 8)] for name in "ab"], store), Profile(**SITE | site)).text
    return dict(
        shlex.split(line)[1][2:].partition("=")[::2] for line in text.splitlines() if line.startswith("#SBATCH")
    )


def test_a_script_asks_for_what_the_site_wants_and_no_more(tmp_path):
    plain = flags(tmp_path)
    assert plain.items() >= {"nodes": "2", "ntasks": "8", "gpus-per-node": "4", "array": "0-1", "requeue": ""}.items()
    assert not {"wckey", "account", "mem"} & set(plain)
    site = {"gpu_flag": "gres", "gpu_type": "a100", "memory_flag": "mem-per-cpu", "memory_per_node_gb": 64}
    other = flags(tmp_path, **site, requeue=False, max_running_per_array=1, constraint="a&b")
    expected = {"gres": "gpu:a100:4", "mem-per-cpu": "2048M", "no-requeue": "", "array": "0-1%1", "constraint": "a&b"}
    assert other.items() >= expected.items() and not {"gpus-per-node", "mem", "requeue"} & set(other)


@given(st.text(st.sampled_from(" '\"$`;&|(){}*?#!é%\\\na"), min_size=1, max_size=8))
def test_a_path_stays_text_in_a_script_or_is_refused(tmp_path_factory, name):
    store = Store(tmp_path_factory.getbasetemp() / name)
    batch = Batch([[task(store, "a")]], store)
    if set(name) & set("%\\\n"):
        with pytest.raises(UserError, match="in its path"):
            script_for(batch, Profile(**SITE))
        return
    spy = 'source() { printf "%s\\0" "$batch" "${enter[2]}"; }\n'
    shown = subprocess.run(
        ["bash", "-c", spy + script_for(batch, Profile(**SITE)).text], capture_output=True, text=True
    )
    assert shown.stdout.split("\0") == [str(batch.folder), str(code.frozen_folder(store) / "enter.py"), ""]


@given(
    st.lists(st.sampled_from([1, 4, 8]), min_size=1, max_size=5),
    st.integers(1, 4),
    st.integers(1, 5),
    st.none() | st.integers(3, 12),
)
def test_batches_hold_each_run_once_within_the_limits(tmp_path_factory, shapes, seeds, array_size, room):
    store = Store(tmp_path_factory.getbasetemp())
    tasks = [
        task(store, f"{cell}.{seed}", ranks, seed=seed) for seed in range(seeds) for cell, ranks in enumerate(shapes)
    ]
    batches = make_batches(tasks, Profile(**SITE, max_array_size=array_size), store, room)
    assert sorted(each.run.id for batch in batches for each in batch.tasks) == sorted(each.run.id for each in tasks)
    assert all(
        len({each.placement for each in batch.tasks}) == 1 and len(batch.lanes) <= array_size for batch in batches
    )
    lanes = [[each.spec.seed > 0 for each in lane] for batch in batches for lane in batch.lanes]
    assert len(lanes) == min(len(tasks), room or len(tasks))
    assert all(lane == sorted(lane) for lane in lanes)
    if len(lanes) == len(tasks):
        assert lanes == sorted(lanes)


def test_parents_are_submitted_before_their_children(tmp_path):
    store = Store(tmp_path)
    tasks = [
        task(store, "parent", seed=1),
        task(store, "child", parents=["parent", "other"]),
        task(store, "other", 8, seed=1),
    ]
    order = [each.run.id for batch in make_batches(tasks, Profile(**SITE), store) for each in batch.tasks]
    assert max(order.index("parent"), order.index("other")) < order.index("child")


@pytest.fixture
def job(tmp_path):
    """A job of two runs, and a way to ask what it does next."""
    store = Store(tmp_path)
    batch = Batch([[task(store, name, max_retries=1) for name in "ab"]], store)
    batch.write()
    for each in batch.tasks:
        each.run.launch_folder.mkdir(parents=True)
    return batch, lambda ended="", terminated=False: next_action(batch.folder, 0, "7", "7", ended, terminated)


def test_a_job_retries_only_while_it_makes_progress(job):
    batch, ask = job
    first, second = (each.run for each in batch.tasks)
    for step in range(1, 5):
        assert ask() == "train a"
        first.checkpoint_path(step).touch()
        assert ask("a") == "resume"
    for _ in range(3):
        assert ask() == "train a"
        Starts(batch.tasks[0], batch.folder, "7").add(EXCUSED)
    assert [ask(), ask("a"), ask()] == ["train a", "resume", "train a"]
    Failure("peer", "connection reset", 0, time=1).record(first)
    Failure("crash", "ValueError: bad", 3, "n2", time=2).record(first)
    assert ask("a") == "train b"
    assert str(failures.first_cause(first)) == "rank 3 on n2: ValueError: bad (gave up after 2 starts without progress)"
    assert [ask("b", terminated=True), ask()] == ["resume", "train b"]
    second.finish({"state": "finished"})
    assert ask("b") == "failed"


def test_the_queue_is_not_asked_about_runs_that_have_ended(job, monkeypatch):
    batch, _ = job
    monkeypatch.setattr(slurm, "available", lambda: True)
    monkeypatch.setattr(slurm, "call", lambda *command: f"{batch.name}|7|PENDING|Priority\n")
    assert [each.id for each in slurm.jobs_by_run(batch.store)["b"]] == ["7"]
    for each in batch.tasks:
        each.run.finish({"state": "finished"})
    assert slurm.jobs_by_run(batch.store) == {}


def test_a_full_disk_is_not_retried(job):
    batch, ask = job
    assert ask() == "train a"
    failures.from_exception(OSError(122, "Disk quota exceeded"), 0).record(batch.tasks[0].run)
    assert [ask("a"), ask()] == ["train b", "train b"]


def test_a_task_survives_its_json(tmp_path):
    original = replace(
        task(Store(tmp_path), "a", parents=["b", "c"], checkpoint_folder=tmp_path), module_folders=(tmp_path,)
    )
    assert Task.from_json(original.to_json()) == original


def test_a_measured_speed_replaces_the_estimate_for_runs_of_its_kind(tmp_path):
    options = api.Options(cluster=ROOT / "jobs" / "clusters" / "infiniband.toml", results=tmp_path, seeds=2)
    grid = api.plan(["goyal-table1"], options)
    large = grid.runs[1]
    large.task.run.path.mkdir(parents=True)
    large.task.run.metrics_csv.write_text("ranks,images_per_s\n256,31948.8\n")
    speeds = budget.speeds(grid)
    assert [speeds[run.task.run.id].measured for run in grid.runs] == [False, True, True, True] * 2
    assert budget.seconds_left(large, 0, speeds[large.task.run.id]) == pytest.approx(3600)


def test_the_frozen_code_runs_and_the_plan_shows_the_script_that_is_written(tmp_path, photo_pack):
    options = api.Options(cluster=write_toml(tmp_path / "site.toml", SITE), results=tmp_path)
    grid = api.plan([run_file(tmp_path / "run.toml", photo_pack)], options)
    ((batch, shown),) = scripts(grid)
    assert write_scripts(grid, Guards(), tmp_path / "scripts")[0].read_text() == shown.text
    frozen = code.frozen_folder(grid.store)
    with (frozen / "largebatch" / "launch" / "job.py").open("a") as file:
        file.write("print(__file__)\n")
    command = [sys.executable, frozen / "enter.py", "largebatch.launch.job", batch.folder, "0", "1", "1", "", ""]
    answer = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    assert answer == [f"train {batch.tasks[0].run.id}", str(frozen / "largebatch" / "launch" / "job.py")]


def test_waiting_outlasts_a_failed_look_at_the_queue(tmp_path, monkeypatch):
    grid, answers = api.plan(["demo"], api.Options(results=tmp_path)), [NoAnswer("squeue failed"), []]

    def statuses(plan, model):
        if isinstance(answer := answers.pop(0), Exception):
            raise answer
        return answer

    monkeypatch.setattr(api, "submit", lambda *_: Submission(1, ["7"]))
    monkeypatch.setattr(api, "statuses", statuses)
    assert api.run(grid, Guards())[0].job_ids == ["7"] and not answers


def test_git_ignores_what_may_hold_a_sites_secrets(tmp_path, photo_pack):
    site = write_toml(tmp_path / "site.toml", SITE | {"environment": {"TOKEN": "hunter2"}})
    grid = api.plan([run_file(tmp_path / "run.toml", photo_pack)], api.Options(cluster=site, results=tmp_path / "out"))
    write_scripts(grid, Guards(), tmp_path / "scripts")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path / "out", check=True)
    seen = subprocess.run(
        ["git", "ls-files", "-o", "--exclude-standard"], cwd=tmp_path / "out", capture_output=True, text=True
    )
    assert seen.stdout.split() == [f"runs/{grid.runs[0].task.run.id}/spec.json"]


@given(st.integers(0, 400), st.integers(0, 30))
def test_the_last_row_of_a_log_is_its_last_whole_one_wherever_it_was_cut(tmp_path_factory, rows, cut):
    path = tmp_path_factory.getbasetemp() / "cut.csv"
    text = "step,loss\n" + "".join(f"{step},{1 / (step + 3)}\n" for step in range(rows))
    path.write_text(text[: max(0, len(text) - cut)])
    assert last_row(path) == [{}, *read_rows(path)][-1]
