"""What the command line, jobs/ and analysis/ call. Nothing here imports torch."""

import itertools
import os
import runpy
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from largebatch.data.header import read_header
from largebatch.errors import UserError, unknown
from largebatch.launch.join import run_in_seat
from largebatch.launch.plan import Plan, Wishes, make_plan
from largebatch.launch.seat import Seat
from largebatch.launch.slurm import NoAnswer
from largebatch.launch.status import ACTIVE, RunStatus, statuses, with_existing_runs
from largebatch.launch.submit import Guards, Submission, submit
from largebatch.papers import TABLES
from largebatch.papers.table import SCALES, Cell, Scale, Table
from largebatch.profile import Profile, load_profile, this_machine, usable_cores
from largebatch.runfile import Request, known_packs, load_run_file, load_run_folder, request_for
from largebatch.settings import describe
from largebatch.spec import RunSpec
from largebatch.store import Run, Store

if TYPE_CHECKING:
    from largebatch.report.scores import Scores

__all__ = [
    "Cell",
    "Guards",
    "Options",
    "RunSpec",
    "Scale",
    "Table",
    "Wishes",
    "plan",
    "plot",
    "reproduce",
    "status",
    "submit",
    "table",
]

# A table, its name, a Python file that defines `tables(scale)`, a run file, or a run's folder or id.
Target = Table | str | Path
POLL_S = (1.0, 30.0)  # between looks at the queue, growing


@dataclass(frozen=True)
class Options:
    scale: Scale = "paper"
    cluster: Path | None = None
    data: Mapping[str, Path] = field(default_factory=dict)
    only: str | None = None  # keep the cells whose row or column holds this text
    seeds: int | None = None
    results: Path = Path("results")
    wishes: Wishes = field(default_factory=Wishes)

    @property
    def store(self) -> Store:
        return Store(Path(self.results).expanduser().resolve())

    def profile(self) -> Profile:
        """The site, with the packs that the command line adds."""
        profile = load_profile(Path(self.cluster)) if self.cluster else this_machine()
        given = {name: Path(pack).expanduser().resolve() for name, pack in self.data.items()}
        return profile.replace(data=known_packs(profile.data | given))


def tables(target: Target, options: Options) -> list[Table]:
    if isinstance(target, Table):
        found = [target]
    elif str(target) in TABLES:
        found = [TABLES[str(target)](options.scale)]
    elif Path(target).suffix == ".py":
        found = _tables_in(Path(target), options.scale)
    else:
        raise UserError(unknown("table", str(target), TABLES))
    return found if options.seeds is None else [each.with_seeds(options.seeds) for each in found]


def _tables_in(path: Path, scale: Scale) -> list[Table]:
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    try:
        define = runpy.run_path(str(path)).get("tables")
        if not callable(define):
            raise UserError(f"{path} must define tables(scale), as jobs/custom_grid.py does")
        return list(define(scale))
    except ValidationError as error:
        raise UserError("\n".join(f"{path}: {problem}" for problem in describe(error))) from None


def _is_run(target: Target, options: Options) -> bool:
    if isinstance(target, Table) or str(target) in TABLES or Path(target).suffix == ".py":
        return False
    return (
        Path(target).suffix.lower() == ".toml" or Path(target).exists() or options.store.run(str(target)).path.exists()
    )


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
    rows, needs_cluster = [], []
    for target in targets:
        if not isinstance(target, Table) and _is_run(target, options):
            requests.append((0, Path(target).name, _run_request(Path(target), options, profile.data)))
            continue
        folders = (Path.cwd(),) if isinstance(target, Table) else (Path(target).resolve().parent, Path.cwd())
        for each in tables(target, options):
            rows += [cell.row for cell in each.cells]
            cells = [
                cell for cell in each.cells if (options.only or "").lower() in f"{cell.row}, {cell.column}".lower()
            ]
            for offset, label, spec in replace(each, cells=cells).runs() if cells else ():
                requests.append(
                    (
                        offset,
                        f"{each.name}: {label}" if len(targets) > 1 else label,
                        request_for(spec, profile.data, folders),
                    )
                )
                if each.scale == "paper" and not options.cluster and _is_costly(spec):
                    needs_cluster.append(each.name)
    if not requests:
        raise UserError(f"--only: {unknown('row', options.only, dict.fromkeys(rows))}")
    ordered = [(label, request) for _, label, request in sorted(requests, key=lambda item: item[0])]
    made = make_plan(ordered, profile, options.store, options.wishes)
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
    original = plan_run(folder, replace(options, results=folder.parents[1]))
    if not original.obstacles and original.runs[-1].task.run.id != folder.name:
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
    site = profile.replace(scheduler="slurm", max_ranks=seat.ranks, ranks_per_node=1, cpus_per_node=max(1, given))
    request = _run_request(path, options, profile.data)
    grid = make_plan([(path.name, request)], site, options.store, replace(options.wishes, ranks=seat.ranks))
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

    def tick() -> None:
        with suppress(NoAnswer):
            watch(statuses(grid))

    first = submission = submit(grid, guards, tick)
    pause = POLL_S[0]
    while True:
        with suppress(NoAnswer):  # the jobs go on, and the next look may get an answer
            current = statuses(grid)
            watch(current)
            if not submission.left_out and not any(each.state in ACTIVE for each in current):
                return first, current
            if waiting := [each for each in grid.runs if each.task.run.id in submission.left_out]:
                submission = submit(replace(grid, runs=waiting), guards)
        time.sleep(pause)
        pause = min(pause * 1.05, POLL_S[1])


def scores(targets: Sequence[Target], options: Options) -> list["Scores"]:
    """It needs only the results folder. Packs given with `data` say which data is meant."""
    from largebatch.report.scores import score_table

    named = options.profile().data if options.cluster else options.data
    meant = {
        name: read_header(Path(pack)).fingerprint
        for name, pack in named.items()
        if name in options.data or Path(pack).exists()
    }
    store = options.store
    return [score_table(each, store, meant) for target in targets for each in tables(target, options)]


def tables_with_runs(options: Options) -> list[Table]:
    """The built-in tables, at every scale, of which the results folder holds a run."""
    store = options.store
    found: dict[tuple[str, frozenset[str]], Table] = {}
    for name, scale in itertools.product(TABLES, SCALES):
        each = TABLES[name](scale)
        if hashes := frozenset(spec.hash for _, _, spec in each.runs() if store.find(spec.hash)):
            found.setdefault((name, hashes), each)  # the demo's runs are the same at two scales
    return list(found.values())


def table(targets: Sequence[Target], options: Options) -> list[Path]:
    from largebatch.report.tables import write_table

    return [path for each in scores(targets, options) for path in write_table(each, options.store)]


def plot(targets: Sequence[Target], options: Options) -> list[Path]:
    from largebatch.report.figures import write_figures

    return [path for each in scores(targets, options) for path in write_figures(each, options.store)]


def reproduce(targets: Sequence[Target], options: Options, guards: Guards | None = None) -> list[Path]:
    """Submit, wait, and write the tables and figures."""
    run(plan(targets, options), guards or Guards())
    return table(targets, options) + plot(targets, options)
