"""Whether the folders or archives that would become classes are classes, and not shards or groups of classes."""

import itertools
import json
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from largebatch.data.sources.known import SYNSET
from largebatch.data.sources.label_lists import CLASS_COLUMNS, column_name
from largebatch.data.sources.source import some
from largebatch.data.sources.tree import File, Folder, is_archive
from largebatch.errors import UserError

SHARD = re.compile(
    r"(.*[\W_])?(shard|part|chunk|batch|split|fold|vol|train|training|data|images?|archive)s?[\W_]*\d+(-of-\d+)?",
    re.IGNORECASE,
)
NUMBERED_CLASS = re.compile(rf"{SYNSET.pattern}|(class|label|category)[\W_]*\d+", re.IGNORECASE)
CONTAINERS = {"images", "imgs", "img", "jpegimages", "pictures", "photos", "data", "files", "labels", "annotations"}
SIDECARS = (".json", ".cls", ".txt")  # WebDataset keeps each image's label in a file with the image's name
PADDED_NUMBER = re.compile(r"0\d{3,}")
MISSING_VALUES = {"na", "n/a", "#n/a", "nan", "null", "none", "-1", "-", "?"}
SAMPLED_SIDECARS = 16  # in each folder
SORT_THEM = "Sort the images into a folder for each class"


def check_not_shards(classes: Mapping[str, Folder]) -> None:
    """Numbers name the folders of many real classes. On archives, they usually count shards."""
    if classes and all(name.lower() in CONTAINERS for name in classes):
        raise UserError(f"{some(classes)} holds images, and names no class. {SORT_THEM}; or, if it does, add --as-is.")
    shards = [name for name in classes if SHARD.fullmatch(name)]
    if all(map(PADDED_NUMBER.fullmatch, classes)) and any(map(_has_captions, itertools.islice(classes.values(), 1))):
        shards = list(classes)  # as img2dataset writes them
    archives = [name for name, folder in classes.items() if is_archive(folder) and not NUMBERED_CLASS.fullmatch(name)]
    alike = len({re.sub(r"\d+", "0", name) for name in archives}) == 1 and len(archives) > 1
    if alike or 2 * len(shards) > len(classes):
        raise UserError(
            f"{some([classes[name].name for name in (archives if alike else shards)])} are named like shards, which "
            f"are not classes. {SORT_THEM}; or, if these are the classes, add --as-is."
        )


def _has_captions(folder: Folder) -> bool:
    """Whether its images have files beside them that do not settle their class."""
    sidecars = _sidecars(list(folder.all_files()))[:SAMPLED_SIDECARS]
    return bool(sidecars) and all(_label_in(sidecar) is None for sidecar in sidecars)


def check_not_missing_values(classes: Collection[str], origin: str) -> None:
    """For classes that only a list names. One more class would shift the numbers of the others."""
    if markers := [name for name in classes if name.lower() in MISSING_VALUES]:
        raise UserError(
            f"{origin} gives some images the class {some(markers)}, which usually means that they have none. Remove "
            "those images; or, if it is a class, add --as-is."
        )


def check_sidecars(classes: Mapping[str, list[File]]) -> None:
    """Where images have label files beside them, each folder must have one label, and each label one folder."""
    folder_of: dict[str, str] = {}
    for name, files in classes.items():
        sidecars = _sidecars(files)
        sample = sidecars[:: len(sidecars) // SAMPLED_SIDECARS + 1] + sidecars[:3] + sidecars[-1:]
        labels = {label for label in map(_label_in, sample) if label is not None}
        if len(labels) > 1 or any(folder_of.setdefault(label, name) != name for label in labels):
            raise UserError(
                f"{name} is a shard and not a class: its images have labels of their own, in files such as "
                f"{sample[0].name}. WebDataset's layout is not read. {SORT_THEM}."
            )


def _sidecars(files: list[File]) -> list[File]:
    images = {file.name.rpartition(".")[0] for file in files if not file.name.endswith(SIDECARS)}
    return [file for file in files if file.name.endswith(SIDECARS) and file.name.rpartition(".")[0] in images]


def _label_in(sidecar: File) -> str | None:
    """A class number alone, or a JSON field that is named like a class. Captions and boxes are neither."""
    with suppress(ValueError):
        content = json.loads(sidecar.read())
        if isinstance(content, dict):
            return next((str(value) for key, value in content.items() if column_name(key) in CLASS_COLUMNS), None)
        return str(content) if isinstance(content, int) else None
    return None


def check_not_nested(images: Mapping[str, list[File]]) -> None:
    """One folder inside a class, such as images/, merges nothing."""
    for name, files in images.items():
        folders = {file.name.rpartition("/")[0] for file in files}
        if len(folders) > 1:
            raise UserError(
                f"the class {name!r} would merge the folders {some(folders)}. If they are the classes, move them up "
                "beside each other, or name the folder that holds them as SOURCE and its validation twin with --val. "
                "If they are one class, add --as-is."
            )
