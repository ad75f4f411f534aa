"""A run is pinned to its data and to all that the user's model reads."""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from projects import width_of, write, write_grid, write_net, write_run
from safetensors.torch import save_file
from support import only_run, runs_in

from largebatch import api
from largebatch.errors import UserError
from largebatch.files import read_json, write_json
from largebatch.pins import frozen
from largebatch.pins.record import model_digest
from largebatch.pulse import Pulse
from largebatch.sync.world import World
from largebatch.train import loop

RESULTS = Path("results")
NATIVE = """
import ctypes
def native(path):  # reads a digit in compiled code, which Python does not report
    libc = ctypes.CDLL(None)
    libc.fopen.restype = ctypes.c_void_p
    file = libc.fopen(path, b"r")
    return libc.fgetc(ctypes.c_void_p(file)) - 48 if file else 1
"""


def put(path, width):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if path.endswith(".safetensors"):
        save_file({"width": torch.tensor(width)}, path)
    else:
        write(path, f"WIDTH = {width}" if path.endswith(".py") else width)


def states(target, cluster, **options):
    return {score.cell.row: score.state for score in api.scores([target], cluster.options(**options))[0].cells}


# The file, the model's imports, how it reads the file, and whether the job has a copy of it.
WAYS = {
    "a module by a relative path": (
        "lib/sizes.py", "sys.path.insert(0, str(HERE.parent / 'lib'))", "__import__('sizes').WIDTH", True
    ),
    "a module by an absolute path": (
        "../lib/sizes.py", "sys.path.insert(0, '{outside}/lib')", "__import__('sizes').WIDTH", True
    ),
    "safetensors": (
        "lab/w.safetensors",
        "from safetensors import safe_open",
        "safe_open(f'{{HERE}}/w.safetensors', 'pt').get_tensor('width')",
        True,
    ),
    "a script": ("lab/sizes.py", "import runpy", "runpy.run_path(HERE / 'sizes.py')['WIDTH']", True),
    "text in the working directory": ("width.txt", "", "open('width.txt').read()", True),
    "text above it": ("../width.txt", "", "open('../width.txt').read()", False),
    "text by an absolute path": ("lab/width.txt", "", "open('{outside}/project/lab/width.txt').read()", False),
    "a path handed to compiled code": ("../width.bin", NATIVE, "native(os.fsencode('{outside}/width.bin'))", False),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(("file", "top", "width", "copied"), WAYS.values(), ids=WAYS)
def test_an_edit_to_anything_that_the_model_reads_is_noticed(cluster, tmp_path, monkeypatch, file, top, width, copied):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir("project")
    put(file, 3)
    write_net(width.format(outside=tmp_path), "lab/net.py", top.format(outside=tmp_path))
    run_file = write_run("lab/run.toml")
    cluster.submit(run_file)
    run = only_run(RESULTS)

    put(file, 5)
    cluster.drain()
    if copied:
        assert width_of(run) == 3
    else:
        (status,) = cluster.status(run.id)
        assert status.state == "failed" and Path(file).name in status.reason and not run.checkpoints()
        put(file, 3)
        cluster.train(run_file)
        assert width_of(run) == 3
        put(file, 5)
    (status,) = cluster.status(run_file)
    assert (status.state, status.val_top1_error) == ("other-model", None) and Path(file).name in status.reason
    assert states(run_file, cluster) == {"run.toml": "of another model source"}
    assert cluster.status(run.id)[0].state == "finished" and states(run.id, cluster) == {run.id: "finished"}
    with pytest.raises(UserError, match=f"has changed since run {run.id} was trained: .*{Path(file).name}"):
        cluster.submit(run_file)


@pytest.mark.slow
def test_a_file_that_cannot_be_observed_is_refused_until_it_is_declared_or_an_argument(cluster):
    write("hidden/width.bin", 3)
    write_net("native(b'hidden/width.bin')", top=NATIVE)
    with pytest.raises(UserError, match=r"another model in the copy.*model_files"):
        cluster.submit(write_run())
    assert not RESULTS.exists()
    files = [write_run("a.toml", model_files=["hidden"]), write_run("b.toml", model_args={"at": ["hidden/width.bin"]})]
    cluster.train(*files)
    assert [width_of(run) for run in runs_in(RESULTS)] == [3, 3]
    write("hidden/width.bin", 4)
    assert [cluster.status(file)[0].state for file in files] == ["other-model"] * 2
    with pytest.raises(UserError, match=r"model_files: .*absent\.h5 does not exist"):
        cluster.submit(write_run(model_files=["absent.h5"]))


@pytest.mark.parametrize(("origin", "state"), [({"dir_info": {}}, "other-model"), ({}, "queued")])
def test_an_installed_package_is_pinned_if_it_came_from_a_folder(cluster, tmp_path, monkeypatch, origin, state):
    packages = tmp_path / "site-packages"
    write(packages / "lab-1.dist-info" / "METADATA", "Name: lab\nVersion: 1\n")
    write(packages / "lab-1.dist-info" / "RECORD", "lab.py,,\n")
    write_json(packages / "lab-1.dist-info" / "direct_url.json", origin)
    put(f"{packages}/lab.py", 3)
    monkeypatch.syspath_prepend(packages)
    write_net("lab.WIDTH", top="import lab")
    cluster.submit(write_run())
    put(f"{packages}/lab.py", 5)
    assert cluster.status("run.toml")[0].state == state


def test_what_the_model_writes_does_not_pin_it(cluster):
    write_net(3, top="torch.save(torch.tensor(os.getpid()), str(HERE / 'debug.pt'))")
    cluster.train(write_run())
    assert cluster.submit("run.toml").started == 0


@pytest.mark.slow
def test_a_large_file_is_linked_and_checked_when_the_job_starts(cluster):
    weights = write("big.bin", "3" + " " * frozen.MAX_COPIED_BYTES)
    write_net("open('big.bin').read()")
    cluster.submit(write_run())
    (link,) = only_run(RESULTS).frozen_model.rglob("big.bin")
    assert link.is_symlink()
    write(weights, 4)
    cluster.drain()
    assert "big.bin has changed" in cluster.status("run.toml")[0].reason


def test_a_queued_run_keeps_its_model_and_a_cancelled_one_follows_the_edit(cluster):
    write_net(3)
    cluster.submit(write_run())
    write_net(5)
    with pytest.raises(UserError, match="or cancel the run first"):
        cluster.submit("run.toml")
    api.cancel("run.toml", cluster.options())
    cluster.train("run.toml")
    assert width_of(only_run(RESULTS)) == 5 and len(only_run(RESULTS).source_digests()) == 1


@pytest.mark.slow
def test_waiting_does_not_report_a_model_that_replaced_the_one_asked_for(cluster):
    write_net(3)
    grid = api.plan(write_run(), cluster.options())

    def replace_the_model(runs):
        if cluster.last_id == 1:
            api.cancel("run.toml", cluster.options())
            write_net(5)
            cluster.train("run.toml")

    with pytest.raises(api.RunsFailed, match="other-model"):
        api.require_done(grid, api.run(grid, api.Guards(), replace_the_model)[1])


def test_two_models_never_share_an_id(cluster):
    for folder, width in (("a", 3), ("b", 5), ("c", 3)):
        write_net(width, f"{folder}/net.py")
        write_run(f"{folder}/run.toml")
    with pytest.raises(UserError, match="the same id"):
        cluster.submit("a/run.toml", "b/run.toml")
    cluster.train("a/run.toml", "c/run.toml")
    assert [cluster.status(f"{folder}/run.toml")[0].state for folder in "abc"] == [
        "finished",
        "other-model",
        "finished",
    ]
    (both,) = api.scores(["a/run.toml", "b/run.toml"], cluster.options())
    assert [score.state for score in both.cells] == ["finished", "of another model source"]


@pytest.mark.parametrize("large", [{"batch": 8}, {"model_args": {"depth": 2}}], ids=["batch", "arguments"])
def test_the_cells_of_a_table_are_of_one_source(cluster, large):
    write_net(3)
    write_grid(rows={"small": {"batch": 4}, "large": large})
    cluster.train("grid.py", only="small")
    write_net(5)
    with pytest.raises(UserError, match="has changed since"):
        cluster.submit("grid.py", only="large")

    cluster.train(write_run(**large))  # on its own, a run file may train the other cell
    assert states("grid.py", cluster) == {"small": "of another model source", "large": "finished"}
    assert sorted(states("mine", cluster).values()) == ["finished", "of another model source"]

    cluster.submit("grid.py", only="large", same_model=True)
    assert states("grid.py", cluster) == states("mine", cluster) == {"small": "finished", "large": "finished"}


@pytest.mark.slow
def test_a_table_may_compare_revisions(cluster):
    write_net(3)
    cluster.train(write_run())
    write_net(5)
    cluster.train(write_grid(rows={"before": {}, "after": {"revision": 2}}))
    assert sorted(map(width_of, runs_in(RESULTS))) == [3, 5]
    assert set(states("grid.py", cluster).values()) == {run.state for run in cluster.status("grid.py")} == {"finished"}


@pytest.mark.slow
def test_a_child_is_of_another_model_if_its_parent_is(cluster):
    write_net(3)
    write_run(model_args={"start": str(write("start.txt", 1))})
    cluster.train(write_run("child.toml", parent="run.toml"))
    write("start.txt", 2)
    assert [run.state for run in cluster.status("child.toml")] == ["other-model"] * 2
    assert states("child.toml", cluster) == {"child.toml": "of another model source"}


@pytest.mark.slow
def test_same_model_lets_a_queued_job_read_the_file_that_changed(cluster, tmp_path):
    write_net(f"open('{write(tmp_path / 'width.txt', 3)}').read()")
    cluster.submit(write_run())
    write("width.txt", "3 ")
    assert cluster.submit("run.toml", same_model=True).started == 0
    cluster.drain()
    assert width_of(only_run(RESULTS)) == 3


@pytest.mark.slow
def test_a_run_from_another_results_folder_is_not_taken_for_its_namesake(cluster):
    for results, width in (("theirs", 3), ("results", 5)):
        write_net(width)
        cluster.train(write_run(), results=results)
    theirs = only_run(Path("theirs"))
    assert cluster.status(theirs.path)[0].state == "other-model"
    assert states(theirs.path, cluster) == {theirs.id: "of another model source"}


def test_a_later_revision_in_another_target_excuses_no_edit(cluster):
    write_net(3, "a/net.py")
    write_net(3, "b/net.py")
    files = [write_run("a/run.toml", revision=2), write_run("b/run.toml")]
    cluster.train(files[1])
    write_net(5, "b/net.py")
    assert [run.state for run in api.status(files, cluster.options())] == ["missing", "other-model"]
    with pytest.raises(UserError, match="has changed since"):
        cluster.submit(*files)
    grid = write_grid("b/grid.py", rows={"before": {}, "after": {"revision": 2}})
    assert [run.state for run in cluster.status(grid, only="before")] == ["finished"]
    assert [run.state for run in api.status([grid, files[1]], cluster.options())] == ["other-model", "missing"]


def test_files_of_one_name_may_not_trade_their_contents(cluster):
    def fill(folder, first, second):
        write_net("(HERE / 'a/w.txt').read_text() + (HERE / 'b/w.txt').read_text()", f"{folder}/net.py")
        write(f"{folder}/a/w.txt", first)
        write(f"{folder}/b/w.txt", second)
        return write_run(f"{folder}/run.toml")

    cluster.submit(fill("one", 1, 2))
    pin = read_json(only_run(RESULTS).path / "model.json")
    with pytest.raises(UserError, match="the same id"):
        cluster.submit("one/run.toml", fill("two", 2, 1))
    with pytest.raises(UserError, match=r"has changed since.*a/w\.txt, b/w\.txt"):
        cluster.submit("two/run.toml")
    assert read_json(only_run(RESULTS).path / "model.json") == pin
    cluster.submit("two/run.toml", same_model=True)
    assert cluster.submit("one/run.toml").started == cluster.submit("two/run.toml").started == 0


def test_a_variable_that_the_model_reads_is_pinned_but_not_those_of_the_site(cluster, monkeypatch):
    top = "dict(os.environ), os.getenv('RANK'), os.environ.get('HF_TOKEN'), 'NOTE' in os.environ"
    write_net("os.environ.get('WIDTH', 8)", top=top)
    monkeypatch.setenv("NOTE", "private words")
    monkeypatch.setenv("WIDTH", "3")
    cluster.submit(write_run())
    run = only_run(RESULTS)
    assert set(read_json(run.path / "model.json")["files"]) == {"net.py", "$NOTE", "$WIDTH"}
    assert not any(b"private words" in path.read_bytes() for path in RESULTS.rglob("*.json"))
    monkeypatch.delenv("WIDTH")
    cluster.drain()
    assert "environment variable WIDTH" in cluster.status(run.id)[0].reason

    monkeypatch.setenv("WIDTH", "3")
    cluster.submit("run.toml")
    monkeypatch.setenv("RANK", "1")
    cluster.drain()
    assert width_of(run) == 3 and cluster.status("run.toml")[0].state == "finished"
    monkeypatch.setenv("WIDTH", "5")
    assert cluster.status("run.toml")[0].state == "other-model"
    with pytest.raises(UserError, match=r"has changed since.*\$WIDTH"):
        cluster.submit("run.toml")


@pytest.mark.slow
def test_a_variable_of_the_profile_counts_with_the_profiles_value(cluster):
    site = cluster.profile.read_text()
    write(cluster.profile, f"{site}[environment]\nWIDTH = 3\n")
    write_net("os.getenv('WIDTH', 8)")
    cluster.train(write_run())
    assert width_of(only_run(RESULTS)) == 3 and states("run.toml", cluster) == {"run.toml": "finished"}
    write(cluster.profile, f"{site}[environment]\nWIDTH = 5\n")
    with pytest.raises(UserError, match=r"has changed since.*\$WIDTH"):
        cluster.submit("run.toml")


def test_a_file_that_comes_or_goes_is_an_edit(cluster):
    write("priors/1.txt", 1)
    write("priors/2.txt", 2)
    top = "os.listdir(HERE), os.path.exists('init.pt')"
    write_net("sum(int(path.read_text()) for path in Path('priors').glob('*.txt'))", top=top)
    cluster.train(write_run())

    def seen():
        return cluster.status("run.toml")[0].state, states("run.toml", cluster)["run.toml"]

    write("priors/notes.md", "")
    write_run("another.toml")
    assert width_of(only_run(RESULTS)) == 3 and seen() == ("finished", "finished")
    for added in ("priors/3.txt", "init.pt"):
        write(added, 3)
        assert seen() == ("other-model", "of another model source")
        Path(added).unlink()
    Path("priors/2.txt").unlink()
    assert seen() == ("other-model", "of another model source")
    cluster.submit("run.toml", same_model=True)
    assert seen() == ("finished", "finished")
    write("priors/2.txt", 2)
    assert seen() == ("finished", "finished")
    Path("net.py").unlink()
    assert seen() == ("other-model", "of another model source")
    shutil.rmtree(only_run(RESULTS).launch_folder)  # as in a clone
    assert seen() == ("finished", "finished")


LOOKS = {
    "listdir": ("os.listdir('extra')", {}),
    "walk": ("list(os.walk(HERE / 'extra'))", {}),
    "glob": ("import glob; glob.glob('extra/*.pt')", {}),
    "rglob": ("list((HERE / 'extra').rglob('*.pt'))", {}),
    "is_file": ("(HERE / 'extra/new.pt').is_file()", {}),
    "a failed load": ("try: torch.load('extra/new.pt')\nexcept FileNotFoundError: pass", {}),
    "an argument": ("", {"model_args": {"folder": "extra"}}),
    "declared": ("", {"model_files": ["extra"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize(("top", "settings"), LOOKS.values(), ids=LOOKS)
def test_each_way_to_look_for_a_file_is_pinned(cluster, top, settings):
    write("extra/unread.txt", "")
    write_net(3, top=top)
    cluster.train(write_run(**settings), stop_after=1)
    cluster.train(only_run(RESULTS).id)
    assert cluster.status("run.toml")[0].state == "finished" and cluster.submit("run.toml").started == 0
    torch.save(0, "extra/new.pt")
    assert cluster.status("run.toml")[0].state == "other-model"
    with pytest.raises(UserError, match="has changed since"):
        cluster.submit("run.toml")


@pytest.mark.slow
def test_a_job_does_not_read_a_file_that_came_while_it_waited(cluster, tmp_path):
    write_net(f"5 if os.path.exists('{tmp_path}/wide') else 3")
    cluster.submit(write_run())
    write("wide", "")
    cluster.drain()
    assert "wide has changed, come or gone" in cluster.status("run.toml")[0].reason


@pytest.mark.slow
def test_a_parents_files_are_looked_for_beside_its_own_run_file(cluster):
    write_net(3, "a/net.py")
    write("a/start.txt", 1)
    write_run("a/run.toml", model_args={"start": "start.txt"})
    write_net(3, "b/net.py")
    cluster.train(write_run("b/run.toml", parent="../a/run.toml", model_args={"start": "none"}))
    assert states("b/run.toml", cluster) == {"run.toml": "finished"}
    write("a/start.txt", 2)
    assert states("b/run.toml", cluster) == {"run.toml": "of another model source"}


def submit_with_a_library(cluster, library):
    write(library / "blocks/__init__.py", "from . import sizes")
    put(f"{library}/blocks/sizes.py", 3)
    write_net("blocks.sizes.WIDTH", "lab/net.py", f"sys.path.insert(0, '{library}'); import blocks")
    cluster.submit(write_run("lab/run.toml"))
    put(f"{library}/blocks/sizes.py", 5)
    return only_run(RESULTS)


def test_a_module_from_an_absolute_folder_is_imported_from_its_copy(cluster, tmp_path):
    run = submit_with_a_library(cluster, tmp_path / "lib")
    cluster.drain()
    assert width_of(run) == 3 and cluster.submit(run.id).started == 0
    assert cluster.status("lab/run.toml")[0].state == "other-model"
    put(f"{tmp_path}/lib/blocks/sizes.py", 3)
    assert cluster.status("lab/run.toml")[0].state == "finished"


@pytest.mark.slow
def test_evaluate_imports_such_a_module_from_its_copy_too(cluster, tmp_path):
    run = submit_with_a_library(cluster, tmp_path / "lib")
    cluster.drain()
    done = subprocess.run([sys.executable, "-m", "largebatch", "evaluate", run.id], capture_output=True, text=True)
    assert done.returncode == 0 and f"{cluster.status(run.id)[0].val_top1_error:.2f}" in done.stdout, done.stderr


def test_a_pack_that_is_swapped_is_not_trained_on(cluster, two_packs):
    shutil.copytree(two_packs[0], "pack")
    cluster.submit(write_run(model="dense-tiny", data="pack"))
    run = only_run(RESULTS)
    shutil.copytree(two_packs[1], "pack", dirs_exist_ok=True)
    cluster.drain()
    (status,) = cluster.status(run.id)
    assert (status.run, status.state) == (run.id, "failed") and "holds other data" in status.reason
    assert not run.attempt_paths()
    with pytest.raises(UserError, match=f"is not the data of run {run.id}"):
        cluster.submit(run.id)


def test_a_pack_that_is_swapped_during_training_leaves_no_score(tmp_path, two_packs):
    pack = shutil.copytree(two_packs[0], tmp_path / "pack")
    run_file = write_run(tmp_path / "run.toml", model="dense-tiny", data="pack")
    task = api.plan(run_file, api.Options(results=tmp_path, wishes=api.Wishes(loader_workers=0))).runs[0].task
    shutil.copytree(two_packs[1], pack, dirs_exist_ok=True)
    with pytest.raises(UserError, match="holds other data"):
        loop.train(task, World(), Pulse())
    assert not task.run.checkpoints() and len(task.run.metrics_csv.read_text().splitlines()) == 1


def test_a_repeat_needs_the_files_that_the_run_read(cluster, tmp_path):
    write_net(f"open('{write(tmp_path / 'width.txt', 3)}').read()")
    cluster.train(write_run())
    write("width.txt", 5)
    _, again = api.plan_repeat(only_run(RESULTS).path, cluster.options())
    with pytest.raises(UserError, match="has changed since"):
        api.submit(again, api.Guards())


def test_the_attempt_records_the_packages_that_the_model_imports(cluster):
    write_net(3, top="import cycler")
    cluster.train(write_run())
    assert only_run(RESULTS).last_attempt()["packages"]["cycler"] == metadata.version("cycler")


@pytest.mark.slow
def test_a_paused_run_of_version_0_1_0_resumes_and_notices_edits(cluster):
    net = write_net(3)
    cluster.train(write_run(), stop_after=1)
    run = only_run(RESULTS)
    shutil.rmtree(run.frozen_model)
    write(run.frozen_model / "net.py", net.read_text())
    write_json(run.path / "model.json", {"digests": run.source_digests()})
    write_net(5)
    assert cluster.status("run.toml")[0].state == "other-model"
    cluster.train(run.id)
    assert width_of(run) == 3 and [each["first_step"] for each in map(read_json, run.attempt_paths())] == [0, 1]
    assert cluster.status("run.toml")[0].state == "other-model"


def test_a_models_digest_is_the_one_that_version_0_1_0_gave(tmp_path):
    assert model_digest([write(tmp_path / "net.py", "a"), write(tmp_path / "width.txt", "5")]) == "09dc6358c106"
