"""What every layout is read into: one class map, and each split's labelled images."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from largebatch.data.images import Pixels
from largebatch.data.objects import Annotations
from largebatch.data.sources.tree import File, file_at, text_lines
from largebatch.errors import UserError
from largebatch.profile import usable_cores

MAX_THREADS = 32
# By preference. A test split serves only where there is no other, since ImageNet's has no labels.
SPLIT_NAMES = {
    "train": ("train", "training", "ilsvrc2012_img_train"),
    "val": ("val", "validation", "valid", "ilsvrc2012_img_val", "test", "testing"),
}

Labelled = list[tuple[int, File]]


@dataclass(frozen=True)
class Source:
    classes: list[str]
    splits: dict[str, Labelled]
    shape: tuple[int, ...] | None = None  # height, width and channels, if the files are raw pixels
    features: bool = False  # then they are float32 values
    annotations: Annotations | None = None  # then each label is a row of the split's table


@dataclass(frozen=True)
class Hints:
    """What the user says about a source, beyond its path."""

    val: Path | None = None  # the validation images, if they are elsewhere
    labels: Path | None = None  # for a flat validation folder
    classes: Path | None = None  # a list of the classes to take
    skip: Path | None = None  # a list of images to leave out
    as_is: bool = False  # it only resembles a published data set, so skip the checks against that

    def arguments(self) -> list[str]:
        """As options of `largebatch prepare`, for a job that may start in another folder."""
        paths = {"val": self.val, "labels": self.labels, "classes": self.classes, "skip": self.skip}
        if missing := [path for path in paths.values() if path and not path.exists()]:
            raise UserError(f"{missing[0]} does not exist")
        return [f"--{name}={path.absolute()}" for name, path in paths.items() if path] + ["--as-is"] * self.as_is


@dataclass(frozen=True)
class Observer:
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None
    note: Callable[[str], None] = lambda text: None


def threads() -> int:
    return min(usable_cores(), MAX_THREADS)


def some(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:10]) + (f" and {len(names) - 10:,} more" if len(names) > 10 else "")


def names_to_skip(hints: Hints, names: Iterable[str], observer: Observer) -> set[str]:
    """The lines may be pasted from the message on unreadable images, with their reasons."""
    if not hints.skip:
        return set()
    skipped = {line.partition(": ")[0] for line in text_lines(file_at(hints.skip))}
    if unknown := skipped.difference(names):
        raise UserError(f"{hints.skip} names images that the source lacks: {some(unknown)}")
    observer.note(f"left out the {len(skipped):,} images that {hints.skip} names")
    return skipped


def labelled_pixels(file: File, pixels: Pixels, labels: list[int], classes: int) -> Labelled:
    """The images of a file that holds an array of them."""
    if len(labels) != len(pixels):
        raise UserError(f"{file.name} has {len(pixels):,} images, and there are {len(labels):,} labels for them")
    if strange := {str(label) for label in labels if label not in range(classes)}:
        raise UserError(f"{file.name} has labels outside 0 to {classes - 1}: {some(strange)}")
    return [
        (label, File(f"{file.name}/{index}", image.size, file.stamp, image.tobytes))
        for index, (label, image) in enumerate(zip(labels, pixels, strict=True))
    ]
