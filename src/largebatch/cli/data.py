"""Commands on data."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from largebatch.cli import display
from largebatch.cli.options import app
from largebatch.data.decoded import decoded_path
from largebatch.data.header import Header, read_header
from largebatch.errors import UserError
from largebatch.launch.prepare_job import submit_prepare
from largebatch.profile import load_profile
from largebatch.store import Store

if TYPE_CHECKING:
    from largebatch.data.sources.source import Observer

LOGGED_STEPS = 20  # lines of progress in a log, for each long stage
LONG_STAGE = 1000


@app.command()
def prepare(
    source: Annotated[
        str, Argument(help="A data set as downloaded; or mnist, fashion-mnist, cifar10 or cifar100, to download it.")
    ],
    pack: Annotated[Path | None, Argument(help="A new folder for the pack.")] = None,
    val: Annotated[
        Path | None, Option(metavar="PATH", help="The validation images, if not in SOURCE; or their COCO JSON.")
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Labels for a flat validation folder; or the training COCO JSON.")
    ] = None,
    classes: Annotated[Path | None, Option(metavar="FILE", help="Take only these classes, one on each line.")] = None,
    skip: Annotated[Path | None, Option(metavar="FILE", help="Leave out these images, one on each line.")] = None,
    as_is: Annotated[bool, Option("--as-is", help="Accept counts that differ from the published ones.")] = False,
    decoded: Annotated[
        bool, Option("--decoded", help="Also store 256x256 pixels, for fixed-crop recipes. SOURCE may be left out.")
    ] = False,
    cluster: Annotated[Path | None, Option(metavar="FILE", help="Run as a SLURM job at this site.")] = None,
    results: Annotated[Path, Option(metavar="DIR", help="The results folder, for the job's log.")] = Path("results"),
) -> None:
    """Check a data set and write it as a pack. Repeat the command to resume."""
    from largebatch.data import prepare as packing
    from largebatch.data.sources.download import locate
    from largebatch.data.sources.source import Hints

    if pack is None and not decoded:
        raise UserError("name a folder for the pack: largebatch prepare SOURCE PACK")
    profile, hints = cluster and load_profile(cluster), Hints(val, labels, classes, skip, as_is)
    with _observer() as observer:
        if pack is None:
            folder, pack = None, Path(source)
            read_header(pack)
        else:
            packing.check_destination(pack)
            folder = locate(source, pack, observer)  # here, since compute nodes often have no network
        if profile and profile.scheduler == "slurm":
            paths = [str(path.absolute()) for path in (folder, pack) if path]
            arguments = [*paths, *hints.arguments(), *["--decoded"] * decoded]
            job, log = submit_prepare(profile, Store(results.resolve()), pack, arguments)
            lines = [f"submitted job {job}; its log is {display.short(log)}"]
        else:
            lines = [_summary(pack, packing.prepare(folder, pack, hints, observer))] if folder else []
            if decoded:
                lines.append(_summary(decoded_path(pack), packing.prepare_decoded(pack, observer)))
    print("\n".join(lines))


def _summary(pack: Path, header: Header) -> str:
    return (
        f"{pack}: {header.counts['train']:,} training and {header.counts['val']:,} validation images in "
        f"{len(header.classes):,} classes, {display.size(sum(header.file_bytes.values()))}, "
        f"fingerprint {header.fingerprint}"
    )


@contextmanager
def _observer() -> Iterator["Observer"]:
    """A bar on a terminal, and lines in a log."""
    from largebatch.data.sources.source import Observer

    logged: set[tuple[str, int]] = set()

    def note(text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def progress(stage: str, done: int, total: int) -> None:
        bar.update(row, completed=done, total=total, description=stage)
        if bar.disable and total >= LONG_STAGE and (step := (stage, LOGGED_STEPS * done // total)) not in logged:
            logged.add(step)
            note(f"{stage}: {done:,} of {total:,}")

    with display.bar() as bar:
        row = bar.add_task("listing", total=None)
        yield Observer(progress, note)
