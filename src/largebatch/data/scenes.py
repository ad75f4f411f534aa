"""Loading for detection: whole images with their objects, which the network then resizes and pads."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from largebatch.data import cocotools, draws, images
from largebatch.data.canvases import DECODING_ERRORS, Order, damaged
from largebatch.data.handover import Slots
from largebatch.data.loader import to_device
from largebatch.data.objects import Annotated, Objects
from largebatch.data.pack import Split
from largebatch.data.workers import Orders, WorkerPool

MIN_SIDE = 1e-2  # pixels; a narrower box could lose its width to float32's rounding

Arrays = dict[str, NDArray[Any]]


class SceneBatch(NamedTuple):
    pixels: list[Tensor]  # each H x W x C, uint8
    targets: list[dict[str, Tensor]]  # in training: boxes, labels, and masks as N x W x H


def grouped_by_shape(shuffled: NDArray[np.intp], upright: NDArray[np.bool_], group: int) -> NDArray[np.intp]:
    """The shuffle rearranged so that a group, which is padded to one size, holds only upright images or only others.

    A group stands where its first image stood. The few images that are left over come last.
    """
    places = np.full(len(shuffled), len(shuffled))
    for kind in (False, True):
        members = np.flatnonzero(upright[shuffled] == kind)
        members = members[: len(members) // group * group]
        places[members] = members[::group].repeat(group)
    return shuffled[np.argsort(places, kind="stable")]


class Scenes:
    def __init__(self, pack: Path, split: str, limit: int | None, flips: bool = False) -> None:
        self.split, self.objects, self.flips = Split(pack, split, limit), Objects(pack, split), flips
        self.masks = bool(self.split.header.objects and self.split.header.objects.masks)

    def __len__(self) -> int:
        return len(self.split)

    def annotated(self, index: int) -> Annotated:
        return self.objects[int(self.split.labels[index])]

    def upright(self) -> NDArray[np.bool_]:
        return self.objects.upright()[self.split.labels]

    def __getitem__(self, order: Order) -> list[Arrays]:
        flips = np.zeros(len(order.indices), bool)
        if self.flips and order.epoch is not None:
            flips = draws.uniform(order.seed, draws.Stream.SHIFT, order.epoch, order.positions, 1)[:, 0] < 0.5
        scenes = []
        for index, flip in zip(order.indices.tolist(), flips.tolist(), strict=True):
            try:
                image = self.split.image(index)
            except DECODING_ERRORS as error:
                raise damaged(index, error) from error
            pixels = np.array(images.to_pixels(image.transpose(images.MIRROR) if flip else image))
            scenes.append({"pixels": pixels} | ({} if order.epoch is None else self._target(index, flip)))
        return scenes

    def _target(self, index: int, flip: bool) -> Arrays:
        """Boxes are clipped to the image. Crowds and empty boxes are left out, and so count as background."""
        image = self.annotated(index)
        height, width = image["height"], image["width"]
        objects = [each for each in image["objects"] if not each["crowd"]]
        boxes = np.array([each["box"] for each in objects]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        boxes = boxes.clip(0, [width, height] * 2)
        kept = (boxes[:, 2:] - boxes[:, :2]).min(1) > MIN_SIDE
        objects, boxes = [each for each, keep in zip(objects, kept, strict=True) if keep], boxes[kept]
        if flip:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        target = {"boxes": boxes, "labels": np.array([each["label"] + 1 for each in objects], np.int64)}
        if self.masks:
            columns = cocotools.decode([each["mask"] or b"" for each in objects], height, width).transpose(0, 2, 1)
            target["masks"] = columns[:, ::-1].copy() if flip else columns
        return target


def _load(scenes: Scenes, order: Order, _: Slots) -> list[Arrays]:
    """Scenes differ in size, so a worker sends them whole."""
    return scenes[order]


class SceneLoader:
    def __init__(self, scenes: Scenes, orders: Orders, device: torch.device, workers: int, lasting: bool) -> None:
        self.scenes, self.orders, self.device = scenes, orders, device
        self._pool = WorkerPool(partial(_load, scenes), orders, workers, lasting) if workers else None

    def __iter__(self) -> Iterator[SceneBatch]:
        results = (result for result, _ in self._pool) if self._pool else map(self.scenes.__getitem__, self.orders())
        for loaded in results:
            moved = [{name: to_device(torch.from_numpy(a), self.device) for name, a in each.items()} for each in loaded]
            yield SceneBatch([each.pop("pixels") for each in moved], moved)
