"""Box and mask AP, by pycocotools."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from largebatch.data import cocotools
from largebatch.data.objects import Annotated, Object

MAX_DETECTIONS = 100  # per image and class, as in COCO's own AP
COLUMNS = ("val_box_ap", "val_mask_ap", "val_box_ap50", "val_mask_ap50")

Found = tuple[Object, float]  # with its score


def average_precision(images: Sequence[Annotated], found: Sequence[list[Found]], masks: bool) -> dict[str, float]:
    """In percent: the mean over IoU thresholds from 0.5 to 0.95, and at 0.5. `found` is by image."""
    truth = [[(each, 1.0) for each in image["objects"]] for image in images]
    scores = {}
    with contextlib.redirect_stdout(io.StringIO()):
        indexed = [_indexed(images, each) for each in (truth, found)]
        for name, kind in (("box", "bbox"), ("mask", "segm"))[: 1 + masks]:
            scorer = cocotools.module("cocoeval").COCOeval(*indexed, kind)
            # By default it would also match within each of three ranges of size, and take four times as long.
            scorer.params.areaRng, scorer.params.areaRngLbl = scorer.params.areaRng[:1], ["all"]
            scorer.params.maxDets = [MAX_DETECTIONS]
            scorer.evaluate()
            scorer.accumulate()
            precision = scorer.eval["precision"]  # -1 for a class that has no object
            for suffix, values in (("ap", precision), ("ap50", precision[0])):
                scores[f"val_{name}_{suffix}"] = 100 * float(np.mean(values[values > -1])) if values.max() > -1 else 0.0
    return scores


def _indexed(images: Sequence[Annotated], objects: Sequence[Sequence[Found]]) -> Any:
    """Objects are numbered from 1, since pycocotools takes a match with number 0 for a miss."""
    annotations = [
        as_result(each, score, image)
        | {"image_id": number, "category_id": each["label"], "area": each["area"], "iscrowd": int(each["crowd"])}
        for number, (image, own) in enumerate(zip(images, objects, strict=True))
        for each, score in own
    ]
    for number, annotation in enumerate(annotations, 1):
        annotation["id"] = number
    indexed = cocotools.module("coco").COCO()
    indexed.dataset = {
        "images": [{"id": at, "height": image["height"], "width": image["width"]} for at, image in enumerate(images)],
        "categories": [{"id": label} for label in sorted({each["category_id"] for each in annotations})],
        "annotations": annotations,
    }
    indexed.createIndex()
    return indexed


def as_result(each: Object, score: float, image: Annotated) -> dict[str, Any]:
    """An entry of COCO's results format, but for its two ids."""
    result: dict[str, Any] = {"bbox": each["box"], "score": score}
    if each["mask"] is not None:
        result["segmentation"] = {"size": [image["height"], image["width"]], "counts": each["mask"].decode()}
    return result
