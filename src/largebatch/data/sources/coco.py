"""COCO, and any data set in its format. The rules on what is kept are those of torchvision's reference."""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from largebatch.data import cocotools
from largebatch.data.objects import Annotated, Annotations, table_of
from largebatch.data.sources.coco_json import Annotation, Contents, Image, in_order, object_of, read_contents
from largebatch.data.sources.coco_layout import choose_files, image_finder
from largebatch.data.sources.source import Hints, Observer, Source, names_to_skip, some
from largebatch.data.sources.tree import File, Folder, file_at, text_lines
from largebatch.errors import UserError

Labels = dict[int | str, int]  # by category id


@dataclass(frozen=True, slots=True)
class _Listed:
    image: Image
    annotations: list[Annotation]
    listing: File  # the annotation file
    file: File | None

    @property
    def name(self) -> str:
        return self.file.name if self.file else self.image.file_name


def read(root: Folder, found: list[File], hints: Hints, observer: Observer) -> Source:
    cocotools.module("mask")  # before the minutes of reading
    training_files, validation_file = choose_files(found, hints)
    observer.note(
        f"training objects from {' and '.join(file.name for file in training_files)}, validation objects from "
        f"{validation_file.name}"
    )
    training, validation = list(map(read_contents, training_files)), read_contents(validation_file)
    categories = _categories([*training, validation], hints)
    labels = {id: label for label, id in enumerate(categories)}

    def listed(contents: Contents, split: str) -> list[_Listed]:
        find = image_finder(root, hints, contents.file, split, [image.file_name for image in contents.images])
        return [
            _Listed(
                image,
                [each for each in contents.annotations.get(image.id, ()) if each.category_id in labels],
                contents.file,
                find(image.file_name),
            )
            for image in contents.images
        ]

    splits = {"train": listed(training[0], "train"), "val": listed(validation, "val")}
    for extra in training[1:]:  # it may be the whole of 2014's validation set, of which minival is a part
        held_out = {image.id for image in validation.images}
        splits["train"] += [each for each in listed(extra, "train") if each.image.id not in held_out]
    splits = _usable(splits, hints, observer)

    with_mask = Counter(each.has_mask for images in splits.values() for one in images for each in one.annotations)
    masks = with_mask[True] > 0
    if with_mask[False]:
        observer.note(
            f"{with_mask[False]:,} objects have no mask, so each one's box stands for it"
            if masks
            else "the objects have no masks, so runs on this pack learn and score boxes alone"
        )
    made = {
        split: table_of(_rows(images, labels, masks, lambda done, total: observer.progress("objects", done, total)))
        for split, images in splits.items()
    }
    tables, digest = {split: table for split, (table, _) in made.items()}, "".join(each for _, each in made.values())
    files = {split: [(row, each.file) for row, each in enumerate(kept) if each.file] for split, kept in splits.items()}
    return Source(list(categories.values()), files, annotations=Annotations(tables, digest, list(categories), masks))


def _categories(files: list[Contents], hints: Hints) -> dict[int | str, str]:
    """Names by id, in the order of the ids. Gaps between them get no label."""
    names: dict[int | str, str] = {}
    for contents in files:
        for id, name in contents.categories.items():
            if names.setdefault(id, name) != name:
                raise UserError(
                    f"category {id} is {name!r} in {contents.file.name} and {names[id]!r} in {files[0].file.name}. "
                    "Export both splits with one list of categories."
                )
    wanted = set(text_lines(file_at(hints.classes)) if hints.classes else names.values())
    if unknown := wanted.difference(names.values()):
        raise UserError(f"{hints.classes} names categories that the source lacks: {some(unknown)}")
    return {id: names[id] for id in sorted(names, key=in_order) if names[id] in wanted}


def _usable(splits: dict[str, list[_Listed]], hints: Hints, observer: Observer) -> dict[str, list[_Listed]]:
    """In the order of their ids, which is the one in which pycocotools breaks ties."""
    skipped = names_to_skip(hints, (each.name for images in splits.values() for each in images), observer)
    splits = {
        split: sorted((each for each in images if each.name not in skipped), key=lambda each: in_order(each.image.id))
        for split, images in splits.items()
    }
    annotated = [each for each in splits["train"] if any(not a.bbox or min(a.bbox[2:]) > 1 for a in each.annotations)]
    if not annotated:
        raise UserError(
            "no training image has a box over one pixel wide and high. A bbox is left, top, width and height, in "
            "pixels."
        )
    if bare := len(splits["train"]) - len(annotated):
        observer.note(f"left out {bare:,} training images that have no object over one pixel wide and high")
    if all(annotation.iscrowd for each in splits["val"] for annotation in each.annotations):
        raise UserError("the validation images have no objects to score. Name another annotation file with --val.")
    splits["train"] = annotated
    if absent := [each.name for images in splits.values() for each in images if not each.file]:
        heading = f"{len(absent):,} of the annotated images are missing. Add them, or list them for --skip:"
        raise UserError("\n  ".join([heading, *absent]))
    return splits


def _rows(images: list[_Listed], labels: Labels, masks: bool, tell: Callable[[int, int], None]) -> Iterator[Annotated]:
    for done, listed in enumerate(images, 1):
        image = listed.image
        try:
            objects = [object_of(each, image, labels[each.category_id], masks) for each in listed.annotations]
        except ValueError as error:
            raise UserError(f"{listed.listing.name}: image {image.id}: {error}") from None
        yield Annotated(id=json.dumps(image.id), height=image.height, width=image.width, objects=objects)
        tell(done, len(images))
