"""Labels that come apart from their images: ImageNet's devkit, Kaggle's CSV file, and plain lists."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from largebatch.data.sources.label_lists import in_imagenet_order, read_list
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
    if isinstance(node, File) and not is_archive(node):
        return Labels(node.name, read_list(node))
    return _read_devkit(as_folder(node))


def _read_devkit(devkit: Folder) -> Labels:
    trail = search(devkit, lambda folder: {"meta.mat", DEVKIT_TRUTH} <= set(folder.files))
    if trail is None:
        raise UserError(f"{devkit.name} lacks the devkit's data/meta.mat and data/{DEVKIT_TRUTH}")
    meta, truth = trail[0].files["meta.mat"], trail[0].files[DEVKIT_TRUTH]
    with parsing(meta, "the devkit's table of synsets"):
        synsets = matlab_variables(meta)["synsets"]
        by_number = {int(row["ILSVRC2012_ID"]): str(row["WNID"]) for row in synsets if row["num_children"] == 0}
    with parsing(truth, "a list of the devkit's class numbers"):
        return Labels(devkit.name, in_imagenet_order([by_number[int(line)] for line in text_lines(truth)]), by_number)
