"""Data sets as they are downloaded. Each layout has a module, with `matches(folder)` and `read`."""

from dataclasses import replace
from pathlib import Path

from largebatch.data.sources import arrays, cifar, coco, folders, idx, parquet
from largebatch.data.sources.coco_layout import annotation_files, names_annotations
from largebatch.data.sources.known import check_classes, check_counts
from largebatch.data.sources.search import search
from largebatch.data.sources.source import Hints, Observer, Source, names_to_skip
from largebatch.data.sources.tree import Folder, as_folder, node_at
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
    source = _read_layout(as_folder(node_at(path)), hints, observer)
    _check_filled(source, path)
    check_counts(source, hints, observer)
    if hints.skip and not source.annotations:  # whose reader has left them out
        source = _without(source, hints, observer)
        _check_filled(source, path)
        check_classes(source, hints)
    return source


def _check_filled(source: Source, path: Path) -> None:
    for split, images in source.splits.items():
        if not images:
            raise UserError(f"{path} holds no {split} images")


def _without(source: Source, hints: Hints, observer: Observer) -> Source:
    skipped = names_to_skip(hints, (file.name for images in source.splits.values() for _, file in images), observer)
    splits = {split: [each for each in kept if each[1].name not in skipped] for split, kept in source.splits.items()}
    return replace(source, splits=splits)


def _read_layout(root: Folder, hints: Hints, observer: Observer) -> Source:
    if (found := annotation_files(root, every_archive=False)) or names_annotations(hints.val):
        return coco.read(root, found, hints, observer)
    trail = search(root, lambda folder: folders.matches(folder) or any(each(folder) for each, _ in SELF_LABELLED))
    if trail is None and not hints.val:
        if found := annotation_files(root, every_archive=True):
            return coco.read(root, found, hints, observer)
        raise UserError(
            f"found no data set in {root.name}. It should hold train/<class>/ and val/<class>/, ImageNet's archives, "
            "parquet shards, MNIST's or CIFAR's files, annotations in COCO's format, or train_features.npy. If it "
            "holds the training classes themselves, add --val."
        )
    for matches, read in SELF_LABELLED:
        if trail and matches(trail[0]):
            if hints.val or hints.labels or hints.classes:
                raise UserError(f"{trail[0].name} has its own splits and labels; drop --val, --labels and --classes")
            return read(trail[0])
    return folders.read(trail or [root], hints, observer)
