"""Plans, states and tables on a terminal."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from largebatch.data import decoded
from largebatch.launch import budget
from largebatch.launch.plan import Plan
from largebatch.launch.status import RunStatus
from largebatch.placement import deal

ENDED = ("finished", "diverged", "failed")


def columns(lines: Sequence[Sequence[str]]) -> str:
    """Plain aligned text, which is never cut to the terminal's width: run ids must stay whole."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "unknown"
    return (
        f"{seconds:.0f} s"
        if seconds < 90
        else f"{seconds / 60:.0f} min"
        if seconds < 5400
        else f"{seconds / 3600:.1f} h"
    )


def size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def counts(runs: list[RunStatus]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(run.state for run in runs).items())


def summary(runs: list[RunStatus]) -> str:
    return f"{len(runs)} run{'s' * (len(runs) > 1)}: {counts(runs)}" if runs else "No runs"


def hours(count: float) -> str:
    return f"{count:,.0f}" if count >= 100 else f"{count:.3g}"


def hours_line(plan: Plan, runs: list[RunStatus]) -> str:
    unit = "GPU-hours" if plan.profile.gpus_per_node else "GPU-hours (here: hours per rank)"
    left = [run for run in runs if run.gpu_hours_left != 0]
    known = [run for run in left if run.gpu_hours_left is not None]
    basis = " and ".join(sorted({"measured" if run.time_is_measured else "estimated" for run in known}))
    spent, needed = sum(run.gpu_hours_spent for run in runs), sum(run.gpu_hours_left or 0 for run in known)
    text = f"{unit}: {hours(spent)} spent, {hours(needed)} left" + (f" ({basis})" if basis else "")
    return text + (f", and {len(left) - len(known)} runs of unknown cost" if left != known else "")


def plan_text(plan: Plan, runs: list[RunStatus]) -> str:
    lines = [
        [
            "run",
            "cell",
            "batch",
            "BN group",
            "nodes",
            "GPUs" if plan.profile.gpus_per_node else "ranks",
            "images per rank",
            "time",
            "state",
        ]
    ]
    for planned, run in zip(plan.runs, runs, strict=True):
        spec, placement = planned.task.spec, planned.task.placement
        dealt = deal(range(spec.groups), placement.ranks, placement.shares)
        shares = sorted({len(groups) * spec.group for groups in dealt})
        numbers = (spec.batch, spec.group, placement.nodes, placement.ranks, " or ".join(map(str, shares)))
        lines.append([run.run, run.label, *map(str, numbers), _time_left(run), run.state])
    uses = dict.fromkeys((planned.task.pack, planned.task.spec.transform) for planned in plan.runs if planned.data)
    offers = dict.fromkeys(decoded.offer(pack, transform) for pack, transform in uses)
    final, peak = budget.disk_bytes(plan)
    disk = f"Disk for checkpoints: {size(final)} in the end, at most {size(peak)} meanwhile"
    return "\n".join(
        [columns(lines), "", summary(runs), hours_line(plan, runs), disk, *plan.notes, *filter(None, offers)]
    )


def _time_left(run: RunStatus) -> str:
    if run.seconds_left == 0:
        return ""
    return ("" if run.time_is_measured or run.seconds_left is None else "~") + duration(run.seconds_left)


def status_text(plan: Plan, runs: list[RunStatus]) -> str:
    score = "error or AP" if any(run.average_precision for run in runs) else "error"
    lines = [["run", "cell", "state", "epoch", score, "images/s", "time left", "restarts", "job", "reason"]]
    for run in runs:
        error = run.average_precision or "" if run.val_top1_error is None else f"{run.val_top1_error:.2f}%"
        speed = "" if run.images_per_s is None else f"{run.images_per_s:,.0f}"
        reason = (run.reason or "").partition("\n")[0]
        lines.append(
            [
                run.run,
                run.label,
                run.state,
                f"{run.epoch}/{run.epochs}" if run.epochs else "",
                error,
                speed,
                _time_left(run),
                str(run.restarts),
                run.job or "",
                reason,
            ]
        )
    return "\n".join([columns(lines), "", summary(runs), hours_line(plan, runs), *fast_path_notes(runs)])


def fast_path_notes(runs: list[RunStatus]) -> list[str]:
    """Each once, with the runs that it is about."""
    runs_of: dict[str, list[str]] = {}
    for run in runs:
        if run.fast_paths_note:
            runs_of.setdefault(run.fast_paths_note, []).append(run.run)
    return [f"{ids[0] if len(ids) == 1 else f'{len(ids)} runs'}: {note}" for note, ids in runs_of.items()]


def bar() -> Progress:
    console = Console(stderr=True)
    parts = (BarColumn(), TaskProgressColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    return Progress(*parts, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal)


@contextmanager
def progress(plan: Plan) -> Iterator[Callable[[list[RunStatus]], None]]:
    """A bar on a terminal, and everywhere a line for each run as it ends."""
    announced = {planned.task.run.id for planned in plan.runs if planned.task.run.result()}
    with bar() as display:
        row = display.add_task("starting", total=len(plan.runs))

        def update(runs: list[RunStatus]) -> None:
            done = sum(1 if run.state in ENDED else run.step / (run.steps or 1) for run in runs)
            display.update(row, completed=done, description=counts(runs).replace("missing", "waiting"))
            for run in runs:
                if run.state in ("finished", "diverged") and run.run not in announced and len(runs) > 1:
                    announced.add(run.run)
                    display.console.print(
                        f"[{len(announced)}/{len(runs)}] {run.outcome}", markup=False, highlight=False, soft_wrap=True
                    )

        yield update
