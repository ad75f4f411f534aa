"""One annotation file in COCO's format: reading it, checking it, and turning its shapes into run-length masks."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, ValidationError

from largebatch.data import cocotools
from largebatch.data.images import MAX_PIXELS
from largebatch.data.objects import Object
from largebatch.data.sources.source import some
from largebatch.data.sources.tree import File, parsing
from largebatch.errors import UserError
from largebatch.settings import describe

MAX_BYTES = 4 << 30
MAX_REACH = 4  # image sides by which a polygon may leave its image; drawing one takes memory for its whole outline
SECTIONS = ("images", "annotations", "categories")

T = TypeVar("T")
# "7" and 7.0 are 7. "007" and "1_2" stay text.
Id = Annotated[
    int | str, BeforeValidator(lambda id: int(id) if isinstance(id, str) and re.fullmatch("0|[1-9][0-9]*", id) else id)
]
Numbers = Annotated[list[float], AfterValidator(lambda values: np.array(values).tobytes())]  # a quarter of the memory
_record = pydantic.dataclasses.dataclass(frozen=True, slots=True, config=ConfigDict(allow_inf_nan=False))


def _as_polygons(shape: Any) -> Any:
    """Some tools leave out the outer list of a single polygon."""
    return [shape] if isinstance(shape, list) and shape and not isinstance(shape[0], list) else shape or None


@_record
class Image:
    id: Id
    file_name: str
    height: Annotated[int, Field(ge=1, le=MAX_PIXELS)]
    width: Annotated[int, Field(ge=1, le=MAX_PIXELS)]


@_record
class Category:
    id: Id
    name: Annotated[str, BeforeValidator(str)]


@_record
class RunLengths:
    size: tuple[int, int]
    counts: str | list[Annotated[int, Field(ge=0)]]


@_record
class Annotation:
    image_id: Id
    category_id: Id
    bbox: Annotated[tuple[float, float, float, float] | None, BeforeValidator(lambda box: box or None)] = None
    area: float | None = None
    iscrowd: bool | None = None
    polygons: Annotated[list[Numbers] | None, BeforeValidator(_as_polygons)] = None
    run_lengths: RunLengths | None = None

    @property
    def outlines(self) -> list[np.ndarray[Any, Any]]:
        """As in Detectron, a polygon needs three corners."""
        return [points for points in map(np.frombuffer, self.polygons or ()) if len(points) >= 6]  # type: ignore[arg-type]

    @property
    def has_mask(self) -> bool:
        return bool(self.run_lengths or self.outlines)


@dataclass(frozen=True)
class Contents:
    file: File
    images: list[Image]
    categories: dict[int | str, str]
    annotations: dict[int | str, list[Annotation]]  # by image


def in_order(id: int | str) -> tuple[bool, int | str]:
    return isinstance(id, str), id


def read_contents(file: File) -> Contents:
    if file.size > MAX_BYTES:
        raise UserError(f"{file.name} is over the limit of 4 GiB for an annotation file")

    def compact(values: dict[str, Any]) -> object:
        """Called as each JSON object ends, so that the polygons never all exist as lists."""
        return _annotation(file, values) if "image_id" in values and "category_id" in values else values

    try:
        whole = json.loads(_loaded(file), object_hook=compact)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.name} is not valid JSON; is it cut short? ({error})") from None
    for section in SECTIONS:
        if not isinstance(whole, dict) or not isinstance(whole.get(section), list):
            raise UserError(f'{file.name} has no list of "{section}", which COCO\'s format for objects requires')
    images = [_checked(Image, each, file) for each in whole["images"]]
    categories = [_checked(Category, each, file) for each in whole["categories"]]
    by_image = defaultdict(list)
    for each in whole["annotations"]:
        annotation = each if isinstance(each, Annotation) else _annotation(file, each)
        by_image[annotation.image_id].append(annotation)
    _check_ids(file, "image", [image.id for image in images], by_image)
    used = {each.category_id for annotations in by_image.values() for each in annotations}
    _check_ids(file, "category", [category.id for category in categories], used)
    return Contents(file, images, {category.id: category.name for category in categories}, dict(by_image))


def _loaded(file: File) -> bytes:
    with parsing(file, "an annotation file"):
        return file.load()


def _annotation(file: File, values: Any) -> Annotation:
    if isinstance(values, dict):
        shape = values.pop("segmentation", None)
        values["run_lengths" if isinstance(shape, dict) else "polygons"] = shape or None
    return _checked(Annotation, values, file)


def _checked(kind: type[T], values: Any, file: File) -> T:
    if not isinstance(values, dict):
        raise UserError(f"{file.name}: each {kind.__name__.lower()} should be an object, and one is {values!r:.60}")
    try:
        return kind(**values)
    except ValidationError as error:
        raise UserError(f"{file.name}: {kind.__name__.lower()} {values.get('id')}: {describe(error)[0]:.300}") from None


def _check_ids(file: File, kind: str, listed: list[int | str], used: Iterable[int | str]) -> None:
    if repeated := [str(id) for id, count in Counter(listed).items() if count > 1]:
        raise UserError(f"{file.name} lists these {kind} ids more than once: {some(repeated)}")
    if unlisted := [str(id) for id in set(used).difference(listed)]:
        raise UserError(f"{file.name} has annotations whose {kind}_id it does not list: {some(unlisted)}")


def object_of(annotation: Annotation, image: Image, label: int, masks: bool) -> Object:
    """What is missing of the box, the area and the mask is filled in from the others."""
    tools, mask = cocotools.module("mask"), _mask_of(annotation, image)
    if not (annotation.bbox or mask):
        raise ValueError("an annotation has neither a bbox nor a segmentation")
    box = list(annotation.bbox or map(float, tools.toBbox(mask)))
    area = annotation.area if annotation.area is not None else float(tools.area(mask)) if mask else box[2] * box[3]
    if masks and not mask:
        left, right = np.clip([box[0], box[0] + max(box[2], 0)], 0, image.width)
        top, bottom = np.clip([box[1], box[1] + max(box[3], 0)], 0, image.height)
        (mask,) = tools.frPyObjects([[left, top, right, top, right, bottom, left, bottom]], image.height, image.width)
    return Object(
        label=label, box=box, area=area, crowd=bool(annotation.iscrowd), mask=mask["counts"] if mask else None
    )


def _mask_of(annotation: Annotation, image: Image) -> dict[str, Any] | None:
    tools, size = cocotools.module("mask"), (image.height, image.width)
    if image.height * image.width > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if outlines := annotation.outlines:
        for points in outlines:
            if len(points) % 2 or np.abs(points).max() > (1 + MAX_REACH) * max(size):
                raise ValueError("a polygon is no list of x, y pairs in or near the image")
        return dict(tools.merge(tools.frPyObjects([points.tolist() for points in outlines], *size)))
    if (given := annotation.run_lengths) is None:
        return None
    if given.size != size:
        raise ValueError(f"a run-length mask has size {list(given.size)}, and the image has {list(size)}")
    counts = given.counts if isinstance(given.counts, list) else _runs_in(given.counts)
    if sum(counts) != image.height * image.width or min(counts) < 0:  # pycocotools would read beyond them
        raise ValueError("the runs of a mask do not add up to the image's pixels")
    return dict(tools.frPyObjects({"size": size, "counts": counts}, *size))


def _runs_in(text: str) -> list[int]:
    """A compressed run is signed groups of five bits, lowest first. From the fourth, it is relative to two before."""
    runs: list[int] = []
    value = shift = 0
    for code in (ord(character) - 48 for character in text):
        value |= (code & 31) << shift
        shift += 5
        if not code & 32 or shift > 35:
            runs.append(value - (1 << shift if code & 16 else 0) + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs
