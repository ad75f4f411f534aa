"""From the tables and runs that a command names to one plan."""

from collections.abc import Sequence
from dataclasses import replace

from largebatch.errors import UserError
from largebatch.launch.origins import Origin
from largebatch.launch.plan import Plan, make_plan
from largebatch.papers.table import Table
from largebatch.placement import timed_rank_limit
from largebatch.privacy import private_arguments
from largebatch.profile import Profile
from largebatch.report.scores import lineage
from largebatch.runfile import Request
from largebatch.spec import RunSpec
from largebatch.store import Run
from largebatch.targets import Grid, Options, require_cells, with_ancestors

COSTLY_IMAGES = 1_000_000
COSTLY_DETECTION_IMAGES = 100_000


def plan_grids(grids: Sequence[Grid], options: Options, profile: Profile) -> Plan:
    if not grids:
        raise UserError("name a table, a run file or a run")
    if options.only:
        require_cells([grid.table for grid in grids if not grid.is_run], options.only)
    requests: list[tuple[int, str, Request]] = []
    origins: dict[str, list[Origin]] = {}
    needs_cluster, out_of_reach = [], set()
    for grid in grids:
        table, own_runs = grid.as_asked(options), _own_model_runs(grid, options)
        for cell_label, cell in table.labelled_cells("" if grid.is_run else options.only or ""):
            for offset, spec in enumerate(cell.specs()):
                if not grid.is_run and table.scale == "paper" and not options.cluster and _is_costly(spec):
                    needs_cluster.append(table.name)
                if not grid.is_run and spec.timing and spec.timing.ranks > timed_rank_limit(profile):
                    out_of_reach.add(spec.timing.ranks)
                    continue
                label = cell_label if grid.is_run and cell.seeds == 1 else f"{cell_label}, seed {spec.seed}"
                label = f"{table.name}: {label}" if len(grids) > 1 and not grid.is_run else label
                requests.append((offset, label, _with_peers(grid.request(cell, spec, profile.data), own_runs)))
                origins[label] = _origins(grid)
    ordered = [(label, request) for _, label, request in sorted(requests, key=lambda item: item[0])]
    made = make_plan(ordered, profile, options.store, options.wishes, origins)
    made.tables.extend(_with_planned_data(grid.table, made) for grid in grids if not (grid.is_run or grid.stored))
    if options.wishes.stop_after and made.runs and all(planned.task.spec.timing for planned in made.runs):
        raise UserError("--stop-after pauses training, and these runs are all timings")
    if out_of_reach:
        counts = ", ".join(map(str, sorted(out_of_reach)))
        made.notes.append(f"Timings on {counts} ranks are left out: a run gets {timed_rank_limit(profile)} here.")
    if any(private_arguments(planned.task.spec) for planned in made.runs):
        made.notes.append("git will ignore the runs whose model_args name an account or a host; use relative paths.")
    if needs_cluster:
        made.obstacles.insert(
            0,
            f"cluster: {needs_cluster[0]} at paper scale takes many GPU-hours, and no cluster was named. Pass "
            "--cluster FILE (make: CLUSTER=FILE; examples are in jobs/clusters/), or try it here with "
            "--scale small (make: SCALE=small).",
        )
    return made


def _is_costly(spec: RunSpec) -> bool:
    """Whether the run, or a parent that it needs, trains on one of the large published data sets."""
    for each in with_ancestors(spec):
        counts = each.data_set.counts
        if counts and counts[0] > (COSTLY_DETECTION_IMAGES if each.detects else COSTLY_IMAGES):
            return True
    return False


def _origins(grid: Grid) -> list[Origin]:
    """A table is cancelled by its file or by its name."""
    if grid.origin is None:
        return []
    return [grid.origin] if grid.is_run else [grid.origin, replace(grid.origin, target=grid.table.name)]


def _own_model_runs(grid: Grid, options: Options) -> dict[tuple[str, int], list[Run]]:
    """The table's runs so far by model and revision, those that the options leave out included."""
    store = options.store
    found: dict[tuple[str, int], dict[Run, None]] = {}
    for cell in (*grid.table.cells, *grid.as_asked(options).cells):
        specs = (each for spec in cell.specs() for each in with_ancestors(spec)) if cell.spec.own_model else ()
        for spec in specs:
            found.setdefault((spec.model, spec.revision), {}).update(dict.fromkeys(store.find(spec.hash)))
    return {model: list(runs) for model, runs in found.items()}


def _with_peers(request: Request, own_runs: dict[tuple[str, int], list[Run]]) -> Request:
    """Runs on other data never share a table with it."""
    runs = own_runs.get((request.spec.model, request.spec.revision), [])
    fingerprint = request.fingerprint if runs else None
    return replace(request, peers=(*request.peers, *(run for run in runs if run.fingerprint == fingerprint)))


def _with_planned_data(table: Table, plan: Plan) -> Table:
    data_by_hash = {planned.task.spec.hash: planned.data.fingerprint for planned in plan.runs if planned.data}
    specs = (cell.spec for cell in table.cells if not cell.fingerprint)
    planned = {lineage(spec): data_by_hash[spec.hash] for spec in specs if spec.hash in data_by_hash}
    return replace(table, fingerprints=table.fingerprints | planned)
