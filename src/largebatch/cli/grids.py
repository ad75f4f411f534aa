"""Commands on tables and their grids."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from rich.live import Live
from rich.text import Text
from typer import Option

from largebatch import api
from largebatch.api import Guards, Options
from largebatch.cli import display
from largebatch.cli.options import Names, app, command, guards, refuse_guards, selection, site, view, wishes
from largebatch.errors import UserError
from largebatch.launch import submit as submission
from largebatch.launch.plan import Plan
from largebatch.launch.slurm import NoAnswer
from largebatch.launch.status import ACTIVE, RunStatus, statuses_as_asked, with_existing_runs
from largebatch.papers import TABLES
from largebatch.targets import Target, require_cells

WATCH_S = 10


@app.command("list")
def list_tables() -> None:
    """List the tables and figures."""
    print(display.columns([[name, definition.title] for name, definition in TABLES.items()]))


@command(selection, site, wishes, guards)
def plan(
    names: Names,
    options: Options,
    guards: Guards,
    sbatch: Annotated[Path | None, Option(metavar="DIR", help="Write standalone sbatch scripts there.")] = None,
) -> None:
    """Show the runs, their placements and cost, and the sbatch scripts. Starts nothing."""
    if not sbatch:
        refuse_guards(guards, "--sbatch")
    grid = api.plan(names, options)
    print(display.plan_text(grid, statuses_as_asked(grid)))
    if sbatch:
        print("\nWrote:", *submission.write_scripts(grid, guards, sbatch), sep="\n  ")
    elif grid.profile.scheduler == "slurm":
        for batch, script in submission.scripts(grid):
            print(f"\n# ---- sbatch script for {len(batch.tasks)} of the runs ----\n{script.text}")
    if grid.obstacles:
        print("\nMissing before it can start:", *grid.obstacles, sep="\n  ")


@command(selection, site, wishes, guards)
def submit(names: Names, options: Options, guards: Guards) -> None:
    """Queue the runs that are missing. Without a SLURM profile, train them here."""
    grid = api.plan(names, options)
    if grid.profile.scheduler == "local":
        run_to_end(grid, guards)
        return
    sent = api.submit(grid, guards)
    print(
        f"Queued {sent.started} of {len(grid.runs)} runs"
        + (f" as jobs {', '.join(sent.job_ids)}." if sent.job_ids else ".")
    )
    for note in grid.notes:
        print(note)
    if sent.left_out:
        raise UserError(
            f"the queue has no room for {len(sent.left_out)} more runs. Submit again later, or let `reproduce` do it."
        )


def run_with_progress(grid: Plan, guards: Guards) -> list[RunStatus]:
    for note in grid.notes:
        print(note)
    was_done = all(planned.task.settled for planned in grid.runs)
    try:
        with display.progress(grid) as update:
            sent, runs = api.run(grid, guards, update)
    except KeyboardInterrupt:
        local = grid.profile.scheduler == "local"
        print("\nStopped. Repeat the command to resume." if local else "\nThe jobs go on. See `status` and `cancel`.")
        raise
    print(f"{display.summary(runs)}." + " Nothing was left to train." * (was_done and not sent.started))
    for note in display.fast_path_notes(runs):
        print(note)
    return runs


def run_to_end(grid: Plan, guards: Guards) -> list[RunStatus]:
    runs = run_with_progress(grid, guards)
    api.require_done(grid, runs)
    return runs


@command(selection, site, wishes)
def status(
    names: Names,
    options: Options,
    watch: Annotated[bool, Option("--watch", help="Keep it up to date until no run is queued or running.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print a JSON list, with an object for each run.")] = False,
) -> None:
    """Show where each run stands."""
    grid = with_existing_runs(api.plan(names, options))
    runs = statuses_as_asked(grid)
    if watch:
        with Live(transient=True, auto_refresh=False) as live:
            while any(run.state in ACTIVE for run in runs):
                live.update(Text(display.status_text(grid, runs), no_wrap=True), refresh=True)
                time.sleep(WATCH_S)
                with suppress(NoAnswer):
                    runs = statuses_as_asked(grid)
    if as_json:
        print(json.dumps([asdict(run) | {"gpu_hours_left": run.gpu_hours_left} for run in runs], indent=2))
    else:
        print(display.status_text(grid, runs))


@command(selection, site)
def cancel(names: Names, options: Options) -> None:
    """Cancel these runs' jobs, and no others. They save first, and `submit` resumes them."""
    job_ids = api.cancel(names, options)
    print(f"Cancelled jobs {', '.join(job_ids)}." if job_ids else "None of these runs has a job in the queue.")


@command(view, site)
def table(
    names: Names,
    options: Options,
    only: Annotated[str, Option(metavar="TEXT", help="Print only cells whose row or column holds this.")] = "",
) -> None:
    """Print tables, and write them as Markdown, CSV and LaTeX."""
    if only:
        require_cells([scores.table for scores in api.scores(names, options)], only)
    show_tables(names, options, only)


def show_tables(targets: Sequence[Target], options: Options, only: str = "") -> None:
    """The files hold every cell, whichever are printed."""
    from largebatch.report.tables import caption, findings, grid

    for scores, paths in api.written_tables(targets, options):
        shown = [scores.by_place[cell.place] for _, cell in scores.table.labelled_cells(only)]
        values = display.columns(grid(replace(scores, cells=shown)))
        print(f"\n{scores.table.title}\n\n{values}\n", *caption(scores), *findings(scores), sep="\n")
        print("Wrote", *map(display.short, paths))


@command(view, site)
def plot(names: Names, options: Options) -> None:
    """Draw figures as PNG and PDF, each with its numbers as CSV."""
    print("Wrote", *map(display.short, api.plot(names, options)))


@command(selection, site, wishes, guards)
def reproduce(names: Names, options: Options, guards: Guards) -> None:
    """Submit, wait, and write the tables and figures."""
    grid = api.plan(names, options)
    runs = run_with_progress(grid, guards)
    table(names, options)
    plot(names, options)
    api.require_done(grid, runs)
