"""Recognising published data sets, to catch a download or an unpacking that stopped short."""

import re

from largebatch.catalogue import DATA_SETS
from largebatch.data.sources.source import Hints, Observer, Source, some
from largebatch.errors import UserError

SYNSET = re.compile(r"n\d{8}")
FASHION_CLASSES = [
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
]
# Classes that together mark a data set.
MARKS = {
    "imagenet": {"tench, Tinca tinca", "goldfish, Carassius auratus"},
    "cifar10": {"airplane", "automobile", "frog"},
    "cifar100": {"aquarium_fish", "lawn_mower", "sweet_pepper"},
    "fashion-mnist": {"Pullover", "Ankle boot"},
}


def resembles(source: Source) -> str | None:
    if source.features:
        return None
    if source.annotations:
        return "coco" if {"person", "toothbrush", "fire hydrant"} <= set(source.classes) else None
    if all(map(SYNSET.fullmatch, source.classes)):
        return "imagenet"
    marked = next((name for name, marks in MARKS.items() if marks <= set(source.classes)), None)
    digits = source.classes == list("0123456789") and (source.shape or len(source.splits["val"]) == 10_000)
    return marked or ("mnist" if digits else None)


def _uncovered(source: Source, split: str) -> list[str]:
    if source.annotations:  # COCO's format may list a category that has no objects
        return []
    found = {label for label, _ in source.splits[split]}
    return [name for label, name in enumerate(source.classes) if label not in found]


def check_classes(source: Source, hints: Hints) -> None:
    if hints.as_is or source.annotations:
        return
    if empty := _uncovered(source, "train"):
        raise UserError(f"these classes have no training images: {some(empty)}. To go on, add --as-is.")


def check_counts(source: Source, hints: Hints, observer: Observer) -> None:
    """Counts near the published ones are refused, as a likely accident. Counts far from them are only reported."""
    check_classes(source, hints)
    if unscored := len(_uncovered(source, "val")):
        total = len(source.classes)
        observer.note(f"the validation images cover {total - unscored:,} of the {total:,} classes")
    name = resembles(source)
    if hints.as_is or not name or not (published := DATA_SETS[name].counts):
        return
    counts = (len(source.splits["train"]), len(source.splits["val"]), len(source.classes))
    if counts == published:
        observer.note(f"the counts are those of {name}")
        return
    text = "{:,} training images, {:,} validation images and {:,} classes".format
    difference = f"this looks like {name}, which has {text(*published)}, but it has {text(*counts)}"
    nearly_all_images = 0.5 <= counts[0] / published[0] <= 1.1
    nearly_all_classes = counts[2] != published[2] and 0.9 <= counts[2] / published[2] <= 1.1
    # A wider set of classes, such as ImageNet-5k, is scored on the whole of the usual validation set.
    scored_on_part = counts[2] > published[2] and counts[1] != published[1]
    chosen_subset = hints.classes and counts[2] != published[2]
    if name == "coco" and counts[1] > published[1]:
        difference += ". COCO 2014 needs instances_minival2014.json for the papers' split"
    if scored_on_part if chosen_subset else nearly_all_images or nearly_all_classes:
        raise UserError(f"{difference}. Complete the source, or add --as-is if this is intended.")
    observer.note(f"{difference}, so runs on it are not compared with published values")
