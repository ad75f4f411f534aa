"""Looking at a table changes nothing, shows what was asked, and replaces no other table."""

from pathlib import Path

import pytest
from projects import RUN, write_grid, write_run
from support import fake_run

from largebatch import api
from largebatch.errors import UserError
from largebatch.files import read_json, write_json
from largebatch.papers import TABLES

RESULTS = Path("results")
DEFINITION = RESULTS / "definitions" / "mine.json"
SPEC = api.RunSpec.parse(RUN | {"model": "dense-tiny"})
TRANSFORM = {"augmentation": "none", "image_size": 8, "mean": (0.5,), "std": (0.5,)}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def finish(target, error, **options):
    """Make up the runs that are missing. Each seed's error is one more than the last."""
    for planned in api.plan(target, api.Options(**options)).runs:
        task = planned.task
        if not task.run.result():
            task.run.create(task.spec, planned.data, task.parents)
            fake_run(RESULTS, task.spec, [error + task.spec.seed], data=planned.data)


def values(target, **options):
    return [score.values for score in api.scores(target, api.Options(**options))[0].cells]


def table_of(spec, name="mine", title="Mine", row="a", seeds=1):
    return api.Table(name, title, [api.Cell(row, "error", spec, seeds)], plots=())


def test_no_option_rewrites_a_stored_definition(two_packs):
    table = table_of(SPEC.replace(data="grey", **TRANSFORM), seeds=3)
    first, second = ({"grey": pack} for pack in two_packs)
    finish(table, 10, data=first)
    finish(table, 50, data=second)
    api.table(table, api.Options(data=first, seeds=1))
    stored = DEFINITION.read_bytes()
    for target in (table, "mine", DEFINITION):
        for command in (api.table, api.plot):
            command(target, api.Options(data=second, seeds=2))
        assert values(target, data=second, seeds=2) == [[50, 51]]
    assert DEFINITION.read_bytes() == stored and values("mine") == [[10, 11, 12]]


def test_the_data_option_chooses_a_childs_pack_and_its_parents(two_packs):
    parent = SPEC.replace(data="first", **TRANSFORM)
    table = table_of(parent.replace(data="then", parent=parent))
    choices = [{"first": first, "then": then} for first in two_packs for then in two_packs]
    for number, data in enumerate(choices):
        finish(table, 10 * number, data=data)
    api.table(table, api.Options(data=choices[1]))
    for target in (table, "mine"):
        assert [values(target, data=data) for data in choices] == [[[0]], [[10]], [[20]], [[30]]]
    assert values("mine", data={"then": two_packs[1]}) == [[10]]


@pytest.mark.parametrize("command", [api.table, api.plot, api.export, lambda *given: api.reproduce(*given)])
def test_another_files_table_of_the_same_name_is_refused_before_anything_is_written(command):
    api.table(write_grid("ann/grid.py", model="dense-tiny"), api.Options())
    before = {path: path.read_bytes() for path in RESULTS.rglob("*.*")}
    with pytest.raises(UserError, match="another table is stored under the name mine"):
        command(write_grid("bob/grid.py", model="dense-tiny", epochs=3), api.Options())
    assert {path: path.read_bytes() for path in RESULTS.rglob("*.*")} == before


@pytest.mark.parametrize("written_by", ["this version", "0.1.0"])
def test_a_table_follows_the_edits_of_its_own_file(written_by):
    api.table(write_grid(model="dense-tiny"), api.Options())
    if written_by == "0.1.0":
        write_json(DEFINITION, {name: value for name, value in read_json(DEFINITION).items() if name != "source"})
    api.table(write_grid(model="dense-tiny", epochs=3), api.Options())
    assert {cell["spec"]["epochs"] for cell in read_json(DEFINITION)["cells"]} == {3}


def test_tables_from_python_and_built_in_ones_keep_their_names():
    api.table(table_of(SPEC), api.Options())
    with pytest.raises(UserError, match="another table is stored"):
        api.table(table_of(SPEC.replace(epochs=3), title="Other"), api.Options())
    with pytest.raises(UserError, match="two different tables are named new"):
        api.table([table_of(SPEC, "new"), table_of(SPEC.replace(epochs=3), "new")], api.Options())
    for name in ("demo", "demo-small"):
        with pytest.raises(UserError, match="name of a built-in table"):
            api.table(table_of(SPEC, name), api.Options())
    assert api.table(TABLES["demo"]("paper").with_seeds(7), api.Options())


def test_sweeps_of_two_run_files_with_one_name_do_not_replace_each_other():
    def sweep(folder, **changes):
        file = write_run(f"{folder}/run.toml", model="dense-tiny", **changes)
        return api.sweep(file, api.Options(), api.Search((16,)), 1, lambda grid: None)

    api.table(sweep("a"), api.Options())
    with pytest.raises(UserError, match="stored under the name sweep-run"):
        sweep("b", epochs=3)


def test_run_files_and_ids_make_one_table_with_each_rows_own_data(two_packs):
    files = [
        write_run(f"{name}/run.toml", model="dense-tiny", data=str(pack))
        for name, pack in zip("ab", two_packs, strict=True)
    ]
    finish(files[0], 10, seeds=2)
    finish(files[1], 50)
    ids = [api.plan(file, api.Options()).runs[0].task.run.id for file in files]
    assert values(files) == values(ids) == values([each[:-4] for each in ids]) == [[10], [50]]
    assert values(files, seeds=2) == [[10, 11], [50]]
    with pytest.raises(UserError, match="start of several"):
        values(ids[0][:6])
    curves = next(
        path
        for path in api.plot([file.resolve() for file in files], api.Options())
        if path.name.endswith("-curves.csv")
    )
    assert ",b/run.toml,validation,2,50," in curves.read_text()
    assert api.table(files[:1], api.Options()) != api.table(files[1:], api.Options())
    assert not DEFINITION.parent.exists()
