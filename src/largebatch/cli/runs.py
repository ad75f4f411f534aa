"""Commands on single runs."""

from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from largebatch import api
from largebatch.api import Guards, Options
from largebatch.cli import display
from largebatch.cli.grids import run_to_end
from largebatch.cli.options import Names, command, guards, selection, site, wishes
from largebatch.launch import failures, status
from largebatch.launch.seat import inherited_seat


@command(site, wishes, guards)
def train(
    run_file: Annotated[Path, Argument(metavar="RUN.toml", help="A run file.")], options: Options, guards: Guards
) -> None:
    """Train one run and wait for it. Repeating the command resumes. Works under srun and torchrun too."""
    if seat := inherited_seat():
        runs = api.join(run_file, options, guards, seat)
    else:
        runs = run_to_end(api.plan_run(run_file, options), guards)
    if runs:
        print(runs[-1].outcome)
        print(display.short(options.store.run(runs[-1].run).path))


@command(site, wishes, guards)
def repeat(
    run: Annotated[Path, Argument(metavar="RUN", help="A run's folder or id.")], options: Options, guards: Guards
) -> None:
    """Train a run again from its folder, in a new folder under the results' repeats/."""
    original, again = api.plan_repeat(run, options)
    runs = run_to_end(again, guards)
    print(replace(runs[-1], label="repeated").outcome)
    print(replace(status.statuses(original)[-1], label="original").outcome)
    print(display.short(again.runs[-1].task.run.path))


@command(selection, site)
def logs(
    names: Names, options: Options, lines: Annotated[int, Option(min=1, metavar="N", help="Lines from each log.")] = 30
) -> None:
    """Show the ends of the runs' logs: failed runs first, and of those the rank that failed first."""
    grid = status.with_existing_runs(api.plan(names, options))
    shown = False
    for planned in sorted(grid.runs, key=lambda planned: failures.first_cause(planned.task.run) is None):
        run = planned.task.run
        if cause := failures.first_cause(run):
            print(f"==== {run.id} ({planned.label}) failed: {cause}")
        for path in status.logs(run, grid.store):
            with path.open(errors="replace") as file:
                print(f"---- {display.short(path)}\n{''.join(deque(file, lines))}")
            shown = True
    if not shown:
        print("None of these runs has a log.")
