"""torchvision's Mask R-CNN on a pre-trained backbone. Its weights keep torchvision's names, and so load there."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from largebatch.errors import UserError
from largebatch.models.build import seed_generators
from largebatch.models.context import mix_in
from largebatch.models.frozen import freeze_norms
from largebatch.models.proposals import SparseProposals
from largebatch.models.resnet import TinyResNet, resnet
from largebatch.models.state import misfits, some_of
from largebatch.spec import RunSpec

TINY_CHANNELS = 16
FINEST_LEVEL = 2  # of the pyramid, at stride 4


def build_detector(spec: RunSpec, classes: int, masks: bool) -> Any:
    """Without `masks` it is Faster R-CNN. Label 0 is the background."""
    seed_generators(spec.seed)
    arguments, transform = spec.arguments, spec.transform
    backbone, stages, parts = (_tiny_parts if spec.model == "mask-rcnn-tiny" else _resnet_parts)(arguments, classes + 1)
    freeze_norms(backbone.body)
    for stage in stages[: arguments["frozen_stages"]]:
        stage.requires_grad_(False)
    network = MaskRCNN(
        backbone,
        min_size=transform.image_size,
        max_size=arguments["max_size"],
        image_mean=transform.mean,
        image_std=transform.std,
        rpn_pre_nms_top_n_train=arguments["proposals"],
        rpn_post_nms_top_n_train=arguments["proposals"],
        rpn_pre_nms_top_n_test=arguments["test_proposals"],
        rpn_post_nms_top_n_test=arguments["test_proposals"],
        box_batch_size_per_image=arguments["rois"],
        box_detections_per_img=arguments["detections"],
        **parts,
    )
    mix_in(network.rpn, SparseProposals)
    heads = network.roi_heads
    for pool in (heads.box_roi_pool, heads.mask_roi_pool):
        # torchvision would guess these from the first image that the process sees, and wrongly if that is small.
        levels = range(FINEST_LEVEL, FINEST_LEVEL + len(pool.featmap_names))
        pool.scales, pool.map_levels = [2.0**-level for level in levels], LevelMapper(levels[0], levels[-1])
    heads.box_predictor.register_forward_hook(_in_weight_type)
    heads.mask_predictor.register_forward_hook(_in_weight_type)
    if not masks:
        heads.mask_roi_pool = heads.mask_head = heads.mask_predictor = None
    return network.train()


def _in_weight_type(module: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> object:
    """Under autocast, torchvision would decode the boxes in 16 bits."""
    exact = next(module.parameters()).dtype
    return output.to(exact) if isinstance(output, Tensor) else tuple(each.to(exact) for each in output)


def _resnet_parts(arguments: Mapping[str, Any], outputs: int) -> tuple[Any, list[nn.Module], dict[str, Any]]:
    """The backbone, its stages, and what else Mask R-CNN is given."""
    body: Any = resnet(50, 1, arguments["stride"], False, arguments["flavor"])
    levels = {f"layer{level + 1}": str(level) for level in range(4)}
    backbone = BackboneWithFPN(body, levels, [256, 512, 1024, 2048], 256)
    return backbone, [body.conv1, *map(body.get_submodule, levels)], {"num_classes": outputs}


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = input + super().forward(input)  # type: ignore[no-untyped-call]
        return output.relu_()


def _tiny_parts(arguments: Mapping[str, Any], outputs: int) -> tuple[Any, list[nn.Module], dict[str, Any]]:
    """One level at stride 4 and its pooled copy, for objects of 12 to 48 pixels."""
    width, channels = arguments["width"], TINY_CHANNELS
    classifier = TinyResNet(1, 3, 28, width, zero_gamma=False)
    body = nn.ModuleDict({"stem": classifier.stem, "block": _Residual(*classifier.block)})
    parts = {
        "rpn_anchor_generator": AnchorGenerator(((18,), (32,)), ((0.5, 1.0, 2.0),) * 2),
        "rpn_batch_size_per_image": 64,
        "box_roi_pool": MultiScaleRoIAlign(["0"], 5, 1),
        "box_head": TwoMLPHead(channels * 5 * 5, 128),
        "box_predictor": FastRCNNPredictor(128, outputs),
        "mask_roi_pool": MultiScaleRoIAlign(["0"], 7, 1),
        "mask_head": MaskRCNNHeads(channels, (channels,), 1),
        "mask_predictor": MaskRCNNPredictor(channels, channels, outputs),
    }
    return BackboneWithFPN(body, {"block": "0"}, [width], channels), list(body.values()), parts


def load_backbone(network: Any, weights: Mapping[str, Tensor], origin: str) -> None:
    """From a classifier's weights, without its head. Filters for grey images are spread over the three colours."""
    body = network.backbone.body
    wanted = body.state_dict()
    given = {name: each for name, each in weights.items() if not name.startswith("fc.")}
    first = next(iter(wanted))
    if first in given and given[first].shape[1:2] == (1,):
        given[first] = given[first].to(wanted[first].dtype).repeat(1, 3, 1, 1) / 3
    if problems := misfits(wanted, given):
        raise UserError(f"{origin} does not fit the backbone: {some_of(problems)}")
    body.load_state_dict(given)
