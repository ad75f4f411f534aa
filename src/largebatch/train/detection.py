"""The detection task: from whole images to Mask R-CNN's summed losses, and to box and mask AP.

A forward pass holds one group, as one GPU does in the papers. Its images are padded together, its samples come from
its own seed, and its losses are means over its own samples. So nothing depends on which rank takes it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.models.detection.transform import resize_boxes

from largebatch.data import cocotools
from largebatch.data.canvases import evaluation_orders, training_orders
from largebatch.data.header import read_header
from largebatch.data.objects import Object
from largebatch.data.scenes import SceneBatch, SceneLoader, Scenes, grouped_by_shape
from largebatch.models.context import PassContext
from largebatch.models.detector import build_detector, load_backbone
from largebatch.models.state import read_backbone
from largebatch.placement import split_evenly
from largebatch.pulse import Phase, Pulse
from largebatch.spec import RunSpec
from largebatch.sync.world import World
from largebatch.task import Task, backbone_link
from largebatch.train.average_precision import COLUMNS, Found, average_precision
from largebatch.train.checkpoint import final_weights
from largebatch.train.compute import Compute
from largebatch.train.logs import metric_columns

MASK_THRESHOLD = 0.5


class Detection(nn.Module):
    columns = metric_columns(*COLUMNS)
    results = COLUMNS[:2]

    def __init__(self, spec: RunSpec, pack: Path, compute: Compute, device: torch.device) -> None:
        super().__init__()
        header = read_header(pack)
        self.spec, self.pack, self.compute, self.device = spec, pack, compute, device
        self.masks = bool(header.objects and header.objects.masks)
        self.network = build_detector(spec, len(header.classes), self.masks)
        self.context = PassContext(spec.group)
        self.norm_layers: list[Any] = []  # BN is frozen
        # Channels-last suits tensor cores. On a CPU it makes this network's step a fifth slower than the stock one.
        self.layout = torch.channels_last if compute.autocast_type else torch.contiguous_format
        self.network.to(device, compute.weight_type, memory_format=self.layout)

    def load_start(self, task: Task) -> None:
        spec = self.spec
        if spec.backbone:
            load_backbone(self.network, read_backbone(task.backbone, spec.backbone), str(task.backbone))
            with suppress(OSError):  # another rank has made it
                backbone_link(task.run).symlink_to(str(task.backbone))
        for parent in task.parents:
            if spec.transfers:
                load_backbone(self.network, final_weights(parent), f"run {parent.id}")
            else:
                self.network.load_state_dict(final_weights(parent))

    def training_batches(self, passes: list[range], steps: Callable[[], range]) -> SceneLoader:
        spec = self.spec
        scenes = Scenes(self.pack, "train", spec.train_images, flips=spec.transform.augmentation == "flip")
        arrange = partial(grouped_by_shape, upright=scenes.upright(), group=spec.group)
        return SceneLoader(
            scenes,
            lambda: training_orders(spec, len(scenes), passes, steps(), arrange),
            self.device,
            self.compute.loader_workers,
            lasting=False,
        )

    def validation(self, world: World, pulse: Pulse) -> Callable[[], dict[str, float]]:
        scenes = Scenes(self.pack, "val", self.spec.val_images)
        batches = self.single_images(scenes, split_evenly(range(len(scenes)), world.size)[world.rank])

        def scores() -> dict[str, float]:
            own = list(self.find_all(batches, pulse.beat))
            pulse.beat(Phase.STARTING)  # the watchdog allows for the minute that rank 0 takes to score them
            found = list(chain(*world.collect(own)))
            return world.gather(self.score(scenes, found) if world.leader else {})[0]

        return scores

    def single_images(self, scenes: Scenes, indices: range) -> SceneLoader:
        """An image's padding, and so what is found in it, would depend on the others in its pass."""
        orders = evaluation_orders(indices, 1)
        return SceneLoader(scenes, lambda: orders, self.device, self.compute.loader_workers, lasting=True)

    def score(self, scenes: Scenes, found: list[list[Found]]) -> dict[str, float]:
        truth = list(map(scenes.annotated, range(len(scenes))))
        return average_precision(truth, found, self.masks) | {"val_count": len(found)}

    def forward(self, *batch: Any) -> tuple[Tensor, float]:
        """The group's loss, counted once for each of its images. There are no top-1 errors."""
        pixels, targets = SceneBatch(*batch)
        targets = [each | {"boxes": each["boxes"].to(self.compute.weight_type)} for each in targets]
        if self.masks:
            targets = [each | {"masks": each["masks"].mT} for each in targets]
        _, losses, _ = self._run(pixels, targets)
        return torch.stack(list(losses.values())).sum() * len(pixels), 0.0

    def _run(
        self, pixels: list[Tensor], targets: list[dict[str, Tensor]] | None
    ) -> tuple[list[dict[str, Tensor]], dict[str, Tensor], list[tuple[int, int]]]:
        """What is found, the losses, and the images' sizes after resizing."""
        network, low = self.network, self.compute.autocast_type
        colours = [each.permute(2, 0, 1).expand(3, -1, -1).to(self.compute.weight_type) / 255 for each in pixels]
        images, targets = network.transform(colours, targets)
        # A cached cast of the proposal head's weights, which is first made without a gradient, would never get one.
        with torch.autocast(self.device.type, low, enabled=low is not None, cache_enabled=False):
            features = network.backbone(images.tensors.contiguous(memory_format=self.layout))
            proposals, proposal_losses = network.rpn(images, features, targets)
            found, losses = network.roi_heads(features, proposals, images.image_sizes, targets)
        return found, losses | proposal_losses, images.image_sizes

    def find_all(self, batches: Iterable[SceneBatch], tick: Callable[[], None]) -> Iterator[list[Found]]:
        for batch in batches:
            tick()
            yield self.find(batch.pixels[0])

    @torch.no_grad()
    def find(self, pixels: Tensor) -> list[Found]:
        """Masks are pasted one at a time: a hundred of a large photograph's size would fill the memory."""
        (on_device,), _, (resized,) = self._run([pixels], None)
        found, size = {name: values.cpu() for name, values in on_device.items()}, pixels.shape[:2]
        boxes, objects = resize_boxes(found["boxes"], resized, size), []
        for at, (left, top, right, bottom) in enumerate(boxes.tolist()):
            mask, box = None, [left, top, right - left, bottom - top]
            if self.masks:
                pasted = paste_masks_in_image(found["masks"][at : at + 1], boxes[at : at + 1], size)[0, 0]
                mask = cocotools.encode((pasted > MASK_THRESHOLD).byte().numpy())
            label = int(found["labels"][at]) - 1
            objects.append(Object(label=label, box=box, area=box[2] * box[3], crowd=False, mask=mask))
        return list(zip(objects, found["scores"].tolist(), strict=True))
