"""What the command line, jobs/ and analysis/ call. Nothing here imports torch."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from largebatch.cost.model import kind_of
from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.grid_plan import plan_grids
from largebatch.launch import budget, own_model
from largebatch.launch import cancel as cancelling
from largebatch.launch import predict as forecasting
from largebatch.launch.hardware import setup_of
from largebatch.launch.join import run_in_seat
from largebatch.launch.plan import Plan, PlannedRun, Wishes, make_plan
from largebatch.launch.seat import Seat
from largebatch.launch.slurm import NoAnswer
from largebatch.launch.status import ACTIVE, RunStatus, of_other_model, statuses, statuses_as_asked, with_existing_runs
from largebatch.launch.submit import Guards, Submission, submit
from largebatch.papers.table import Cell, Claim, Scale, Table
from largebatch.profile import usable_cores
from largebatch.report import definitions, run_table
from largebatch.report.scores import Scorer, Scores
from largebatch.report.sweep import ACCURACY, Search, Sweep
from largebatch.report.timings import Whereabouts
from largebatch.runfile import Request
from largebatch.spec import RunSpec
from largebatch.store import Store
from largebatch.targets import (
    Grid,
    Options,
    Target,
    as_list,
    grids,
    origin_of,
    require_data_used,
    run_grid,
    run_request,
    tables_with_runs,
    with_other_models,
)

__all__ = [
    "Cell",
    "Claim",
    "Guards",
    "Options",
    "Plan",
    "RunSpec",
    "RunsFailed",
    "Scale",
    "Search",
    "Table",
    "Wishes",
    "cancel",
    "export",
    "plan",
    "plot",
    "predict",
    "report",
    "reproduce",
    "status",
    "submit",
    "sweep",
    "table",
    "tables_with_runs",
]

POLL_S = (1.0, 30.0)  # between looks at the queue, growing
Targets = Sequence[Target] | Target


class RunsFailed(UserError):
    """Some runs did not come as far as was asked."""

    def __init__(self, message: str, runs: Sequence[RunStatus] = ()) -> None:
        super().__init__(message)
        self.runs = runs


def plan(targets: Targets, options: Options) -> Plan:
    """Which runs the targets need and where each would go. It changes nothing, and needs no data or SLURM."""
    profile = options.profile()
    return plan_grids(grids(as_list(targets), options, profile.data), options, profile)


def plan_run(path: Path, options: Options) -> Plan:
    """The plan for a run file or a run's folder. Its last run is that one, and the others are its parents."""
    profile = options.profile()
    return plan_grids([run_grid(Path(path), options, profile.data)], options, profile)


def plan_repeat(path: Path, options: Options) -> tuple[Plan, Plan]:
    """Plans for a run as it stands, and for the same run in a results folder that has not finished it."""
    original = options.store.named_run(path)
    if not original:
        raise UserError(f"{path} is no run's folder or id")
    folders = (options.store.root / "repeats" / str(number) for number in itertools.count(1))
    fresh = next(each for each in folders if not Store(each).run(original.id).result())
    as_it_stands = plan_run(original.path, replace(options, results=original.path.parents[1]))
    return with_existing_runs(as_it_stands), plan_run(original.path, replace(options, results=fresh))


def join(path: Path, options: Options, guards: Guards, seat: Seat) -> list[RunStatus]:
    """Be one rank of a run that srun or torchrun started. Rank 0 returns the run's state."""
    profile = options.profile()
    # The launcher has placed the ranks, and has given this one its cores or a share of the node's.
    given = (
        int(os.environ.get("SLURM_CPUS_PER_TASK", 1)) if seat.launch_id else usable_cores() * seat.nodes // seat.ranks
    )
    request = run_request(path, options, profile.data)
    require_data_used([request.spec], options)
    if options.wishes.ranks not in (None, seat.ranks):
        raise UserError(f"--ranks {options.wishes.ranks}: {seat.ranks} ranks were started")
    if request.spec.timing:
        raise UserError(f"{path}: a timing starts its own ranks. Run this without srun or torchrun.")
    limit = max(seat.ranks, request.spec.workers or 0)
    site = profile.replace(scheduler="slurm", max_ranks=limit, ranks_per_node=1, cpus_per_node=max(1, given))
    grid = make_plan([(path.name, request)], site, options.store, replace(options.wishes, ranks=seat.ranks))
    if request.spec.measure and seat.ranks > 1:
        raise UserError(f"{path}: a measure takes one rank, and {seat.ranks} were started")
    if request.spec.workers not in (None, seat.ranks):
        raise UserError(f"{path}: sync has workers = {request.spec.workers}, and {seat.ranks} ranks were started")
    if absent := [planned.task.run for planned in grid.runs[:-1] if not planned.task.run.result()]:
        raise UserError(f"{path}: its parent {absent[0].id} has yet to be trained. Run this without srun or torchrun.")
    return run_in_seat(replace(grid, runs=grid.runs[-1:]), guards, seat)


def status(targets: Targets, options: Options) -> list[RunStatus]:
    return statuses_as_asked(with_existing_runs(plan(targets, options)))


def cancel(targets: Targets, options: Options) -> list[str]:
    """Cancel the jobs of the targets' runs, and of what the same files held when they were submitted. Returns the
    jobs' ids."""
    asked_from = [origin_of(target, options) for target in as_list(targets)]
    try:
        stems = [planned.stem for planned in plan(targets, options).runs]
    except Exception:  # an edit may have broken a file, and a Python file may raise anything
        if not all(cancelling.has_jobs_from(options.store, origin) for origin in asked_from):
            raise
        stems = []
    return cancelling.cancel(options.store, stems, asked_from)


def run(
    grid: Plan, guards: Guards, watch: Callable[[list[RunStatus]], None] = lambda runs: None
) -> tuple[Submission, list[RunStatus]]:
    """Submit, and wait until no run is queued or running. `watch` gets the runs' states meanwhile."""

    model = budget.model_of(grid)

    def tick() -> None:
        with suppress(NoAnswer):
            watch(statuses(grid, model))

    first = submission = submit(grid, guards, tick)
    pause = POLL_S[0]
    while True:
        with suppress(NoAnswer):  # the jobs go on, and the next look may get an answer
            current = statuses(grid, model)
            watch(current)
            if not submission.left_out and not any(each.state in ACTIVE for each in current):
                return first, [_as_submitted(each, first, grid.store) for each in current]
            if waiting := [each for each in grid.runs if each.task.run.id in submission.left_out]:
                submission = submit(replace(grid, runs=waiting), replace(guards, same_model=False))
        time.sleep(pause)
        pause = min(pause * 1.05, POLL_S[1])


def _as_submitted(status: RunStatus, submission: Submission, store: Store) -> RunStatus:
    """While a run waited, another command may have given it another version of the user's model."""
    asked, trained = submission.models.get(status.run), store.run(status.run).source_digests()
    return of_other_model(status) if asked and trained and asked not in trained else status


def require_done(grid: Plan, runs: Sequence[RunStatus]) -> None:
    """Raise `RunsFailed` unless each run has come as far as the plan asks. Divergence is a result."""
    arrived = {planned.task.run.id for planned in grid.runs if planned.task.settled}
    if unfinished := [run for run in runs if run.run not in arrived or run.state == "other-model"]:
        heading = f"{len(unfinished)} of {len(runs)} runs did not finish:"
        advice = "See `largebatch logs RUN_ID`. Repeating the command resumes."
        raise RunsFailed("\n".join([heading, *(run.outcome for run in unfinished), advice]), unfinished)


def run_to_end(grid: Plan, guards: Guards | None = None) -> None:
    require_done(grid, run(grid, guards or Guards())[1])


def _distinct_training(grid: Plan) -> list[PlannedRun]:
    """One run for each speed and length."""
    runs: dict[object, PlannedRun] = {}
    for each in grid.runs:
        if not ((spec := each.task.spec).measure or spec.timing):
            runs.setdefault((kind_of(spec), spec.batch, spec.epochs, spec.sync, spec.dense_batch), each)
    if not runs:
        raise UserError("there is no training run to predict: name a run file, or a table that trains")
    return list(runs.values())


def plan_timings(targets: Targets, options: Options) -> Plan:
    """The timings that fit the cost model to the targets' runs on this site."""
    grid = plan(targets, options)
    if grid.obstacles:
        raise UserError("\n".join(grid.obstacles))
    kinds = {kind_of(each.task.spec): each for each in reversed(_distinct_training(grid))}
    requests = [
        (
            f"{spec.model}, batch {spec.batch}",
            Request(spec, each.task.pack, each.task.module_folders, model_files=each.task.model_files),
        )
        for each in kinds.values()
        for spec in forecasting.timings_for(each.task.spec, grid.profile, each.data.train_images if each.data else 0)
    ]
    return make_plan(requests, grid.profile, grid.store, options.wishes)


def predict(targets: Targets, options: Options, batches: Sequence[int] = ()) -> list[forecasting.Prediction]:
    """For each distinct run of the targets, at each of `batches` or else at its own."""
    grid = plan(targets, options)
    model, resized = budget.model_of(grid), []
    for each in _distinct_training(grid):
        spec = each.task.spec
        if not (each.total_steps and (each.data or each.footprint)):
            raise UserError("\n".join(grid.obstacles))
        for batch in batches or [spec.batch]:
            resized.append(forecasting.at_batch(each, batch))
    predictions = []
    for each in _distinct_training(replace(grid, runs=resized)):
        spec = each.task.spec
        if not (work := model.work(spec, each.footprint)):
            with tempfile.TemporaryDirectory() as workspace:
                work = model.work(spec, own_model.check_model(each.task, Path(workspace)).footprint)
        assert work
        predictions.append(forecasting.predict(each, grid.profile, model, work))
    return predictions


def _scorer(options: Options) -> Scorer:
    """Packs given with `data` say which data is meant."""
    named = options.profile().data if options.cluster else options.packs
    meant = {
        name: read_header(pack).fingerprint for name, pack in named.items() if name in options.data or pack.exists()
    }
    here = Whereabouts(cache(lambda: setup_of(options.profile(), options.wishes.choices)), bool(options.cluster))
    return Scorer(options.store, meant, here)


def _grids_to_score(targets: Targets, options: Options) -> list[Grid]:
    """The run files and ids among the targets make one table."""
    found = [with_other_models(grid, options) for grid in grids(as_list(targets), options, options.profile().data)]
    cells = {cell.row: cell for grid in found if grid.is_run for cell in grid.table.cells}
    tables = [grid for grid in found if not grid.is_run]
    return [*tables, Grid(run_table.table_of(list(cells.values())))] if cells else tables


def scores(targets: Targets, options: Options) -> list[Scores]:
    """For a table, it needs only the results folder."""
    scorer = _scorer(options)
    return [scorer.score(grid.as_asked(options)) for grid in _grids_to_score(targets, options)]


def _scores_to_write(targets: Targets, options: Options, keep: bool = True) -> list[Scores]:
    """With `keep`, a table that is not built in leaves its definition, for `make tables`, `report` and `export`.
    That is the table as it is defined, whatever the options show of it."""
    store, scorer, found = options.store, _scorer(options), _grids_to_score(targets, options)
    definitions.require_own_names([grid.table for grid in found], store)
    all_scores = [scorer.score(grid.as_asked(options)) for grid in found]
    for grid, scored in zip(found, all_scores, strict=True):
        if keep and not (grid.stored and definitions.path_of(store, grid.table.file_stem).exists()):
            definitions.keep(replace(grid.table, fingerprints=scored.table.fingerprints), store)
    return all_scores


def written_tables(targets: Targets, options: Options) -> list[tuple[Scores, list[Path]]]:
    """Write the tables. Returns each one's scores and files."""
    from largebatch.report.tables import write_table

    return [(scored, write_table(scored, options.store)) for scored in _scores_to_write(targets, options)]


def table(targets: Targets, options: Options) -> list[Path]:
    return [path for _, paths in written_tables(targets, options) for path in paths]


def plot(targets: Targets, options: Options) -> list[Path]:
    from largebatch.report.figures import write_figures

    return write_figures(_scores_to_write(targets, options), options.store)


def report(targets: Targets, options: Options) -> Path:
    from largebatch.report.page import write_page

    return write_page(scores(targets, options), options.store.root / "report.html")


def export(targets: Targets, options: Options, path: Path | None = None, with_paths: bool = False) -> Path:
    from largebatch.report.export import write_archive

    all_scores = _scores_to_write(targets, options, keep=False)
    usual = options.store.root / "exports" / f"{all_scores[0].table.file_stem}.zip"
    return write_archive(all_scores, options.store, Path(path or usual), with_paths)


def reproduce(targets: Targets, options: Options, guards: Guards | None = None) -> list[Path]:
    """Submit, wait, and write the tables and figures. Then it raises `RunsFailed` if any run did not finish."""
    grid = plan(targets, options)
    _, runs = run(grid, guards or Guards())
    paths = table(targets, options) + plot(targets, options)
    require_done(grid, runs)
    return paths


def sweep(
    path: Path,
    options: Options,
    search: Search,
    seeds: int = 3,
    train: Callable[[Plan], object] = run_to_end,
) -> Table:
    """Have `train` run each round of trials, and return the sweep's table."""
    profile = options.profile()
    path = Path(path)
    request = run_request(path, options, profile.data)
    require_data_used([request.spec], options)
    if request.spec.detects or request.spec.timing or request.spec.measure:
        raise UserError(f"{path}: sweep compares top-1 errors, so it needs a run that trains a classifier")
    given = make_plan([(path.name, request)], profile, options.store, options.wishes)
    if given.obstacles or not (data := given.runs[-1].data):
        raise UserError("\n".join(given.obstacles))
    study = Sweep(path.stem, request.spec, data, search, seeds)
    trained: set[str] = set()
    while True:
        found = replace(study.table(Scorer(options.store)), source=definitions.source_of(path, options.store))
        definitions.require_own_names([found], options.store)
        runs = sorted(found.runs(only=ACCURACY), key=lambda each: each[0])
        if trained >= (hashes := {spec.hash for _, _, spec in runs}):
            return found
        requests = [(label.replace(f", {ACCURACY}", ""), request.for_spec(spec)) for _, label, spec in runs]
        train(replace(make_plan(requests, profile, options.store, options.wishes), tables=[found]))
        trained |= hashes
