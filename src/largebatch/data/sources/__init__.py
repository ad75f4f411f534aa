"""Data sets as they are downloaded. Each layout has a module, with `matches(folder)` and `read`."""

from dataclasses import replace
from pathlib import Path

from largebatch.data.sources import arrays, cifar, coco, folders, idx, parquet
from largebatch.data.sources.coco_layout import annotation_files, names_annotations
from largebatch.data.sources.known import check_classes, check_counts
from largebatch.data.sources.search import search
from largebatch.data.sources.source import SPLIT_NAMES, Hints, Observer, Source, names_to_skip
from largebatch.data.sources.tree import ARCHIVE, Folder, as_folder, node_at
from largebatch.errors import UserError

SELF_LABELLED = (
    (idx.matches, idx.read),
    (cifar.matches, cifar.read),
    (parquet.matches, parquet.read),
    (arrays.matches, arrays.read),
)


def read_source(path: Path, hints: Hints, observer: Observer) -> Source:
    """List and label the images, or refuse, naming the cause."""
    if names_annotations(path):
        raise UserError(f"SOURCE should be the folder that holds the images; name {path.name} with --labels")
    root = as_folder(node_at(path))
    source = _read_layout(root, hints, observer)
    splits = ["train", "val"]
    if source is None:
        source, splits = _read_validation_alone(root, hints, observer), ["val"]
    _check_filled(source, splits, path)
    if "train" in splits:
        check_counts(source, hints, observer)
    if hints.skip and not source.annotations:  # whose reader has left them out
        source = _without(source, hints, observer)
        _check_filled(source, splits, path)
        if "train" in splits:
            check_classes(source, hints)
    return source


def _check_filled(source: Source, splits: list[str], path: Path) -> None:
    for split in splits:
        if not source.splits[split]:
            raise UserError(f"{path} holds no {split} images")


def _without(source: Source, hints: Hints, observer: Observer) -> Source:
    skipped = names_to_skip(hints, (file.name for images in source.splits.values() for _, file in images), observer)
    splits = {split: [each for each in kept if each[1].name not in skipped] for split, kept in source.splits.items()}
    return replace(source, splits=splits)


def _read_layout(root: Folder, hints: Hints, observer: Observer) -> Source | None:
    """None if there are no training images."""
    if (found := annotation_files(root, every_archive=False)) or names_annotations(hints.val):
        return coco.read(root, found, hints, observer)
    trail = search(root, lambda folder: folders.matches(folder) or any(each(folder) for each, _ in SELF_LABELLED))
    if trail is None and not hints.val:
        if found := annotation_files(root, every_archive=True):
            return coco.read(root, found, hints, observer)
        return None
    for matches, read in SELF_LABELLED:
        if trail and matches(trail[0]):
            _refuse_hints(trail[0], hints)
            return read(trail[0])
    return folders.read(trail or [root], hints, observer)


def _refuse_hints(folder: Folder, hints: Hints) -> None:
    if hints.val or hints.labels or hints.classes:
        raise UserError(f"{folder.name} has its own splits and labels; drop --val, --labels and --classes")


def _read_validation_alone(root: Folder, hints: Hints, observer: Observer) -> Source:
    trail = search(root, lambda folder: parquet.holds_validation(folder) or folders.holds_validation(folder))
    if trail is None and ARCHIVE.sub("", root.name).lower() not in SPLIT_NAMES["val"]:
        raise UserError(
            f"found no data set in {root.name}. It should hold train/<class>/ and val/<class>/, ImageNet's archives, "
            "parquet shards, MNIST's or CIFAR's files, annotations in COCO's format, or train_features.npy. If it "
            "holds the training classes themselves, add --val. For `evaluate`, val/<class>/ alone is enough."
        )
    observer.note("found no training images, so the pack serves only `evaluate`")
    if trail and parquet.holds_validation(trail[0]):
        _refuse_hints(trail[0], hints)
        return parquet.read(trail[0])
    return folders.read_validation(trail or [root], hints, observer)
