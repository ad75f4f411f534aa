"""Commands on data."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from largebatch.cli import display
from largebatch.cli.options import app


@app.command()
def prepare(
    source: Annotated[Path, Argument(help="A folder that holds train/<class>/ and val/<class>/.")],
    pack: Annotated[Path, Argument(help="A new folder for the pack.")],
) -> None:
    """Check a data set and write it as a pack."""
    from largebatch.data.prepare import prepare

    with display.bar() as bar:
        row = bar.add_task("packing", total=None)
        header = prepare(source, pack, lambda done, total: bar.update(row, completed=done, total=total))
    print(
        f"{pack}: {header.counts['train']:,} training and {header.counts['val']:,} validation images in "
        f"{len(header.classes):,} classes, {display.size(sum(header.file_bytes.values()))}, "
        f"fingerprint {header.fingerprint}"
    )
