"""A small data set in COCO's format with every awkward kind of entry, and a detector to train on it."""

import json

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {3: (230, 40, 40), 7: (40, 230, 40), 90: (40, 40, 230)}  # by category id, with gaps
UNUSED_CATEGORY = 12
DETECTOR = {
    "model": "mask-rcnn-tiny",
    "data": "shapes",
    "batch": 6,
    "epochs": 2,
    "train_images": 12,
    "val_images": 5,
    "precision": "float64",
    "optimizer": {"lr": 0.01, "weight_decay": 1e-4},
}


def runs_of(mask):
    """Lengths of the runs down the columns, beginning with zeros."""
    flat = np.concatenate([[0], mask.T.ravel()])
    edges = np.flatnonzero(np.diff(flat))
    return np.diff([0, *edges, mask.size]).tolist()


def _scene(number, generator):
    """Noise with two shapes side by side. Returns it with their annotations."""
    from pycocotools import mask as tools

    height, width = (64, 80) if number % 3 else (84, 64)
    image = Image.fromarray(generator.integers(60, size=(height, width, 3), dtype=np.uint8))
    annotations = []
    for half in range(2):
        across, down = generator.integers(18, 28, size=2).tolist()
        left, top = half * width // 2 + int(generator.integers(4)), int(generator.integers(height - down))
        right, bottom, category = left + across, top + down, int(generator.choice(list(COLOURS)))
        outline = [left, top, right, top, right, bottom, left + across / 3, bottom]
        ImageDraw.Draw(image).polygon(outline, COLOURS[category])
        (compressed,) = tools.frPyObjects([outline], height, width)
        shapes = [
            [outline, [1, 1, 5, 5]] if number == 6 else [outline],  # a line is no polygon
            {"size": [height, width], "counts": runs_of(tools.decode(compressed))},
            {"size": [height, width], "counts": compressed["counts"].decode()},
        ]
        box, area = [left, top, across, down], float(tools.area(compressed))
        annotations.append({"category_id": category, "bbox": box, "area": area, "segmentation": shapes[number % 3]})
    if number == 1:
        annotations[1]["iscrowd"] = 1
    if number == 2:  # a box without a width, and one that leaves the image
        for box in ([9, 9, 0, 7], [width - 9, -3, 20, 12]):
            outline = [box[0], box[1], box[0] + box[2], box[1], box[0], box[1] + box[3]]
            annotations.append({"category_id": 3, "bbox": box, "area": box[2] * box[3] / 2, "segmentation": [outline]})
    return image.convert("L") if number == 5 else image, [] if number == 4 else annotations


def write_coco(folder, counts=(21, 17)):
    """In the layout of COCO 2017. In each split, one image has no annotation."""
    generator = np.random.default_rng(0)
    (folder / "annotations").mkdir(parents=True)
    for first, split, count in zip((1000, 2000), ("train2017", "val2017"), counts, strict=True):
        (folder / split).mkdir()
        images, annotations = [], []
        for number in generator.permutation(count).tolist():
            image, own = _scene(number, generator)
            id = first + 7 * number
            image.save(folder / split / f"{id}.png")
            images.append({"id": id, "file_name": f"{id}.png", "height": image.height, "width": image.width})
            annotations += [{"iscrowd": 0, "image_id": id} | each for each in own]
        whole = {
            "images": images,
            "annotations": [each | {"id": number} for number, each in enumerate(annotations, 1)],
            "categories": [{"id": id, "name": f"kind {id}"} for id in (*COLOURS, UNUSED_CATEGORY)],
        }
        (folder / "annotations" / f"instances_{split}.json").write_text(json.dumps(whole))
    return folder
