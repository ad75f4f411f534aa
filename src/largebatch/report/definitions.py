"""Tables of the user's own, stored as data beside their runs, so that a results folder alone can rebuild them."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from largebatch import privacy
from largebatch.errors import UserError
from largebatch.files import check_format, read_json, write_json
from largebatch.papers import TABLES
from largebatch.papers.table import NAMED_RUNS, SCALES, Table
from largebatch.settings import describe
from largebatch.store import Store, digest

FORMAT = 1


@cache
def _adapter() -> TypeAdapter[Table]:
    return TypeAdapter(Table)


def path_of(store: Store, stem: str) -> Path:
    return store.root / "definitions" / f"{stem}.json"


def stored(store: Store) -> list[Path]:
    return sorted(path_of(store, "*").parent.glob("*.json"))


def as_record(table: Table) -> dict[str, Any]:
    record = _adapter().dump_python(table, mode="json", exclude={"cells": {"__all__": {"spec"}}})
    for values, cell in zip(record["cells"], table.cells, strict=True):
        values["spec"] = cell.spec.as_given()
    return {"format": FORMAT, **record}


def source_of(file: Path, store: Store) -> str:
    """It stays the same in a clone, and names no folder."""
    return digest(os.path.relpath(file.resolve(), store.root))


def _same(one: Table, other: Table) -> bool:
    records = [as_record(replace(table, fingerprints={}, source=None)) for table in (one, other)]
    return records[0] == records[1]


def _as_written(table: Table) -> Table:
    """Without what largebatch found out about its packs and its model."""
    return replace(table, cells=[replace(cell, fingerprint=None, other_models=()) for cell in table.cells])


def _is_edit_of(table: Table, earlier: Table) -> bool:
    if table.source and earlier.source:
        return table.source == earlier.source
    # One of them was made in Python, or stored by version 0.1.0, so only their contents can tell.
    shares_run = bool({cell.spec.hash for cell in table.cells} & {cell.spec.hash for cell in earlier.cells})
    same_places = {cell.place for cell in table.cells} == {cell.place for cell in earlier.cells}
    same_title = table.title == earlier.title
    return shares_run + same_places + same_title >= 2


def _built_in(stem: str) -> Table | None:
    """The built-in table whose files have this name."""
    for scale in SCALES:
        name = stem.removesuffix(f"-{scale}")
        if name in TABLES and (name == stem) == (scale == "paper"):
            return TABLES[name](scale)
    return None


def _runs_by_place(table: Table) -> dict[tuple[str, str], str]:
    return {cell.place: cell.spec.hash for cell in table.cells}


def require_own_names(tables: Sequence[Table], store: Store) -> None:
    """Refuse a table whose definition and files would replace another's."""
    seen: dict[str, Table] = {}
    for table in tables:
        stem, path = table.file_stem, path_of(store, table.file_stem)
        if seen.setdefault(stem, table) is not table and not _same(seen[stem], table):
            raise UserError(f"two different tables are named {stem}. Give one of them another name.")
        earlier = load(path) if path.exists() else None
        if earlier and _same(table, earlier):
            continue
        if built_in := _built_in(stem):
            if _runs_by_place(table) != _runs_by_place(built_in):
                raise UserError(f"{stem} is the name of a built-in table with other runs. Give yours another name.")
        elif earlier and not _is_edit_of(table, earlier):
            raise UserError(
                f"another table is stored under the name {stem}: {earlier.title!r}. Give yours another name (a sweep "
                f"has its run file's), or delete {path} to replace it."
            )


def keep(table: Table, store: Store, launched: bool = False) -> None:
    """Store a table of the user's own that is new or was edited. Only a launch changes which data it is scored on."""
    if table.source == NAMED_RUNS or _built_in(table.file_stem):
        return
    path = path_of(store, table.file_stem)
    if path.exists():
        earlier = load(path)
        if not launched and _same(_as_written(table), _as_written(earlier)):
            return
        ours, theirs = table.fingerprints, earlier.fingerprints
        fingerprints = theirs | ours if launched else ours | theirs
        table = replace(table, fingerprints=fingerprints, source=earlier.source or table.source)
    save(table, store)


def save(table: Table, store: Store) -> None:
    path = path_of(store, table.file_stem)
    if any(privacy.private_arguments(cell.spec) for cell in table.cells):
        privacy.ignore(path)
    write_json(path, as_record(table))


def load(path: Path) -> Table:
    record = read_json(path)
    check_format(path, record, FORMAT)
    try:
        return _adapter().validate_python({field.name: record.get(field.name) for field in fields(Table)})
    except ValidationError as error:
        raise UserError(f"{path} is damaged: {describe(error)[0]}") from None
