"""Commands on a site: whether it works, and how well runs scale on it."""

import textwrap
from pathlib import Path
from typing import Annotated

from typer import Option

from largebatch.api import Options
from largebatch.cli import display
from largebatch.cli.options import app, command, site
from largebatch.errors import UserError

DRAFT = Path("cluster.toml")


@command(site)
def doctor(
    options: Options,
    init: Annotated[bool, Option("--init", help=f"Draft a profile, as the --cluster FILE or {DRAFT}.")] = False,
    partition: Annotated[str | None, Option(metavar="NAME", help="The partition that --init describes.")] = None,
    timeout: Annotated[int, Option(min=1, max=3600, metavar="SECONDS", help="The longest a check may take.")] = 180,
    queue_minutes: Annotated[int, Option(min=0, metavar="N", help="The longest to wait in the queue.")] = 120,
) -> None:
    """Check environment, data, devices and network with a tiny job, and say what to mend."""
    if init:
        if options.data:
            raise UserError("--data does not go with --init. List the packs under [data] in the draft.")
        from largebatch.launch.doctor_init import write_draft

        write_draft(path := options.cluster or DRAFT, partition)
        print(f"Wrote {path}. Read it, then run: largebatch doctor --cluster {path}")
        return
    if partition is not None:
        raise UserError("--partition goes with --init. To check a partition, name it in the profile.")
    from largebatch.launch.doctor import examine

    findings = examine(
        options.profile(), options.store, timeout, 60 * queue_minutes, lambda line: print(line, flush=True)
    )
    width = max(len(finding.check) for finding in findings)
    for finding in findings:
        detail, _, more = finding.detail.partition("\n")
        print(f"{finding.verdict:7}  {finding.check:{width}}  {detail}")
        for text in filter(None, (more, finding.remedy and f"Remedy: {finding.remedy}")):
            print(textwrap.indent(text, " " * (width + 11)))
    if failed := dict.fromkeys(finding.check for finding in findings if finding.verdict == "failed"):
        raise UserError(f"these checks failed: {', '.join(failed)}")
    print("No check failed.")


@app.command()
def scaling(
    results: Annotated[
        list[Path] | None, Option(metavar="DIR", help="A results folder. Repeatable; the first gets the plot.")
    ] = None,
) -> None:
    """Plot throughput, epoch time and efficiency against ranks, from the runs' logs."""
    from largebatch.report.scaling import write_scaling

    print(*map(display.short, write_scaling(results or [Options().results])), sep="\n")
