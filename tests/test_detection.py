"""The detection task, against torchvision's own Mask R-CNN and pycocotools, and through the real launcher."""

import copy
import json
import shutil
import signal
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import torch
from coco_support import DETECTOR, write_coco
from pycocotools import mask as mask_tools
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import CLI, assert_same_run, cli, column, make_trainer, only_run, runs_in, wait_until, weights, write_toml
from torchvision.models import resnet50
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.rpn import RegionProposalNetwork

from largebatch import api
from largebatch.catalogue import DATA_SETS, NETWORKS
from largebatch.data import cocotools
from largebatch.data.header import read_header
from largebatch.data.overlap import Overlap
from largebatch.data.prepare import prepare
from largebatch.data.scenes import Scenes
from largebatch.errors import UserError
from largebatch.models.build import Form, build_model
from largebatch.models.detector import build_detector, load_backbone
from largebatch.models.state import read_backbone
from largebatch.papers import TABLES
from largebatch.schedule import learning_rate
from largebatch.spec import RunSpec
from largebatch.task import digest_of
from largebatch.train.average_precision import average_precision

CLASSIFIER = {"model": "resnet-tiny", "data": "fashion-sample", "batch": 64, "epochs": 1, "optimizer": {"lr": 0.05}}
SOME_WEIGHTS = "sha256:" + "0" * 16


def detector(**changes):
    return RunSpec.parse(DETECTOR | changes)


def detector_file(folder, pack, **changes):
    return write_toml(folder / "detect.toml", DETECTOR | {"data": str(pack)} | changes)


def scored_directly(annotations, results):
    truth, scores = COCO(annotations), {}
    for name, kind in (("box", "bbox"), ("mask", "segm")):
        scorer = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), kind)
        scorer.evaluate()
        scorer.accumulate()
        scorer.summarize()
        scores |= {f"val_{name}_ap": 100 * scorer.stats[0], f"val_{name}_ap50": 100 * scorer.stats[1]}
    return scores


def check_ground_truth_fed_back(folder, pack, seed):
    """With a seed, objects are also moved, mislabelled, dropped and given tied scores. Returns the scores."""
    path, generator = folder / "annotations" / "instances_val2017.json", np.random.default_rng(seed)
    coco, ids, scenes = COCO(path), read_header(pack).objects.category_ids, Scenes(pack, "val", None)
    images, results, found = list(map(scenes.annotated, range(len(scenes)))), [], []
    for image in images:
        found.append([])
        for each in coco.imgToAnns[json.loads(image["id"])]:
            shift, score, luck = (int(generator.integers(6)), *generator.random(2).round(1)) if seed else (0, 1, 1)
            label = 0 if luck < 0.2 else ids.index(each["category_id"])
            box = [each["bbox"][0] + shift, *each["bbox"][1:]]
            mask = mask_tools.encode(np.asfortranarray(np.roll(coco.annToMask(each), shift, 1)))
            if luck != 0.5:
                ours = {"label": label, "box": box, "area": box[2] * box[3], "crowd": False, "mask": mask["counts"]}
                found[-1].append((ours, score))
                theirs = {"image_id": each["image_id"], "category_id": ids[label], "bbox": box, "segmentation": mask}
                results.append(theirs | {"score": score})
    scores = average_precision(images, found, masks=True)
    assert scores == pytest.approx(scored_directly(path, results), abs=1e-9)
    return scores


@pytest.mark.parametrize("seed", range(4))
def test_ground_truth_fed_back_scores_as_in_pycocotools(coco_folder, coco_pack, seed):
    box_ap = check_ground_truth_fed_back(coco_folder, coco_pack, seed)["val_box_ap"]
    assert 5 < box_ap < 80 if seed else box_ap > 90  # an empty box matches nothing, not even itself


def test_real_ground_truth_fed_back_scores_as_in_pycocotools(real_data, tmp_path):
    prepare(real_data / "tiny-coco", tmp_path / "pack")
    assert set(check_ground_truth_fed_back(real_data / "tiny-coco", tmp_path / "pack", 0).values()) == {100}
    assert check_ground_truth_fed_back(real_data / "tiny-coco", tmp_path / "pack", 1)["val_mask_ap"] < 80


def test_finding_nothing_scores_zero(coco_pack):
    images = [Scenes(coco_pack, "val", None).annotated(0)]
    assert set(average_precision(images, [[]], masks=True).values()) == {0}


def loss_and_gradients(network, loss_of):
    torch.manual_seed(1)
    loss = loss_of()
    trained = {name: each for name, each in network.named_parameters() if each.requires_grad}
    return loss, dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


def stock_inputs(batch, number_type):
    images = [each.permute(2, 0, 1).expand(3, -1, -1).to(number_type) / 255 for each in batch.pixels]
    return images, [
        each | {"boxes": each["boxes"].to(number_type), "masks": each["masks"].mT} for each in batch.targets
    ]


@pytest.mark.parametrize("seed", range(3))
def test_the_sparse_proposal_loss_is_torchvisions(coco_pack, seed):
    trainer = make_trainer(detector(seed=seed, ghost_batch=3, precision="float32"), coco_pack)
    batch, objective = trainer._next_batch(), trainer.objective
    batch.targets[1].update({name: values[:0] for name, values in batch.targets[1].items()})  # only background
    if seed == 2:  # there are fewer anchors to draw from than are wanted
        trainer.network.rpn.fg_bg_sampler.batch_size_per_image = 100_000
    ours = loss_and_gradients(trainer.network, lambda: objective(*batch)[0] / 3)
    trainer.network.rpn.__class__ = RegionProposalNetwork
    inputs = stock_inputs(batch, torch.float32)
    theirs = loss_and_gradients(trainer.network, lambda: sum(trainer.network(*inputs).values()))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-4)


def resnet_weights():
    """With BN statistics that matter, and under which the activations stay near 1."""
    torch.manual_seed(0)
    state = resnet50().state_dict()
    for name, values in state.items():
        if values.dim() == 1:
            values.uniform_(*(0.7, 1.3) if name.endswith(("running_var", "weight")) else (0, 0.1))
            values *= 0.2 if name.endswith("bn3.weight") else 1
    return state


@pytest.mark.slow
def test_mask_rcnn_is_torchvisions_in_its_loss_gradients_and_detections(coco_pack):
    spec = detector(model="mask-rcnn", backbone=SOME_WEIGHTS, image_size=96, model_args={"rois": 16, "detections": 5})
    trainer = make_trainer(spec, coco_pack)
    load_backbone(trainer.network, resnet_weights(), "weights")
    backbone = resnet_fpn_backbone(backbone_name="resnet50", weights=None)
    stock = MaskRCNN(backbone, 5, 96, 160, box_batch_size_per_image=16, box_detections_per_img=5).double()
    stock.load_state_dict(trainer.network.state_dict())
    assign = stock.rpn.assign_targets_to_anchors  # its labels are float32, whatever the network is
    stock.rpn.assign_targets_to_anchors = lambda *given: [[each.double() for each in part] for part in assign(*given)]
    batch = trainer._next_batch()
    images, targets = stock_inputs(batch, torch.float64)
    ours = loss_and_gradients(trainer.network, lambda: trainer.objective(*batch)[0] / 2)
    theirs = loss_and_gradients(stock, lambda: sum(stock(images, targets).values()))
    torch.testing.assert_close(ours, theirs, atol=1e-10, rtol=0)

    found, (wanted,) = trainer.objective.eval().find(batch.pixels[0]), stock.eval()(images[:1])
    assert len(found) == 5 and [score for _, score in found] == pytest.approx(wanted["scores"].tolist())
    for (each, _), box, label, mask in zip(found, wanted["boxes"], wanted["labels"], wanted["masks"], strict=True):
        assert each["box"] == pytest.approx([*box[:2].tolist(), *(box[2:] - box[:2]).tolist()])
        assert each["label"] == label - 1
        assert np.array_equal(cocotools.decode([each["mask"]], *mask.shape[1:]), mask > 0.5)
    count = sum(each.numel() for each in build_detector(spec, 80, masks=True).parameters())
    assert count == pytest.approx(NETWORKS["mask-rcnn"].parameters, rel=1e-3)


def test_under_bfloat16_boxes_keep_their_precision_and_every_weight_learns(coco_pack):
    trainer = make_trainer(detector(precision="float32"), coco_pack)
    batch, objective = trainer._next_batch(), trainer.objective
    exact = loss_and_gradients(trainer.network, lambda: objective(*batch)[0])[0]
    objective.compute = replace(objective.compute, autocast_type=torch.bfloat16)
    loss, gradients = loss_and_gradients(trainer.network, lambda: objective(*batch)[0])
    assert loss != exact and loss.item() == pytest.approx(exact.item(), rel=0.2)
    assert all(each.any() for each in gradients.values())
    (found,), _, _ = objective.eval()._run(batch.pixels[:1], None)
    assert (found["boxes"] != found["boxes"].bfloat16()).float().mean() > 0.5


def test_regions_are_pooled_at_the_same_scale_whatever_image_came_first():
    network = build_detector(detector(), 3, masks=True).eval()
    network([torch.rand(3, 40, 106)])
    assert network.roi_heads.box_roi_pool.scales == network.roi_heads.mask_roi_pool.scales == [1 / 4]


def test_the_backbone_computes_what_its_classifier_did():
    parent = RunSpec.parse(CLASSIFIER | {"model_args": {"width": 8, "zero_gamma": False}})
    classifier = build_model(parent, 10, Form(1)).network.eval()
    for buffer in (each for each in classifier.buffers() if each.dim()):
        buffer.uniform_(0.5, 1.5)
    spec, grey = detector(parent=parent, model_args={"frozen_stages": 1}), torch.randn(2, 1, 28, 28)
    network = build_detector(spec, 4, masks=True)
    network.backbone.body(grey.expand(-1, 3, -1, -1))  # what it folded before the load must not stay
    load_backbone(network, classifier.state_dict(), "parent")
    features = network.backbone.body(grey.expand(-1, 3, -1, -1))["0"]
    torch.testing.assert_close(classifier.fc(features.movedim(1, -1).flatten(1)), classifier(grey))
    assert [each.requires_grad for each in network.backbone.body.parameters()] == [False, True, True]
    assert (spec.transform.mean, spec.transform.std) == (parent.transform.mean, parent.transform.std)
    with pytest.raises(UserError, match=r"parent does not fit the backbone: stem.0.weight is \(8, 3, 4, 4\), not \(16"):
        load_backbone(build_detector(detector(), 4, masks=True), classifier.state_dict(), "parent")


def test_loader_workers_change_nothing(coco_pack):
    alone, helped = (make_trainer(detector(), coco_pack, loader_workers=count) for count in (0, 2))
    assert alone.step().tolist() == helped.step().tolist()
    assert alone.evaluate() == helped.evaluate()


def test_a_data_set_of_boxes_trains_and_scores_without_masks(coco_folder, tmp_path):
    source = shutil.copytree(coco_folder, tmp_path / "source")
    for path in source.glob("annotations/*"):
        path.write_text(path.read_text().replace('"segmentation"', '"unused"'))
    prepare(source, tmp_path / "pack")
    trainer = make_trainer(detector(), tmp_path / "pack")
    assert trainer.step().isfinite().all() and not any("mask" in name for name in trainer.network.state_dict())
    assert set(trainer.evaluate()) == {"val_box_ap", "val_box_ap50", "val_count"}


def test_a_small_model_overfits_a_few_images(tmp_path, monkeypatch):
    monkeypatch.setattr(Overlap, "check", lambda self: None)  # it is scored on its training images
    source = write_coco(tmp_path / "source", (2, 2))
    for path in source.glob("val2017/*"):
        path.unlink()
    shutil.copy(source / "annotations" / "instances_train2017.json", source / "annotations" / "instances_val2017.json")
    prepare(source, tmp_path / "pack")
    schedule = {"warmup": "gradual", "decay": "poly", "power": 1}
    spec = detector(batch=2, epochs=150, precision="float32", augmentation="none", schedule=schedule)
    trainer = make_trainer(spec.replace(optimizer={"lr": 0.02}), tmp_path / "pack")
    assert trainer.evaluate()["val_box_ap"] < 10
    for _ in range(trainer.total_steps):
        trainer.step()
    scores = trainer.evaluate()
    assert scores["val_box_ap"] > 50 and scores["val_mask_ap"] > 50


def assert_same_detector(run, reference):
    assert_same_run(run, reference, 1e-12, scores=["val_box_ap", "val_mask_ap", "val_box_ap50", "val_mask_ap50"])


def test_the_same_weights_and_scores_on_one_rank_and_on_two(coco_pack, tmp_path):
    path = detector_file(tmp_path, coco_pack, epochs=4)
    for ranks in (1, 2):  # of three groups and five validation images, so the shares are unequal
        assert "finished, box AP" in cli("train", path, "--ranks", ranks, "--results", tmp_path / f"{ranks}")
    one, two = only_run(tmp_path / "1"), only_run(tmp_path / "2")
    assert_same_detector(two, one)
    assert column(two.metrics_csv, "val_count") == [5] * 4 and any(column(two.metrics_csv, "val_box_ap50"))


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_ranks_and_its_checkpoint_scores_as_logged(coco_folder, coco_pack, tmp_path):
    path = detector_file(tmp_path, coco_pack, epochs=12, train_images=20, val_images=17)
    cli("train", path, "--results", tmp_path / "unbroken")
    arguments = ["train", path, "--checkpoint-steps", 4, "--results", tmp_path / "killed"]
    with subprocess.Popen([*CLI, *map(str, arguments)]) as process:
        wait_until(lambda: list(tmp_path.glob("killed/runs/*/checkpoint*")))
        process.send_signal(signal.SIGKILL)
    run = only_run(tmp_path / "killed")
    wait_until(lambda: not run.has_writer())
    assert 0 < run.saved_step() < 36
    cli(*arguments, "--ranks", 2)
    assert_same_detector(run, only_run(tmp_path / "unbroken"))

    printed = cli("evaluate", run.path, "--predictions", tmp_path / "found.json").splitlines()
    assert printed[0].partition(": ")[2] == printed[1].partition(": ")[2]
    results = json.loads((tmp_path / "found.json").read_text())
    direct = scored_directly(coco_folder / "annotations" / "instances_val2017.json", results)
    assert direct == pytest.approx({name: column(run.metrics_csv, name)[-1] for name in direct})
    assert direct["val_box_ap50"] > 1


@pytest.mark.slow
def test_a_backbone_from_a_parent_or_from_its_file_trains_alike(coco_pack, tmp_path):
    write_toml(tmp_path / "base.toml", CLASSIFIER | {"train_images": 256, "val_images": 64})
    cli("train", detector_file(tmp_path, coco_pack, parent="base.toml"), "--results", tmp_path / "a")
    parent, child = sorted(runs_in(tmp_path / "a"), key=lambda run: bool(run.record()["parent"]))
    cli("weights", parent.path, tmp_path / "base.safetensors")
    grey = DATA_SETS["fashion-sample"]
    path = detector_file(tmp_path, coco_pack, backbone="base.safetensors", mean=grey.mean, std=grey.std)
    cli("train", path, "--results", tmp_path / "b")
    torch.testing.assert_close(weights(only_run(tmp_path / "b")), weights(child), atol=0, rtol=0)
    statistics = weights(child)["backbone.body.stem.1.running_var"]
    assert torch.equal(statistics, weights(parent)["stem.1.running_var"].double())
    assert "repeated: finished" in cli("repeat", only_run(tmp_path / "b").path, "--results", tmp_path / "b")


@pytest.mark.slow
def test_the_child_of_a_diverged_parent_says_so(coco_pack, tmp_path):
    write_toml(tmp_path / "base.toml", CLASSIFIER | {"optimizer": {"lr": 1e30}})
    path = detector_file(tmp_path, coco_pack, parent="base.toml")
    output = cli("train", path, "--results", tmp_path, ok=False)
    assert (
        "detect.toml: failed, its parent" in output
        and f"{min(runs_in(tmp_path), key=lambda run: not run.result()).id} diverged" in output
    )


def test_outside_weights_count_by_their_content(coco_pack, tmp_path):
    def task_with(name, content):
        (tmp_path / name).write_bytes(content)
        return api.plan_run(detector_file(tmp_path, coco_pack, backbone=name), api.Options()).runs[0].task

    first, same, other = task_with("a.pt", b"1"), task_with("b.pt", b"1"), task_with("a.pt", b"2")
    assert first.run.id == same.run.id != other.run.id and digest_of(other.backbone) == other.spec.backbone
    with pytest.raises(UserError, match="has changed since the run was submitted"):
        read_backbone(first.backbone, first.spec.backbone)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "mask-rcnn"}, "needs a trained ResNet-50"),
        ({"model": "mask-rcnn", "parent": CLASSIFIER}, "starts from 'resnet-50'"),
        ({"parent": CLASSIFIER, "model_args": {"width": 8}}, "its width is 16"),
        ({"parent": CLASSIFIER, "backbone": SOME_WEIGHTS}, "remove one"),
        ({"model": "resnet-tiny", "backbone": SOME_WEIGHTS}, "backbone is for a detector"),
        ({"augmentation": "resized-crop"}, '"flip" or "none"'),
        ({"noise_every": 5}, "noise_every is for classifiers"),
        ({"loss": "logistic"}, "loss is for classifiers"),
    ],
)
def test_a_spec_that_mixes_the_tasks_is_refused(changes, message):
    with pytest.raises(UserError, match=message):
        detector(**changes)


def test_the_plan_refuses_what_could_not_run(coco_pack, photo_pack, tmp_path, monkeypatch):
    def plan(pack, **changes):
        return api.plan_run(detector_file(tmp_path, pack, **changes), api.Options(results=tmp_path))

    with pytest.raises(UserError, match="holds no objects"):
        plan(photo_pack)
    with pytest.raises(UserError, match="needs a detector"):
        plan(coco_pack, model="resnet-tiny")
    with pytest.raises(UserError, match="should be a file of weights"):
        plan(coco_pack, backbone="absent.pt")
    monkeypatch.setattr(cocotools, "installed", lambda: False)
    assert plan(coco_pack).obstacles == [cocotools.MISSING]


def test_the_papers_schedule_in_steps():
    for cell in TABLES["goyal-table3b"]("paper").cells:
        spec, stretch = cell.spec, 16 // cell.spec.batch
        peak = 0.02 / stretch
        rates = {0: peak / 3, 250: peak * 2 / 3, 500: peak, 119_990: peak, 120_010: peak / 10}
        for step, rate in rates.items():
            assert learning_rate(spec.rates, step * stretch, 117_266 // spec.batch, 22) == pytest.approx(rate)
        assert (spec.groups, spec.transform.image_size, spec.arguments["max_size"]) == (8 // stretch, 800, 1333)
