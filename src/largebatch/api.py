"""What the command line, jobs/ and analysis/ call. Nothing here imports torch."""

import itertools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from largebatch.cost.model import kind_of
from largebatch.data.header import read_header
from largebatch.errors import UserError, unknown
from largebatch.launch import budget, own_model
from largebatch.launch import predict as forecasting
from largebatch.launch.hardware import setup_of
from largebatch.launch.join import run_in_seat
from largebatch.launch.plan import Plan, PlannedRun, Wishes, make_plan
from largebatch.launch.seat import Seat
from largebatch.launch.slurm import NoAnswer
from largebatch.launch.status import ACTIVE, RunStatus, statuses, with_existing_runs
from largebatch.launch.submit import Guards, Submission, submit
from largebatch.papers import TABLES
from largebatch.papers.table import Cell, Claim, Scale, Table
from largebatch.placement import timed_rank_limit
from largebatch.profile import usable_cores
from largebatch.report import definitions
from largebatch.report.scores import Scorer, Scores
from largebatch.report.sweep import ACCURACY, Search, Sweep
from largebatch.report.timings import Whereabouts
from largebatch.runfile import Request, load_run_file, load_run_folder, request_for
from largebatch.spec import RunSpec
from largebatch.store import Run, Store
from largebatch.targets import Options, Target, is_run, tables, tables_with_runs

__all__ = [
    "Cell",
    "Claim",
    "Guards",
    "Options",
    "Plan",
    "RunSpec",
    "Scale",
    "Search",
    "Table",
    "Wishes",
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


def _run_request(target: Path, options: Options, packs: Mapping[str, Path]) -> Request:
    folder = target if target.exists() else options.store.run(str(target)).path
    if not folder.is_dir():
        return load_run_file(target, packs)
    if not (folder / "spec.json").exists():
        raise UserError(f"{target} is neither a run file nor a run's folder")
    return load_run_folder(Run(folder.resolve()), packs)


def plan(targets: Sequence[Target], options: Options) -> Plan:
    """Which runs the targets need and where each would go. It changes nothing, and needs no data or SLURM."""
    profile = options.profile()
    requests: list[tuple[int, str, Request]] = []
    rows, needs_cluster, out_of_reach = [], [], set()
    for target in targets:
        if not isinstance(target, Table) and is_run(target, options):
            requests.append((0, Path(target).name, _run_request(Path(target), options, profile.data)))
            continue
        folders = (Path.cwd(),) if isinstance(target, Table) else (Path(target).resolve().parent, Path.cwd())
        for each in tables(target, options):
            rows += [cell.row for cell in each.cells]
            for offset, label, spec in each.runs(options.only or ""):
                if each.scale == "paper" and not options.cluster and _is_costly(spec):
                    needs_cluster.append(each.name)
                if spec.timing and spec.timing.ranks > timed_rank_limit(profile):
                    out_of_reach.add(spec.timing.ranks)
                    continue
                named = f"{each.name}: {label}" if len(targets) > 1 else label
                requests.append((offset, named, request_for(spec, profile.data, folders)))
    if not requests and not out_of_reach:
        raise UserError(f"--only: {unknown('row', options.only, dict.fromkeys(rows))}")
    ordered = [(label, request) for _, label, request in sorted(requests, key=lambda item: item[0])]
    made = make_plan(ordered, profile, options.store, options.wishes)
    if out_of_reach:
        counts = ", ".join(map(str, sorted(out_of_reach)))
        made.notes.append(f"Timings on {counts} ranks are left out: a run gets {timed_rank_limit(profile)} here.")
    if needs_cluster:
        made.obstacles.insert(
            0,
            f"cluster: {needs_cluster[0]} at paper scale takes many GPU-hours, and no cluster was named. Pass "
            "--cluster FILE (make: CLUSTER=FILE; examples are in jobs/clusters/), or try it here with "
            "--scale small (make: SCALE=small).",
        )
    return made


def plan_run(path: Path, options: Options) -> Plan:
    """The plan for a run file or a run's folder. Its last run is that one, and the others are its parents."""
    profile = options.profile()
    return make_plan([(path.name, _run_request(path, options, profile.data))], profile, options.store, options.wishes)


def plan_repeat(path: Path, options: Options) -> tuple[Plan, Plan]:
    """Plans for a run as it stands, and for the same run in a results folder that has not finished it."""
    folder = (path if path.exists() else options.store.run(str(path)).path).resolve()
    if not (folder / "spec.json").exists():
        raise UserError(f"{path} is no run's folder or id")
    original = with_existing_runs(plan_run(folder, replace(options, results=folder.parents[1])))
    if not original.obstacles and not folder.name.startswith(original.runs[-1].stem):
        raise UserError(f"{original.runs[-1].task.pack} is not the data of run {folder.name}; pass that with --data")
    folders = (options.store.root / "repeats" / str(number) for number in itertools.count(1))
    fresh = next(each for each in folders if not Store(each).run(folder.name).result())
    return original, plan_run(folder, replace(options, results=fresh))


def join(path: Path, options: Options, guards: Guards, seat: Seat) -> list[RunStatus]:
    """Be one rank of a run that srun or torchrun started. Rank 0 returns the run's state."""
    profile = options.profile()
    # The launcher has placed the ranks, and has given this one its cores or a share of the node's.
    given = (
        int(os.environ.get("SLURM_CPUS_PER_TASK", 1)) if seat.launch_id else usable_cores() * seat.nodes // seat.ranks
    )
    request = _run_request(path, options, profile.data)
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


def _is_costly(spec: RunSpec) -> bool:
    counts = spec.data_set.counts
    return counts is not None and counts[0] > 1_000_000


def status(targets: Sequence[Target], options: Options) -> list[RunStatus]:
    return statuses(with_existing_runs(plan(targets, options)))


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
                return first, current
            if waiting := [each for each in grid.runs if each.task.run.id in submission.left_out]:
                submission = submit(replace(grid, runs=waiting), guards)
        time.sleep(pause)
        pause = min(pause * 1.05, POLL_S[1])


def _distinct_training(grid: Plan) -> list[PlannedRun]:
    """One run for each speed and length."""
    runs: dict[object, PlannedRun] = {}
    for each in grid.runs:
        if not ((spec := each.task.spec).measure or spec.timing):
            runs.setdefault((kind_of(spec), spec.batch, spec.epochs, spec.sync, spec.dense_batch), each)
    if not runs:
        raise UserError("there is no training run to predict: name a run file, or a table that trains")
    return list(runs.values())


def plan_timings(targets: Sequence[Target], options: Options) -> Plan:
    """The timings that fit the cost model to the targets' runs on this site."""
    grid = plan(targets, options)
    if grid.obstacles:
        raise UserError("\n".join(grid.obstacles))
    kinds = {kind_of(each.task.spec): each for each in reversed(_distinct_training(grid))}
    requests = [
        (f"{spec.model}, batch {spec.batch}", Request(spec, each.task.pack, each.task.module_folders))
        for each in kinds.values()
        for spec in forecasting.timings_for(each.task.spec, grid.profile, each.data.train_images if each.data else 0)
    ]
    return make_plan(requests, grid.profile, grid.store, options.wishes)


def predict(targets: Sequence[Target], options: Options, batches: Sequence[int] = ()) -> list[forecasting.Prediction]:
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
        work = model.work(spec, each.footprint) or model.work(spec, own_model.check_model(each.task).footprint)
        assert work
        predictions.append(forecasting.predict(each, grid.profile, model, work))
    return predictions


def _scorer(options: Options) -> Scorer:
    """Packs given with `data` say which data is meant."""
    named = options.profile().data if options.cluster else options.data
    meant = {
        name: read_header(Path(pack)).fingerprint
        for name, pack in named.items()
        if name in options.data or Path(pack).exists()
    }
    here = Whereabouts(cache(lambda: setup_of(options.profile(), options.wishes.choices)), bool(options.cluster))
    return Scorer(options.store, meant, here)


def scores(targets: Sequence[Target], options: Options) -> list[Scores]:
    """It needs only the results folder."""
    scorer = _scorer(options)
    return [scorer.score(each) for target in targets for each in tables(target, options)]


def write_tables(all_scores: list[Scores], options: Options) -> list[Path]:
    """A table that is not built in leaves its definition too, for `make tables`, `report` and `export`."""
    from largebatch.report.tables import write_table

    for each in all_scores:
        if each.table.name not in TABLES:
            definitions.save(each.table, options.store)
    return [path for each in all_scores for path in write_table(each, options.store)]


def table(targets: Sequence[Target], options: Options) -> list[Path]:
    return write_tables(scores(targets, options), options)


def plot(targets: Sequence[Target], options: Options) -> list[Path]:
    from largebatch.report.figures import write_figures

    return write_figures(scores(targets, options), options.store)


def report(targets: Sequence[Target], options: Options) -> Path:
    from largebatch.report.page import write_page

    return write_page(scores(targets, options), options.store.root / "report.html")


def export(targets: Sequence[Target], options: Options, path: Path | None = None, with_paths: bool = False) -> Path:
    from largebatch.report.export import write_archive

    all_scores = scores(targets, options)
    usual = options.store.root / "exports" / f"{all_scores[0].table.file_stem}.zip"
    return write_archive(all_scores, options.store, path or usual, with_paths)


def reproduce(targets: Sequence[Target], options: Options, guards: Guards | None = None) -> list[Path]:
    """Submit, wait, and write the tables and figures."""
    run(plan(targets, options), guards or Guards())
    return table(targets, options) + plot(targets, options)


def sweep(
    path: Path,
    options: Options,
    search: Search,
    seeds: int = 3,
    train: Callable[[Plan], object] = lambda grid: run(grid, Guards()),
) -> Table:
    """Have `train` run each round of trials, and return the sweep's table."""
    profile = options.profile()
    request = _run_request(path, options, profile.data)
    if request.spec.detects or request.spec.timing or request.spec.measure:
        raise UserError(f"{path}: sweep compares top-1 errors, so it needs a run that trains a classifier")
    given = make_plan([(path.name, request)], profile, options.store, options.wishes)
    if given.obstacles or not (data := given.runs[-1].data):
        raise UserError("\n".join(given.obstacles))
    study = Sweep(path.stem, request.spec, data, search, seeds)
    trained: set[str] = set()
    while True:
        found = study.table(Scorer(options.store))
        runs = sorted(found.runs(only=ACCURACY), key=lambda each: each[0])
        if trained >= (hashes := {spec.hash for _, _, spec in runs}):
            return found
        requests = [(label.replace(f", {ACCURACY}", ""), request.for_spec(spec)) for _, label, spec in runs]
        train(make_plan(requests, profile, options.store, options.wishes))
        trained |= hashes
