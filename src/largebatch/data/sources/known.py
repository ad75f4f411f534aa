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
    if all(map(SYNSET.fullmatch, source.classes)):
        return "imagenet"
    marked = next((name for name, marks in MARKS.items() if marks <= set(source.classes)), None)
    digits = source.classes == list("0123456789") and (source.shape or len(source.splits["val"]) == 10_000)
    return marked or ("mnist" if digits else None)


def check_counts(source: Source, hints: Hints, observer: Observer) -> None:
    """Counts near the published ones are refused, as a likely accident. Counts far from them are only reported."""
    labels = {split: {label for label, _ in images} for split, images in source.splits.items()}
    empty = {
        split: [name for label, name in enumerate(source.classes) if label not in found]
        for split, found in labels.items()
    }
    if empty["train"] and not hints.as_is:
        raise UserError(f"these classes have no training images: {some(empty['train'])}. To go on, add --as-is.")
    if empty["val"]:
        observer.note(f"the validation images cover {len(labels['val']):,} of the {len(source.classes):,} classes")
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
    if ((nearly_all_images or nearly_all_classes) and not hints.classes) or (hints.classes and scored_on_part):
        raise UserError(f"{difference}. Complete the source, or add --as-is if this is intended.")
    observer.note(f"{difference}, so runs on it are not compared with published values")
