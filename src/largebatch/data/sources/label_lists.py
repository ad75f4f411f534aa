"""Text files of labels: a table of images and classes, or one class a line. What is ambiguous is refused."""

import csv
import io
import re
from pathlib import PureWindowsPath
from typing import NamedTuple

from largebatch.data.sources.known import SYNSET
from largebatch.data.sources.source import SPLIT_NAMES
from largebatch.data.sources.tree import File, parsing, text_of
from largebatch.errors import UserError

KAGGLE_COLUMN = "predictionstring"  # the class, and then boxes
CLASS_COLUMNS = {
    *(kind + ending for kind in ("class", "label", "category") for ending in ("", "name", "id", "index", "idx")),
    *("labels", "cls", "synset", "wnid", "target", KAGGLE_COLUMN),
}
IMAGE_COLUMNS = {
    *(kind + ending for kind in ("image", "img", "file") for ending in ("", "name", "id", "path", "file")),
    *("path", "fname", "imagefilename"),
}
VAGUE_IMAGE_COLUMNS = {"id", "name"}  # they serve where there is none of the above
SEPARATORS = "\t;,|"
HEADER_ROWS = 20  # among which a header is looked for, below any title
IMAGENET_VAL_IMAGES = 50_000
SUFFIX = re.compile(r"\.[a-z][a-z0-9]{2,3}$", re.IGNORECASE)
ADD_A_HEADER = "Begin the file with a header that calls one column `image` and one `class`."


class Row(NamedTuple):
    line: int
    cells: list[str]  # empty ones keep their place

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class Columns(NamedTuple):
    image: int
    label: int


def column_name(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.lower())


def in_imagenet_order(classes: list[str]) -> dict[str, str]:
    """Keyed by the official names, so that a missing image shifts no label."""
    return {f"ILSVRC2012_val_{number:08d}": name for number, name in enumerate(classes, 1)}


def read_list(file: File) -> dict[str, str]:
    """From each image's name, without folder and suffix, to its class. An image with an empty cell gets none."""
    with parsing(file, "a list of labels"):
        rows = _rows(text_of(file))
    if all(not any(row.cells[1:]) for row in rows):
        return in_imagenet_order(_one_a_line(file, rows))
    by_image: dict[str, str] = {}
    for image, name in _pairs(file, rows):
        path = PureWindowsPath(image)  # which knows both kinds of slash
        if not image or not name or path.parent.name.lower() in SPLIT_NAMES["train"]:
            continue
        stem = SUFFIX.sub("", path.name)
        if by_image.setdefault(stem, name) != name:
            raise UserError(f"{file.name} gives {stem} two classes, {by_image[stem]} and {name}")
    return by_image


def _rows(text: str) -> list[Row]:
    """The separator is the one that Excel's `sep=` line names, or that most lines have, or else a space."""
    declared = re.match(r'"?sep=(.)"?.*\n', text)
    lines = [line for line in text.splitlines() if line.strip()]
    counts = {separator: sum(separator in line for line in lines) for separator in SEPARATORS}
    commonest = max(counts, key=counts.__getitem__)
    separator = declared[1] if declared else commonest if 2 * counts[commonest] >= len(lines) else " "
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    return rows[1:] if declared else rows


def _one_a_line(file: File, rows: list[Row]) -> list[str]:
    """A line's place says which image it labels, so no other line may stand among them."""
    if rows and column_name("".join(rows[0].cells)) in CLASS_COLUMNS:
        rows = rows[1:]
    classes = [row.cells[0] for row in rows if row.filled]
    gaps = [row for row in rows[: len(classes)] if not row.filled]
    if gaps and len(classes) != IMAGENET_VAL_IMAGES:
        raise UserError(f"{file.name}: line {gaps[0].line} is empty, and would shift the labels after it")
    odd = [name for name in classes if not SYNSET.fullmatch(name)]
    if 0 < len(odd) < len(classes) / 2:
        raise UserError(f"{file.name}: the line {odd[0]!r} is no synset, and would shift the labels after it")
    return classes


def _pairs(file: File, rows: list[Row]) -> list[tuple[str, str]]:
    """Each row's image and class. A row with one cell is a title, a remark or an image without a label."""
    rows = [row for row in rows if row.filled > 1]
    for number, header in enumerate(rows[:HEADER_ROWS]):
        columns = _named_columns(file, header)
        if columns:
            return [_under_header(file, header, columns, row) for row in rows[number + 1 :]]
    if all(len(row.cells) == 2 and SUFFIX.search(row.cells[1]) and not SUFFIX.search(row.cells[0]) for row in rows):
        return [(row.cells[1], row.cells[0]) for row in rows]
    for row in rows:
        # Tiny ImageNet's list has a box after each class. Numbers cannot be mistaken for a class that is a name.
        further = [cell for cell in row.cells[2:] if cell]
        if further and (_is_number(row.cells[1]) or not all(map(_is_number, further))):
            raise UserError(f"{file.name}: line {row.line} has several cells that could be the class. {ADD_A_HEADER}")
    return [(row.cells[0], row.cells[1]) for row in rows]


def _is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"-?[\d.]+", cell))


def _named_columns(file: File, row: Row) -> Columns | None:
    """None if the row is no header. Of two columns, naming one is enough."""
    names = {place: column_name(cell) for place, cell in enumerate(row.cells) if cell}
    labels, images, vague = (
        [place for place, name in names.items() if name in known]
        for known in (CLASS_COLUMNS, IMAGE_COLUMNS, VAGUE_IMAGE_COLUMNS)
    )
    images = images or vague
    if not (labels or images) or any(SUFFIX.search(cell) for cell in row.cells):
        return None
    if len(names) == 2:
        images = images or [place for place in names if place not in labels]
        labels = labels or [place for place in names if place not in images]
    for kind, places in (("image", images), ("class", labels)):
        if len(places) != 1:
            found = " or ".join(repr(row.cells[place]) for place in places or names)
            raise UserError(
                f"{file.name}: line {row.line} does not say whether the {kind} is in {found}. Call that column "
                f"`{kind}`, and remove any other that could be taken for it."
            )
    return Columns(images[0], labels[0])


def _under_header(file: File, header: Row, columns: Columns, row: Row) -> tuple[str, str]:
    width = max(place for place, cell in enumerate(header.cells) if cell) + 1
    if len(row.cells) < width or any(row.cells[width:]):
        raise UserError(
            f"{file.name}: line {row.line} has {len(row.cells)} cells, and the header has {width}. Give each line "
            "all its cells, and quote those that hold the separator."
        )
    name = row.cells[columns.label]
    is_kaggles = column_name(header.cells[columns.label]) == KAGGLE_COLUMN
    return row.cells[columns.image], name.partition(" ")[0] if is_kaggles else name
