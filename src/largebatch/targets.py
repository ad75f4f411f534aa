"""What a command's names stand for: tables, and the requests for their runs."""

import itertools
import os
import runpy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from largebatch.catalogue import DATA_SETS
from largebatch.errors import UserError, unknown
from largebatch.launch.origins import Origin
from largebatch.launch.plan import EarlierRevision, Wishes, mark_earlier
from largebatch.papers import TABLES
from largebatch.papers.table import MAX_SEEDS, NAMED_RUNS, SCALES, Cell, Scale, Table
from largebatch.pins.record import edited_files, latest_revisions
from largebatch.profile import Profile, load_profile, this_machine
from largebatch.report import definitions, run_table
from largebatch.report.scores import lineage
from largebatch.runfile import (
    Request,
    known_packs,
    load_run_file,
    load_run_folder,
    request_for,
    request_with_paths,
)
from largebatch.settings import describe
from largebatch.spec import PACK_BY_PATH, RunSpec
from largebatch.store import Store

# A table, its name, a Python file that defines `tables(scale)`, a stored definition, a run file, or a run's
# folder, id or the start of its id.
Target = Table | str | Path


@dataclass(frozen=True)
class Options:
    scale: Scale = "paper"
    cluster: Path | None = None
    data: Mapping[str, Path] = field(default_factory=dict)
    only: str | None = None  # keep the cells whose row or column holds this text
    seeds: int | None = None
    results: Path = Path("results")
    wishes: Wishes = field(default_factory=Wishes)

    def __post_init__(self) -> None:
        if self.scale not in SCALES:
            raise UserError(unknown("scale", self.scale, SCALES))
        if self.seeds is not None and not (isinstance(self.seeds, int) and 1 <= self.seeds <= MAX_SEEDS):
            raise UserError(f"seeds must be between 1 and {MAX_SEEDS}, not {self.seeds!r}")
        if not isinstance(self.data, Mapping):
            raise UserError(f"data should give a pack for each name, such as {{'imagenet': {str(self.data)!r}}}")

    @property
    def store(self) -> Store:
        return Store(Path(self.results).expanduser().resolve())

    @property
    def packs(self) -> dict[str, Path]:
        """Those given with `data`."""
        return {name: Path(pack).expanduser().resolve() for name, pack in self.data.items()}

    def profile(self) -> Profile:
        """The site, with the packs that the command line adds."""
        profile = load_profile(Path(self.cluster)) if self.cluster else this_machine()
        return profile.replace(data=known_packs(profile.data | self.packs))


@dataclass(frozen=True)
class Grid:
    """A table as it is defined, with the paths that its specs leave out. A single run is a table of one cell."""

    table: Table
    folders: tuple[Path, ...] = ()  # where its model is looked for; none for a stored table
    located: Mapping[tuple[str, str], Request] = field(default_factory=dict)  # of the cells that name their own files
    stored: bool = False  # it was read from a stored definition, which it never rewrites
    origin: Origin | None = None

    @property
    def is_run(self) -> bool:
        return self.table.source == NAMED_RUNS and not self.stored

    @cached_property
    def latest(self) -> dict[str, int]:
        return latest_revisions(spec for cell in self.table.cells for spec in with_ancestors(cell.spec))

    def as_asked(self, options: Options) -> Table:
        return self.table if options.seeds is None else self.table.with_seeds(options.seeds)

    def request(self, cell: Cell, spec: RunSpec, packs: Mapping[str, Path]) -> Request:
        """For one of the cell's seeds."""
        if cell.place in self.located:
            return mark_earlier(self.located[cell.place].for_spec(spec), self.latest)
        request = mark_earlier(request_for(spec, packs, self.folders or (Path.cwd(),)), self.latest)
        stored_data = None if request.pack else self.table.fingerprints.get(lineage(spec))
        request = replace(request, pinned_data=cell.fingerprint or stored_data)
        return request if self.folders else _as_recorded(request)


def _as_recorded(request: Request) -> Request:
    return replace(request, as_recorded=True, parents=tuple(map(_as_recorded, request.parents)))


def as_list(targets: Sequence[Target] | Target) -> list[Target]:
    return [targets] if isinstance(targets, Table | str | Path) else list(targets)


def grids(targets: Sequence[Target], options: Options, packs: Mapping[str, Path]) -> list[Grid]:
    found = []
    paths = [Path(target) for target in targets if not isinstance(target, Table)]
    for target in targets:
        if isinstance(target, Table) or not is_run(target, options):
            made = _table_grids(target, options, packs)
        else:
            made = [_run_grid(Path(target), _label(Path(target), paths), options, packs)]
        found += [replace(grid, origin=origin_of(target, options)) for grid in made]
    _require_options_apply(found, options)
    return found


def _label(path: Path, all_paths: Sequence[Path]) -> str:
    """Its name, and as many folders as tell it from the others of that name."""
    folders = [other.resolve().parent for other in all_paths if other.name == path.name]
    return os.path.relpath(path.resolve().parent / path.name, os.path.commonpath(folders))


def _require_options_apply(found: Sequence[Grid], options: Options) -> None:
    if found and all(grid.is_run for grid in found):
        run = found[0].table.cells[0].row
        if options.scale != "paper":
            raise UserError(f"--scale is for tables, and {run} is one run, which has no other scale")
        if options.only:
            raise UserError(f"--only chooses among a table's cells, and {run} is one run")
    require_data_used([cell.spec for grid in found for cell in grid.table.cells], options)


def run_request(target: Path, options: Options, packs: Mapping[str, Path]) -> Request:
    if run := options.store.named_run(target):
        return load_run_folder(run, packs)
    if target.is_dir():
        raise UserError(f"{target} is neither a run file nor a run's folder")
    return load_run_file(target, packs)


def run_grid(target: Path, options: Options, packs: Mapping[str, Path]) -> Grid:
    """For the commands that take a single run."""
    grid = _run_grid(target, target.name, options, packs)
    _require_options_apply([grid], options)
    return replace(grid, origin=origin_of(target, options))


def _run_grid(target: Path, label: str, options: Options, packs: Mapping[str, Path]) -> Grid:
    request, run = run_request(target, options, packs), options.store.named_run(target)
    if run:
        cell = run_table.cell_of(run.id, request.spec, run.id.partition("-")[2])
        # A run from another results folder stands for its own model, which this folder's namesake may not have.
        request = replace(request, as_recorded=run.path == options.store.run(run.id).path.resolve())
    else:
        cell = run_table.cell_of(label, request.spec, request.fingerprint)
    return Grid(
        run_table.table_of([cell]), () if request.as_recorded else request.module_folders, {cell.place: request}
    )


def _table_grids(target: Target, options: Options, packs: Mapping[str, Path]) -> list[Grid]:
    here = (Path.cwd(),)
    if isinstance(target, Table):
        table = _at_scale(target, options.scale)
        return [_with_pack_paths(table, here, options.store, packs) if table.source is None else Grid(table)]
    if str(target) in TABLES:
        return [Grid(TABLES[str(target)](options.scale), here)]
    if Path(target).suffix == ".py":
        folders = tuple(dict.fromkeys([Path(target).resolve().parent, *here]))
        source = definitions.source_of(Path(target), options.store)
        defined = [replace(table, source=source) for table in _tables_in(Path(target), options.scale)]
        return [_with_pack_paths(table, folders, options.store, packs) for table in defined]
    if path := _stored_path(target, options):
        return [Grid(_at_scale(definitions.load(path), options.scale), stored=True)]
    stored = (path.stem for path in definitions.stored(options.store))
    raise UserError(unknown("table", str(target), [*TABLES, *stored]))


def _with_pack_paths(table: Table, folders: tuple[Path, ...], store: Store, packs: Mapping[str, Path]) -> Grid:
    """A spec's `data` may be a pack's path, as in a run file. A word under which runs are stored stays a name."""
    unknown_cells = [cell for cell in table.cells if set(_data_names(cell.spec)) - {*packs, *DATA_SETS}]
    trained = [cell.spec for cell in unknown_cells if any(store.find(spec.hash) for spec in cell.specs())]
    names = {name for spec in trained for name in _data_names(spec)} - {PACK_BY_PATH}
    located, cells = {}, []
    for cell in table.cells:
        if request := request_with_paths(cell.spec, packs, folders, names):
            located[cell.place] = request
            cell = replace(cell, spec=request.spec, fingerprint=request.fingerprint)
        cells.append(cell)
    return Grid(replace(table, cells=cells), folders, located)


def _data_names(spec: RunSpec) -> Iterator[str]:
    return (each.data for each in with_ancestors(spec))


def with_ancestors(spec: RunSpec) -> Iterator[RunSpec]:
    yield spec
    for parent in spec.parents:
        yield from with_ancestors(parent)


def require_data_used(specs: Sequence[RunSpec], options: Options) -> None:
    """Refuse a pack that no run would read. A list of several published data sets may serve many tables."""
    used = {name for spec in specs for name in _data_names(spec)}
    standing_list = DATA_SETS if len(options.data) > 1 else ()
    for name in options.data if specs else ():
        if name not in used and name not in standing_list:
            raise UserError(f"--data {name}: none of these runs reads {name!r}. They read: {', '.join(sorted(used))}.")


def require_cells(tables: Sequence[Table], only: str) -> None:
    if not any(list(table.labelled_cells(only)) for table in tables):
        rows = dict.fromkeys(cell.row for table in tables for cell in table.cells)
        raise UserError(f"--only: {unknown('row', only, rows)}")


def _stored_path(target: str | Path, options: Options) -> Path | None:
    if Path(target).suffix == ".json":
        return Path(target)
    stems = [f"{target}-{options.scale}", str(target)]
    return next((path for stem in stems for path in definitions.stored(options.store) if path.stem == stem), None)


def _at_scale(table: Table, scale: Scale) -> Table:
    """A table keeps its own scale unless another is asked for."""
    if scale == "small" and table.scale != "small":
        raise UserError(f"{table.name} is given at {table.scale} scale only. Name a file that has it at small scale.")
    return table.smoke() if scale == "smoke" and table.scale != "smoke" else table


def _tables_in(path: Path, scale: Scale) -> list[Table]:
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        define = runpy.run_path(str(path)).get("tables")
        if not callable(define):
            raise UserError(f"{path} must define tables(scale), as jobs/custom_grid.py does")
        found: list[Table] = list(define(scale))
        if scale == "small" and any(table.scale == "paper" for table in found):
            full_size = [table.cells for table in define("paper")]
            # A file may shrink its runs and not tell its tables the scale.
            found = [table if table.cells in full_size else replace(table, scale=scale) for table in found]
    except ValidationError as error:
        raise UserError("\n".join(f"{path}: {problem}" for problem in describe(error))) from None
    return [_at_scale(table, scale) for table in found]


def is_run(target: str | Path, options: Options) -> bool:
    path = Path(target)
    if str(target) in TABLES or path.suffix == ".py" or _stored_path(target, options):
        return False
    return path.suffix.lower() == ".toml" or path.exists() or options.store.named_run(path) is not None


def origin_of(target: Target, options: Options) -> Origin:
    if isinstance(target, Table):
        name = target.name
    else:
        name = str(Path(target).resolve()) if Path(target).suffix.lower() in (".py", ".toml") else str(target)
    selection = (options.only, options.seeds, sorted(options.packs.items()))
    return Origin(name, options.scale, str(selection) if any(selection) else "")


def _of_current_source(request: Request) -> Iterator[Request]:
    """Those of the request and its ancestors that mean the files as they are now, each in its own folders."""
    if not (request.as_recorded or isinstance(request, EarlierRevision)):
        yield request
    for parent in request.parents:
        yield from _of_current_source(parent)


def with_other_models(grid: Grid, options: Options) -> Grid:
    """Mark, in each cell, the versions of the user's model that are not the one in the grid's folders."""
    store = options.store
    cells = []
    for cell, asked in zip(grid.table.cells, grid.as_asked(options).cells, strict=True):
        if grid.folders and any(spec.own_model for spec in with_ancestors(cell.spec)):
            requests = (grid.request(cell, spec, {}) for spec in (*cell.specs(), *asked.specs()))
            current = (each for request in requests for each in _of_current_source(request))
            runs = {(run, each.module_folders) for each in current for run in store.find(each.spec.hash)}
            digests = {each for run, folders in runs if edited_files(run, folders) for each in run.source_digests()}
            cell = replace(cell, other_models=tuple(sorted(digests)))
        cells.append(cell)
    return replace(grid, table=replace(grid.table, cells=cells))


def tables_with_runs(options: Options) -> list[Table]:
    """The stored tables, and the built-in ones at every scale that were written before or add something.

    Tables share runs, so one that has a few runs of another's and no more is left out. A smaller scale among the
    options keeps only the tables of that scale.
    """
    store = options.store
    stored = map(definitions.load, definitions.stored(store))
    # Without any source, a table would count as just made in Python, and be compared with the files here.
    own = {table.file_stem: replace(table, source=table.source or "") for table in stored}
    built_in = [
        definition(scale)
        for scale, definition in itertools.product(SCALES, TABLES.values())
        if (definition.name, scale) != ("demo", "small")  # it has the same runs at two scales
    ]
    hashes: dict[str, set[str]] = {}
    chosen: dict[str, set[str]] = {}
    for table in built_in:
        held = [{spec.hash for spec in cell.specs() if store.find(spec.hash)} for cell in table.cells]
        if any(held) and (stem := table.file_stem) not in own:
            hashes[stem] = set().union(*held)
            if (all(held) and table.scale != "smoke") or (store.root / "tables" / f"{stem}.csv").exists():
                chosen[stem] = hashes[stem]
    for stem in hashes:
        if hashes[stem].difference(*chosen.values()):
            chosen[stem] = hashes[stem]
    found = [table for table in built_in if table.file_stem in chosen] + list(own.values())
    return [table for table in found if options.scale in ("paper", table.scale)]
