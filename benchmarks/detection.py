"""A training step of Mask R-CNN R50-FPN at 800 px: largebatch against torchvision's detection reference, side by side.

    python benchmarks/detection.py COCO_2017_FOLDER [--steps N]

The reference is the stock model, loading and loop of references/detection. Both start from the same weights, take the
same images in turn, draw the same samples, and load within the timed step. So their losses must agree.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image
from pycocotools.coco import COCO
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.transforms.functional import to_tensor

from largebatch.data.prepare import prepare
from largebatch.models.build import seed_generators
from largebatch.placement import Placement
from largebatch.profile import usable_cores
from largebatch.pulse import Pulse
from largebatch.spec import RunSpec
from largebatch.store import Run
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.train.attempt import device_name
from largebatch.train.trainer import Trainer

SPEC = RunSpec(
    model="mask-rcnn",
    backbone="sha256:" + "0" * 16,  # never read: the weights are random
    data="coco",
    batch=2,
    epochs=1,
    augmentation="none",
    precision="float32",
    optimizer={"lr": 1e-4, "weight_decay": 1e-4},
)


def our_trainer(pack: Path, device: torch.device) -> Trainer:
    placement = Placement(device.type, cores_per_rank=usable_cores(), loader_workers=0)
    trainer = Trainer(Task(SPEC, Run(pack), pack, placement), World(device=device), Pulse())
    for name, scale in trainer.network.named_buffers():
        if name.endswith("bn3.weight"):
            scale.fill_(0.2)  # without trained BN statistics, the activations would double in every block
    return trainer


def reference_step(source: Path, ours: Trainer, device: torch.device) -> Callable[[list[int]], float]:
    coco = COCO(source / "annotations" / "instances_train2017.json")
    labels = {id: label for label, id in enumerate(sorted(coco.cats), 1)}
    model = MaskRCNN(resnet_fpn_backbone(backbone_name="resnet50", weights=None), len(labels) + 1).to(device)
    model.load_state_dict(ours.network.state_dict())
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.SGD(trained, SPEC.optimizer.lr, momentum=0.9, weight_decay=SPEC.optimizer.weight_decay)

    def load(id: int) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        image = Image.open(source / "train2017" / coco.imgs[id]["file_name"]).convert("RGB")
        objects = [each for each in coco.imgToAnns[id] if not each["iscrowd"]]
        target = {
            "boxes": torchvision.ops.box_convert(torch.tensor([each["bbox"] for each in objects]), "xywh", "xyxy"),
            "labels": torch.tensor([labels[each["category_id"]] for each in objects]),
            "masks": torch.from_numpy(np.stack(list(map(coco.annToMask, objects)))),
        }
        return to_tensor(image).to(device), {name: values.to(device) for name, values in target.items()}

    def step(ids: list[int]) -> float:
        images, targets = zip(*map(load, ids), strict=True)
        loss = sum(model(list(images), list(targets)).values())
        value = loss.item()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return value

    return step


def timed(step: Callable[[], float], device: torch.device) -> tuple[float, float]:
    started, loss = time.perf_counter(), step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started, loss


def main(source: Path, steps: int, pack: Path) -> None:
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    prepare(source, pack)
    ours = our_trainer(pack, device)
    reference, loader, ratios = reference_step(source, ours, device), ours._training, []
    print(f"{device_name(device)}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32")
    print("step  reference s  largebatch s  reference loss  largebatch loss")
    for step, order in zip(range(1 + steps), loader.orders(), strict=False):
        ids = [int(loader.scenes.annotated(index)["id"]) for index in order.indices]
        seed_generators(ours._group_seed(0))
        their_s, their_loss = timed(lambda ids=ids: reference(ids), device)
        our_s, our_loss = timed(lambda: float(ours.step()[0]) / SPEC.batch, device)
        print(f"{step or 'warm':>4}  {their_s:11.3f}  {our_s:12.3f}  {their_loss:14.4f}  {our_loss:15.4f}", flush=True)
        ratios += [their_s / our_s] if step else []
    print(f"largebatch is {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="COCO 2017, or a part of it, unpacked")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one to warm up")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.source, arguments.steps, Path(folder) / "pack")
