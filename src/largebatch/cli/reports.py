"""Commands that study and share results."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from largebatch import api
from largebatch.api import Guards, Options
from largebatch.cli import display, grids
from largebatch.cli.options import Names, command, guards, listed, site, view, wishes
from largebatch.launch.status import statuses_as_asked


@command(view, site)
def report(
    options: Options,
    names: Annotated[list[str] | None, Argument(metavar="[NAME]...", help="By default, all tables with runs.")] = None,
) -> None:
    """Write one self-contained HTML page of tables, claims and figures."""
    print("Wrote", display.short(api.report(names or api.tables_with_runs(options), options)))


@command(view, site)
def export(
    names: Names,
    options: Options,
    output: Annotated[Path | None, Option(metavar="FILE.zip", help="By default, under the results' exports/.")] = None,
    with_paths: Annotated[bool, Option("--with-paths", help="Accept model_args that hold paths.")] = False,
) -> None:
    """Write an archive from which a reviewer can rebuild tables: logs, with no weights, account names or diffs."""
    path = api.export(names, options, output, with_paths)
    print(f"Wrote {display.short(path)} ({display.size(path.stat().st_size)})")


def _optimizer(word: str) -> tuple[str, float | None]:
    name, given, rate = word.partition("=")
    if given and not float(rate) > 0:
        raise ValueError
    return name, float(rate) if given else None


@command(site, wishes, guards)
def sweep(
    run_file: Annotated[Path, Argument(metavar="RUN.toml", help="The run, at its small batch.")],
    options: Options,
    guards: Guards,
    batches: Annotated[str | None, Option(metavar="N,N", help="By default, up to five doublings.")] = None,
    rules: Annotated[str, Option(metavar="RULE,RULE", help="Of linear, sqrt and none.")] = "linear,sqrt",
    optimizers: Annotated[
        str | None, Option(metavar="NAME[=RATE],...", help="By default the run's own, and LARS beside SGD.")
    ] = None,
    seeds: Annotated[int, Option(min=1, metavar="N", help="Seeds per trial.")] = 3,
    tolerance: Annotated[
        float | None,
        Option(min=0, max=100, metavar="POINTS", help="The accuracy that may be lost. By default, seed noise."),
    ] = None,
    target: Annotated[
        float | None, Option(min=0, max=100, metavar="ACCURACY", help="In percent. By default, the small batch's.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the runs that are due and their cost, and stop.")] = False,
) -> None:
    """Find the largest batch that keeps a run's accuracy. It waits, and repeating the command resumes."""
    search = api.Search(
        listed("--batches", batches, int, "512,1024"),
        listed("--rules", rules, str, "linear,sqrt") or api.Search.rules,
        dict(listed("--optimizers", optimizers, _optimizer, "sgd,lars=5")),
        tolerance,
        target,
    )

    def run(grid: api.Plan) -> None:
        if dry_run:
            print(
                display.plan_text(grid, statuses_as_asked(grid)),
                "Further rates follow where a batch falls short.",
                sep="\n",
            )
        else:
            grids.run_to_end(grid, guards)

    table = api.sweep(run_file, options, search, seeds, run)
    if not dry_run:
        grids.show_tables([table], options)
        print("Wrote", *map(display.short, api.plot([table], options)))
