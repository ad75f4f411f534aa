"""A user's model trains as it would in a plain PyTorch loop: on one rank and on two, and across a resume."""

import copy
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import zoo
from support import ROOT, fake_run, inputs_of, make_spec, make_trainer, run_file

from largebatch import api, catalogue
from largebatch.data.header import read_header
from largebatch.data.loader import training_orders
from largebatch.errors import UserError
from largebatch.models.probe import traits_of

STEPS, BATCH, GROUP, CLASSES = 3, 12, 4, 7
LR, DECAY = 0.05, 0.01
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
CASES = [*((kind, "per-step") for kind in zoo.ZOO), ("subclass", "per-group"), ("cumulative", "per-group")]


def zoo_spec(kind, bn_update="per-step", **changes):
    optimizer = {"lr": LR, "weight_decay": DECAY, "no_decay": ["norm", "bias"]}
    settings = {"batch": BATCH, "ghost_batch": GROUP, "augmentation": "none", "image_size": 8, "val_images": 2}
    return make_spec(
        model="zoo:make", model_args={"kind": kind}, bn_update=bn_update, optimizer=optimizer, **settings | changes
    )


def trained(new_trainer):
    """The weights after one step, an evaluation, a step, a resume and a step."""
    first = new_trainer()
    first.step()
    first.evaluate()
    first.step()
    second = new_trainer()
    second.load_state_dict(first.state_dict())
    second.step()
    return second.state_dict()["model"]


@pytest.fixture(scope="module")
def batches(photo_pack):
    trainer = make_trainer(zoo_spec("stock"), photo_pack)
    orders = training_orders(trainer.spec, 130, [range(BATCH)], range(STEPS))
    return [inputs_of(trainer, photo_pack, "train", order) for order in orders]


def plainly_trained(kind, bn_update, batches, dtype=torch.float64):
    """Per step, each group updates buffers of its own, which are then averaged. Per group, they take turns."""
    torch.manual_seed(0)
    network = zoo.make(CLASSES, kind)
    network = network.double() if dtype == torch.float64 else network
    if kind not in ("eval-in-function", "eval-part"):
        network.train()
    decayed = {"stem.weight", "head.weight", *zoo.DECAYED.get(kind, ())}
    groups = [
        {"params": [each], "weight_decay": DECAY * (name in decayed)} for name, each in network.named_parameters()
    ]
    sgd = torch.optim.SGD(groups, LR, momentum=0.9)
    for images, labels in batches:
        sgd.zero_grad()
        start, workers = copy.deepcopy(dict(network.named_buffers())), []
        for group_images, group_labels in zip(images.split(GROUP), labels.split(GROUP), strict=True):
            if bn_update == "per-step":
                network.load_state_dict(start, strict=False)
            output = network(group_images.to(dtype).contiguous())
            logits = output.get("logits", output.get("scores")) if isinstance(output, dict) else output
            loss = torch.nn.functional.cross_entropy(getattr(logits, "logits", logits), group_labels, reduction="sum")
            (loss / BATCH).backward()
            workers.append(copy.deepcopy(dict(network.named_buffers())))
        if bn_update == "per-step":
            means = {name: sum(worker[name] for worker in workers) / len(workers) for name in start}
            network.load_state_dict(means, strict=False)
        sgd.step()
    return network.state_dict()


@pytest.fixture(scope="module")
def on_two_ranks(photo_pack, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    subprocess.run([sys.executable, ROOT / "tests" / "zoo_ranks.py", photo_pack, folder], check=True, timeout=600)
    return torch.load(folder / "weights.pt")


def tolerance_for(kind):
    """Some of timm's layers take their statistics in float32."""
    return 1e-7 if kind.startswith("timm") else 1e-9


def assert_same(ours, plain, tolerance=1e-9):
    torch.testing.assert_close(dict(ours), dict(plain), atol=tolerance, rtol=0)


@pytest.mark.parametrize(("kind", "bn_update"), CASES)
def test_one_rank_trains_as_a_plain_loop(kind, bn_update, photo_pack, batches):
    ours = trained(lambda: make_trainer(zoo_spec(kind, bn_update), photo_pack))
    assert_same(ours, plainly_trained(kind, bn_update, batches), tolerance_for(kind))


@pytest.mark.slow
def test_two_ranks_train_as_a_plain_loop(on_two_ranks, batches):
    for case in CASES:
        assert_same({case: on_two_ranks[case]}, {case: plainly_trained(*case, batches)}, tolerance_for(case[0]))


def test_sliced_parameters_train_in_float32_where_no_change_of_type_copies_them(photo_pack, batches):
    ours = trained(lambda: make_trainer(zoo_spec("odd-strides", precision="float32"), photo_pack))
    assert_same(ours, plainly_trained("odd-strides", "per-step", batches, torch.float32), 1e-5)


def test_noise_samples_leave_a_models_own_buffers_alone(photo_pack, batches):
    ours = trained(lambda: make_trainer(zoo_spec("spectral", noise_every=2), photo_pack))
    assert_same(ours, plainly_trained("spectral", "per-step", batches))


@pytest.mark.parametrize("cause", zoo.UNFIT)
def test_a_model_that_would_depend_on_its_placement_is_refused_with_the_cause(cause, photo_pack):
    with pytest.raises(UserError, match=cause):
        traits_of(zoo_spec(cause), read_header(photo_pack))


def test_updates_in_turn_need_a_known_momentum(photo_pack):
    with pytest.raises(UserError, match=r"momentum of 'middle\.mean'"):
        traits_of(zoo_spec("hand-written-bn", "per-group"), read_header(photo_pack))


def test_a_run_from_before_the_fixes_is_found_but_not_continued(photo_pack, tmp_path, monkeypatch):
    file = run_file(tmp_path / "run.toml", photo_pack, model="alexnet-tiny", adversarial=0.1)
    options = api.Options(results=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(catalogue, "REVISIONS", {})
        (planned,) = api.plan([file], options).runs
        old = fake_run(tmp_path, planned.task.spec, [50], None, planned.data)
        old_child = planned.task.spec.replace(parent=planned.task.spec, adversarial=None).hash
    (anew,) = api.plan([file], options).runs
    assert anew.task.run.id != old.id
    assert old_child in anew.task.spec.replace(parent=anew.task.spec, adversarial=None).superseded_hashes
    by_folder = api.plan([old.path], replace(options, data={"pack": photo_pack}))
    assert by_folder.runs[0].task.run.id == old.id and "superseded" in by_folder.obstacles[0]


def test_adversarial_training_on_flat_backgrounds_does_not_depend_on_the_micro_batch():
    """Max-pooling meets ties there."""
    spec = make_spec(model="alexnet-tiny", data="fashion-sample", augmentation="none", image_size=28, adversarial=0.02)
    pack = catalogue.DATA_SETS["fashion-sample"].embedded
    assert_same(*(trained(lambda size=size: make_trainer(spec, pack, micro_batch=size)) for size in (8, 40)))
