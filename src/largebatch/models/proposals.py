"""torchvision's region proposal network, with the same losses and gradients from a far smaller backward pass.

The loss covers 256 of an image's quarter of a million anchors. So the head scans the maps without a gradient, and
then runs again on the 3x3 windows of the sampled anchors alone.
"""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers

Target = dict[str, Tensor]
HUBER_WIDTH = 1 / 9


class SparseProposals(RegionProposalNetwork):  # type: ignore[misc]
    def forward(
        self, images: ImageList, features: dict[str, Tensor], targets: list[Target] | None = None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        maps, exact = list(features.values()), images.tensors.dtype  # 16 bits cannot hold a box's coordinates
        with torch.no_grad():
            scores, shifts = ([level.to(exact) for level in levels] for levels in self.head(maps))
            anchors = self.anchor_generator(images, scores)
            per_level = [level[0].numel() for level in scores]
            all_scores, all_shifts = concat_box_prediction_layers(scores, shifts)
            boxes = self.box_coder.decode(all_shifts, anchors).view(len(anchors), -1, 4)
            proposals, _ = self.filter_proposals(boxes, all_scores, images.image_sizes, per_level)
        return proposals, self._losses(maps, anchors, targets) if targets else {}

    def _losses(self, maps: list[Tensor], anchors: list[Tensor], targets: list[Target]) -> dict[str, Tensor]:
        labels, matches = self.assign_targets_to_anchors(anchors, targets)
        positive, negative = (torch.cat(chosen) for chosen in self.fg_bg_sampler(labels))
        # To learn how many were drawn, the host would wait for the device. So it takes the most that there can be,
        # and masks the surplus.
        most = min(len(positive), len(anchors) * self.fg_bg_sampler.batch_size_per_image)
        drawn, sampled = (positive | negative).topk(most)
        is_object, count = positive[sampled].bool(), drawn.sum()
        image, anchor = sampled // len(anchors[0]), sampled % len(anchors[0])
        scores, shifts = (each.to(anchors[0].dtype) for each in self._head_at(maps, image, anchor))
        wanted = self.box_coder.encode_single(torch.cat(matches)[sampled], anchors[0][anchor])
        wanted = wanted.where(is_object[:, None], 0)  # an image without objects has no box to encode
        score_losses = functional.binary_cross_entropy_with_logits(scores, is_object.to(scores.dtype), reduction="none")
        box_losses = functional.smooth_l1_loss(shifts, wanted, beta=HUBER_WIDTH, reduction="none").sum(1)
        return {
            "loss_objectness": (score_losses * drawn).sum() / count,
            "loss_rpn_box_reg": (box_losses * is_object).sum() / count,
        }

    def _head_at(self, maps: list[Tensor], image: Tensor, anchor: Tensor) -> tuple[Tensor, Tensor]:
        """Anchors are numbered by level, row, column and then shape."""
        head, convolution = self.head, self.head.conv[0][0]
        shapes = head.cls_logits.out_channels
        windows = _windows(maps, image, anchor // shapes)
        hidden = functional.conv2d(windows, convolution.weight, convolution.bias).relu()
        own = torch.arange(len(anchor), device=anchor.device), anchor % shapes
        return head.cls_logits(hidden).flatten(1)[own], head.bbox_pred(hidden).reshape(-1, shapes, 4)[own]


def _windows(maps: list[Tensor], image: Tensor, place: Tensor) -> Tensor:
    """Places x channels x 3 x 3, with zeros beyond a map's edge. Every level is read for every place and then
    masked, so that no shape depends on a value on the device."""
    steps = torch.arange(-1, 2, device=place.device)
    image, place = image[:, None, None], place[:, None, None]
    parts = []
    for level in maps:
        _, channels, height, width = level.shape
        rows, columns = place // width + steps[:, None], place % width + steps
        inside = (place >= 0) & (place < height * width) & (rows >= 0) & (rows < height)
        inside = inside & (columns >= 0) & (columns < width)
        cells = (image * height + rows % height) * width + columns % width
        values = level.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, cells.flatten())
        parts.append(values.view(-1, 3, 3, channels) * inside[..., None])
        place = place - height * width
    return sum(parts[1:], parts[0]).permute(0, 3, 1, 2)
