"""Labels that come apart from their images: ImageNet's devkit, Kaggle's CSV file, and plain lists."""

import csv
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from largebatch.data.sources.known import SYNSET
from largebatch.data.sources.search import search
from largebatch.data.sources.tree import (
    File,
    Folder,
    Node,
    as_folder,
    is_archive,
    matlab_variables,
    parsing,
    text_lines,
)
from largebatch.errors import UserError

DEVKIT_TRUTH = "ILSVRC2012_validation_ground_truth.txt"
LISTS = ("LOC_val_solution.csv", "imagenet_2012_validation_synset_labels.txt", "val_annotations.txt")


@dataclass(frozen=True)
class Labels:
    origin: str = ""
    by_image: dict[str, str] = field(default_factory=dict)  # from an image's name, without its suffix, to its class
    by_number: dict[int, str] = field(default_factory=dict)  # the devkit's numbers, which are not in sorted order

    def of(self, image: File) -> str | None:
        return self.by_image.get(PurePosixPath(image.name).stem)


def find_labels(folders: list[Folder]) -> Labels:
    for folder in folders:
        for name, inner in folder.folders.items():
            if name.lower().startswith("ilsvrc2012_devkit_t12"):
                return read_labels(inner)
    lists = [folder.files[name] for folder in folders for name in LISTS if name in folder.files]
    return read_labels(lists[0]) if lists else Labels()


def read_labels(node: Node) -> Labels:
    return _read_list(node) if isinstance(node, File) and not is_archive(node) else _read_devkit(as_folder(node))


def _in_order(classes: list[str]) -> dict[str, str]:
    """Keyed by the official names, so that a missing image shifts no label."""
    return {f"ILSVRC2012_val_{number:08d}": name for number, name in enumerate(classes, 1)}


def _read_devkit(devkit: Folder) -> Labels:
    trail = search(devkit, lambda folder: {"meta.mat", DEVKIT_TRUTH} <= set(folder.files))
    if trail is None:
        raise UserError(f"{devkit.name} lacks the devkit's data/meta.mat and data/{DEVKIT_TRUTH}")
    meta, truth = trail[0].files["meta.mat"], trail[0].files[DEVKIT_TRUTH]
    with parsing(meta, "the devkit's table of synsets"):
        synsets = matlab_variables(meta)["synsets"]
        by_number = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if row["num_children"] == 0}
    with parsing(truth, "a list of the devkit's class numbers"):
        return Labels(devkit.name, _in_order([by_number[int(line)] for line in text_lines(truth)]), by_number)


def _read_list(file: File) -> Labels:
    """Lines of `image,class`, or one class a line for ImageNet's validation images in order."""
    lines = text_lines(file)
    kaggle = lines[:1] == ["ImageId,PredictionString"]  # its class is followed by boxes
    separator = next((each for each in "\t,;" if each in "".join(lines[:1])), " ")
    with parsing(file, "a list of labels"):
        cells = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = [row for each in cells if (row := [cell.strip() for cell in each if cell.strip()])]
    if kaggle:
        rows = [[row[0], *" ".join(row[1:]).split()[:1]] for row in rows]
    if all(len(row) == 1 for row in rows):
        lines = [row[0] for row in rows]
        if 0 < len(odd := [line for line in lines if not SYNSET.fullmatch(line)]) < len(lines) / 2:
            raise UserError(f"{file.name}: the line {odd[0]!r} is no synset, and would shift the labels after it")
        return Labels(file.name, _in_order(lines))
    by_image: dict[str, str] = {}
    for row in rows[kaggle:]:
        if len(row) < 2:
            raise UserError(f"{file.name}: the line {row[0]!r} should name an image and its class")
        image, name = PurePosixPath(row[0].strip()).stem, row[1].strip()
        if by_image.setdefault(image, name) != name:
            raise UserError(f"{file.name} gives {image} two classes, {by_image[image]} and {name}")
    return Labels(file.name, by_image)
