"""A command does what it says: it brings about what was asked, refuses what does not apply, and touches no other's."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from projects import RUN, write, write_grid, write_run
from support import only_run

from largebatch import api
from largebatch.cli import main
from largebatch.errors import UserError
from largebatch.files import read_json, write_json

RESULTS = Path("results")


@pytest.fixture
def run_file(cluster):
    return write_run(model="dense-tiny")


def cancel(cluster, target, **options):
    return api.cancel(target, cluster.options(**options))


def test_submitting_after_a_cancel_queues_the_run_behind_the_ending_job(cluster, run_file):
    cluster.submit(run_file)
    assert cancel(cluster, run_file) == ["1"]
    assert cluster.submit(run_file).job_ids == ["2"] and cluster.jobs[1].after == ["1"]
    assert cluster.submit(run_file).job_ids == []


def test_the_full_run_follows_a_queued_trial_and_a_trial_never_a_full_run(cluster, run_file):
    cluster.submit(run_file, stop_after=1)
    assert cluster.submit(run_file, stop_after=1).started == 0
    assert cluster.submit(run_file).started == 1 and cluster.jobs[1].after == ["1"]
    with pytest.raises(UserError, match="would not pause at step 3: job 2"):
        cluster.submit(run_file, stop_after=3)
    cluster.run_next()
    assert (only_run(RESULTS).saved_step(), cluster.status(run_file)[0].state) == (1, "queued")
    cluster.drain()
    assert only_run(RESULTS).result()["steps"] == 4


def test_a_queued_child_is_queued_again_behind_its_parents_new_job(cluster, run_file):
    child = write_run("child.toml", model="dense-tiny", parent="run.toml")
    cluster.submit(child)
    cancel(cluster, run_file)
    assert cluster.submit(child).job_ids == ["3", "4"] and cluster.jobs[-1].after == ["3", "2"]
    assert cluster.submit(child).job_ids == []


def test_a_run_that_paused_short_of_what_was_asked_is_a_failure(cluster, run_file):
    cluster.train(run_file, stop_after=1)
    paused = cluster.status(run_file)
    api.require_done(api.plan(run_file, cluster.options(stop_after=1)), paused)
    with pytest.raises(api.RunsFailed, match="paused, at step 1"):
        api.require_done(api.plan(run_file, cluster.options()), paused)


def test_reproduce_writes_the_table_and_then_raises_for_runs_that_failed(cluster, monkeypatch):
    monkeypatch.setattr(cluster, "send", lambda script: "1")  # the job vanishes
    with pytest.raises(api.RunsFailed, match="2 of 2 runs did not finish"):
        api.reproduce(write_grid(model="dense-tiny"), cluster.options())
    assert "unfinished" in (RESULTS / "tables" / "mine.csv").read_text()


def test_submit_fails_if_the_queue_has_no_room(cluster, run_file):
    write(cluster.profile, cluster.profile.read_text() + "max_queued_jobs = 1\n")
    cluster.submit(run_file)
    with pytest.raises(SystemExit, match="no room for 1 more"):
        main(["submit", str(write_run("other.toml", model="dense-tiny", seed=1)), "--cluster", str(cluster.profile)])


@pytest.mark.parametrize("written_by", ["this version", "0.1.0"])
def test_a_copy_of_a_results_folder_has_no_jobs(cluster, run_file, written_by):
    cluster.submit(run_file)
    if written_by == "0.1.0":
        listing = cluster.jobs[0].folder / "batch.json"
        write_json(listing, {"lanes": read_json(listing)["lanes"]})
    shutil.copytree(RESULTS, "copy", symlinks=True)
    Path("link").symlink_to(RESULTS)
    assert cancel(cluster, run_file, results="copy") == []
    assert cluster.submit(run_file, results="copy").job_ids == ["2"]
    assert cancel(cluster, run_file, results="link") == ["1"]


def test_a_moved_results_folder_says_why_its_job_is_lost(cluster, run_file, tmp_path):
    cluster.submit(run_file)
    RESULTS.rename("moved")
    (status,) = cluster.status(run_file, results="moved")
    assert status.state == "failed" and f"at {tmp_path / RESULTS}, from where it was moved" in status.reason
    assert cluster.submit(run_file, results="moved").job_ids == ["2"]
    assert cancel(cluster, run_file, results="moved") == ["1", "2"]


@pytest.mark.parametrize(
    "edit",
    [lambda file: write_run(model="dense-tiny", epochs=3), lambda file: write(file, "model ="), Path.unlink],
    ids=["changed", "broken", "deleted"],
)
def test_cancel_finds_the_job_of_an_edited_run_file_and_no_other(cluster, run_file, edit):
    cluster.submit(run_file)
    cluster.submit(write_run("other.toml", model="dense-tiny", seed=1))
    edit(run_file)
    assert cancel(cluster, run_file) == ["1"]
    with pytest.raises(UserError, match="cannot read"):
        cancel(cluster, "absent.toml")


def test_cancel_of_an_edited_table_keeps_to_its_options(cluster):
    write_grid(model="dense-tiny")
    for row in ("small", "large"):
        cluster.submit("grid.py", only=row)
    write_grid(model="dense-tiny", epochs=3)
    assert cancel(cluster, "grid.py", only="large") == ["2"]
    assert sorted(cancel(cluster, "grid.py")) == ["1", "2"]


def test_seeds_apply_to_a_run_file_and_its_parents(cluster, run_file):
    child = write_run("child.toml", model="dense-tiny", seed=5, parent="run.toml")
    specs = [planned.task.spec for planned in api.plan(child, api.Options(seeds=2)).runs]
    assert [(spec.seed, spec.parent and spec.parent.seed) for spec in specs] == [(0, None), (5, 0), (1, None), (6, 1)]


def test_only_chooses_among_a_tables_cells_and_leaves_a_run_file_beside_it(run_file, capsys):
    plan = api.plan([run_file, write_grid(model="dense-tiny")], api.Options(only="small"))
    assert [planned.label for planned in plan.runs] == ["run.toml", "mine: small, seed 0"]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["table", "grid.py", "--only", "small"])
    printed = capsys.readouterr().out
    assert "small" in printed and "large" not in printed and "large" in (RESULTS / "tables" / "mine.csv").read_text()


def test_a_sweep_is_known_by_name_during_its_first_round(cluster, two_packs):
    def submit_and_leave(grid):
        api.submit(grid, api.Guards())
        raise KeyboardInterrupt

    search = api.Search((16,), ("linear",), {"sgd": None})
    for name, pack in zip("ab", two_packs, strict=True):
        with pytest.raises(KeyboardInterrupt):
            api.sweep(
                write_run(f"{name}.toml", model="dense-tiny", data=str(pack)),
                cluster.options(),
                search,
                1,
                submit_and_leave,
            )
    assert [(run.state, run.job) for run in cluster.status("sweep-b")] == [("queued", "2_0"), ("queued", "2_1")]
    assert sorted(cancel(cluster, "sweep-a")) == ["1_0", "1_1"]


def test_a_spec_in_python_takes_a_packs_path_as_a_run_file_does(cluster, two_packs):
    shutil.copytree(two_packs[0], "lab/packs/grey")
    settings = {"model": "dense-tiny", "data": "packs/grey"}
    from_file = api.plan(write_run("lab/run.toml", **settings), api.Options()).runs[0]
    spec = api.RunSpec.parse(RUN | settings | {"data": "lab/packs/grey"})
    for target in (write_grid("lab/grid.py", {"a": {}}, **settings), api.Table("t", "", [api.Cell("a", "", spec)])):
        (planned,) = api.plan(target, api.Options()).runs
        assert (planned.task.run, planned.task.pack) == (from_file.task.run, Path("lab/packs/grey").resolve())


def test_a_costly_parent_or_detector_needs_a_cluster(tmp_path):
    options = api.Options(results=tmp_path)
    assert api.plan("goyal-table3b", options).obstacles[0].startswith("cluster: goyal-table3b")
    base = api.RunSpec.parse(RUN | {"model": "resnet-tiny"})
    tuned = api.Table("tuned", "", [api.Cell("a", "", base.replace(parent=base.replace(data="imagenet")))])
    assert api.plan(tuned, options).obstacles[0].startswith("cluster: tuned")


def test_a_file_that_ignores_the_scale_is_cut_down_or_refused(cluster):
    write_grid(model="dense-tiny", epochs=90)
    assert {run.task.spec.epochs for run in api.plan("grid.py", api.Options("smoke")).runs} == {2}
    with pytest.raises(UserError, match="paper scale only"):
        api.plan("grid.py", api.Options("small"))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("submit run.toml --scale smoke", "--scale is for tables"),
        ("status run.toml --only a", "--only chooses"),
        ("train run.toml --data imagenet=p", "none of these runs reads 'imagenet'"),
        ("plan goyal-table1 --data imagenet=p --data imagnet=q", "none of these runs reads 'imagnet'"),
        ("plan demo --data a=p --data a=q", "names a twice"),
        ("submit run.toml --same-model", "these runs have none"),
        ("plan demo --max-gpu-hours 1", "only with --sbatch"),
        ("predict demo --same-model", "only with --measure"),
        ("predict demo --ranks 2", "--ranks does not apply"),
        ("plot demo --only 64", "^2$"),
        ("table demo --only 46", "unknown row"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(run_file, command, words):
    with pytest.raises(SystemExit, match=words):
        main(command.split())
    assert not RESULTS.exists()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: api.Options(scale="smal"), "did you mean 'small'"),
        (lambda: api.Options(seeds=0), "between 1 and"),
        (lambda: api.Wishes(all_reduce="rign"), "did you mean 'ring'"),
        (lambda: api.Wishes(stop_after=0), "at least 1"),
    ],
)
def test_python_gets_the_checks_of_the_command_line(make, words):
    with pytest.raises(UserError, match=words):
        make()


def test_a_full_disk_is_a_message_that_names_the_file(cluster, run_file, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(SystemExit, match=r"error: .*results/.*: No space left on device"):
        main(["train", str(run_file)])


def test_ctrl_c_during_the_imports_prints_nothing(tmp_path):
    write(tmp_path / "typer.py", "import os, signal\nos.kill(os.getpid(), signal.SIGINT)\n")
    done = subprocess.run([sys.executable, "-m", "largebatch", "list"], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (-signal.SIGINT, b"")


def test_ctrl_c_while_the_local_runs_start_prints_no_traceback(tmp_path):
    write(tmp_path / "slow" / "torch.py", "import os, signal, time\nos.killpg(0, signal.SIGINT)\ntime.sleep(60)\n")
    command = [sys.executable, "-m", "largebatch", "train", write_run(tmp_path / "run.toml", model="dense-tiny")]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "slow")}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, start_new_session=True)
    assert done.returncode == 130 and b"Traceback" not in done.stderr and b"Stopped" in done.stdout
