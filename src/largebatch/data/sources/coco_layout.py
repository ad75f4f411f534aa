"""Finding the annotation files of a data set in COCO's format, and the folders that hold their images."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial, reduce
from pathlib import Path

from largebatch.data.sources.coco_json import MAX_BYTES
from largebatch.data.sources.search import MAX_BRANCHES, MAX_DEPTH
from largebatch.data.sources.source import Hints, some
from largebatch.data.sources.tree import File, Folder, Node, as_folder, base_name, file_at, is_archive, node_at
from largebatch.errors import UserError

MAX_JSON_FILES = 32  # a folder with more holds a note on each image
SAMPLED_NAMES = 64
LIKELY = re.compile(
    r"(?<![a-z])(ms)?coco(?![a-z])|annot|instances|^images$|^(train|val|valid)\d*(\.zip|$)", re.IGNORECASE
)
# The words by which a path names a split. "valminusminival" is the 35,000 images that COCO 2014 adds to training.
ROLES = {
    "valminusminival": "extra",
    "minival": "minival",
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def _walk(folder: Folder, every_archive: bool, depth: int = MAX_DEPTH) -> Iterator[Folder]:
    yield folder
    crowded = len(folder.folders) > MAX_BRANCHES
    for inner in folder.folders.values() if depth else ():
        if LIKELY.search(base_name(inner)) or not (crowded or (is_archive(inner) and not every_archive)):
            yield from _walk(inner, every_archive, depth - 1)


def _role(node: Node) -> str | None:
    """By the last part of its path that names one."""
    for part in reversed(node.name.lower().split("/")):
        if roles := [ROLES[word] for word in re.findall("[a-z]+", part) if word in ROLES]:
            return roles[0]
    return None


def _is_coco(file: File) -> bool:
    if base_name(file).lower().startswith("instances"):  # these are the large ones, and need not be read twice
        return True
    text = file.load().replace(b"\0", b"") if file.size <= MAX_BYTES else b""
    has_objects = b'"bbox"' in text or b'"segmentation"' in text  # iNaturalist labels whole images in this format
    return b'"images"' in text and b'"category_id"' in text and has_objects


def annotation_files(root: Folder, every_archive: bool) -> list[File]:
    """COCO's own "instances" files hide those for captions and keypoints. An archive's copy of a file is left out."""
    found: dict[object, File] = {}
    for folder in _walk(root, every_archive):
        files = [file for name, file in folder.files.items() if name.lower().endswith(".json")]
        for file in files if len(files) <= MAX_JSON_FILES else ():
            found[base_name(file), _role(file), file.size] = file  # unpacked folders come after archives
    instances = [file for file in found.values() if "instances" in base_name(file).lower()]
    return list(filter(_is_coco, instances or found.values()))


def names_annotations(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() == ".json"


def choose_files(found: list[File], hints: Hints) -> tuple[list[File], File]:
    """The training files and the validation file. Beside COCO 2017's, those of other years are left out."""
    given = {role: path for role, path in (("train", hints.labels), ("val", hints.val)) if path}
    chosen = {role: _given_file(path) for role, path in given.items()}
    taken = {(base_name(file), file.size, file.stamp) for file in chosen.values()}
    found = [file for file in found if (base_name(file), file.size, file.stamp) not in taken]
    if {"train", "val"} <= set(map(_role, recent := [file for file in found if "2017" in base_name(file)])):
        found = recent

    def only(*roles: str | None) -> File | None:
        for role in roles:
            if len(files := [file for file in found if _role(file) == role]) > 1:
                raise UserError(
                    f"several annotation files could be meant: {some([file.name for file in files])}. Name the "
                    "training file with --labels, and the validation file with --val."
                )
            if files:
                return files[0]
        return None

    train, val = chosen.get("train") or only("train", None), chosen.get("val") or only("minival", "val", "test")
    if not (train and val):
        split, flag = ("validation", "--val") if train else ("training", "--labels")
        raise UserError(f"found annotations in COCO's format, but none for {split}. Name their file with {flag}.")
    extra = only("extra", "val") if _role(val) == "minival" and "train" not in chosen else None
    return [train, *filter(None, [extra])], val


def _given_file(path: Path) -> File:
    if names_annotations(path):
        return file_at(path)
    files = annotation_files(as_folder(node_at(path)), every_archive=True)
    if len(files) != 1:
        raise UserError(f"{path} holds {len(files)} annotation files in COCO's format; name one file")
    return files[0]


def image_finder(root: Folder, hints: Hints, file: File, split: str, names: list[str]) -> Callable[[str], File | None]:
    """It looks in the one folder that has most of `names`. Of equals, that is the split's own, or else the nearest."""
    sample = names[:: -(-len(names) // SAMPLED_NAMES) or 1]
    given = hints.labels if split == "train" else hints.val
    beside = [as_folder(node_at(given.parent if names_annotations(given) else given))] if given else []
    role = {"minival": "val", "extra": "val"}.get(own := _role(file) or split, own)

    def merit(folder: Folder) -> tuple[int, bool, int]:
        held = 0
        with suppress(UserError):  # a damaged archive that may have nothing to do with the images
            held = sum(_find(folder, name) is not None for name in sample)
        shared = itertools.takewhile(bool, map(str.__eq__, folder.name.split("/"), file.name.split("/")))
        return held, _role(folder) == role, len(list(shared))

    for every_archive in (False, True):
        # Images beside a file that the user names come before any of the same names in the source.
        tops = [*beside, root]
        best = max((max(_walk(top, every_archive), key=merit) for top in tops), key=lambda folder: merit(folder)[0])
        if merit(best)[0] or not names:
            return partial(_find, best)
    raise UserError(f"{root.name} holds none of the images that {file.name} lists, such as {names[0]}")


def _find(folder: Folder, name: str) -> File | None:
    """A name may begin with folders of the machine on which it was annotated."""
    *folders, last = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    for skipped in range(len(folders) + 1):
        with suppress(KeyError):
            return reduce(lambda outer, inner: outer.folders[inner], folders[skipped:], folder).files[last]
    return None
