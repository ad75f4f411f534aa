"""What `git add -A` takes of a results folder, and who can read a profile's environment."""

import getpass
import shutil
import socket
import subprocess
from pathlib import Path

import pytest
from projects import width_of, write, write_grid, write_net, write_run
from support import only_run

from largebatch import api
from largebatch.launch import code
from largebatch.launch.doctor_records import Visit
from largebatch.placement import Placement
from largebatch.report.scaling import measure
from largebatch.store import Store

RESULTS = Path("results")


def git(*arguments):
    return subprocess.run(["git", *arguments], check=True, capture_output=True, text=True).stdout


def added_results():
    git("init", "-q")
    git("add", "-A")
    return [Path(name) for name in git("ls-files", "results").splitlines()]


@pytest.mark.parametrize("repository_first", [True, False])
def test_git_takes_the_logs_and_only_the_repositorys_own_code(cluster, tmp_path, monkeypatch, repository_first):
    write("private/lablib/__init__.py", "WIDTH = 3")
    monkeypatch.syspath_prepend(tmp_path / "private")
    monkeypatch.setattr(code, "provenance", lambda: {"commit": "a", "digest": "b", "diff": "an edit of largebatch"})
    write("project/.gitignore", "local.py\n")
    monkeypatch.chdir("project")
    write("local.py", "TOKEN = 'hunter2'")
    write_net("lablib.WIDTH", top="import lablib, local")
    if repository_first:
        git("init", "-q")
    cluster.train(write_grid(rows={"a": {}}))
    run = only_run(RESULTS)
    assert width_of(run) == 3 and run.last_attempt()["hosts"] == [socket.gethostname()]

    logs = ["attempts/0001.json", "metrics.csv", "model.json", "result.json", "spec.json", "steps.csv"]
    expected = {run.path / name for name in logs + ["model/net.py"] * repository_first}
    added = added_results()
    assert set(added) == {*expected, RESULTS / "definitions" / "mine.json"}
    for private in (f'"{socket.gethostname()}"', f'"{getpass.getuser()}"', str(tmp_path)):
        assert not any(private in path.read_text() for path in added)


def test_git_leaves_a_run_whose_arguments_name_an_account(cluster):
    write_net(3)
    write_grid(rows={"a": {}}, model_args={"cache": "/home/alice/cache"})
    assert "git will ignore" in api.plan("grid.py", cluster.options()).notes[0]
    cluster.train("grid.py")
    assert added_results() == []
    assert list(measure([Store(RESULTS)])["model_args"]) == ['{"cache": "/home/.../cache"}']


def test_a_models_record_names_no_home_folder(cluster):
    write("home/alice/width.txt", 3)
    write_net("open('home/alice/width.txt').read()")
    cluster.submit(write_run())
    assert "alice" not in (only_run(RESULTS).path / "model.json").read_text()
    write("home/alice/width.txt", 5)
    assert cluster.status("run.toml")[0].state == "other-model"


def test_only_its_owner_reads_a_profiles_environment(cluster):
    write(cluster.profile, cluster.profile.read_text() + '[environment]\nTOKEN = "hunter2"\n')
    cluster.train(write_run(model="dense-tiny"))
    Visit(RESULTS / "launch" / "doctor", cluster.options().profile(), Placement(), [], 1).write()
    holders = [path for path in RESULTS.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in holders] == [0o600] * 2


def test_an_export_names_no_host_and_still_gives_the_scaling(cluster):
    cluster.train(write_run(model="dense-tiny"))
    shutil.unpack_archive(api.export("run.toml", api.Options()), "reviewer")
    (folder,) = Path("reviewer").iterdir()
    assert "hosts" not in only_run(folder).last_attempt()
    assert measure([Store(folder)]).equals(measure([Store(RESULTS)]))
