"""Packs of feature vectors."""

import numpy as np
import pytest
import torch
from support import inputs_of, make_trainer, write_toml

from largebatch import api
from largebatch.data.canvases import Order
from largebatch.data.prepare import prepare
from largebatch.errors import UserError

FEATURES = np.random.default_rng(0).normal(size=(64, 9)).astype(np.float32) * 100
LABELS = np.arange(64) % 3
RUN = {"model": "keskar-f2", "batch": 32, "epochs": 1, "optimizer": {"name": "adam", "lr": 1e-3}}


def make_pack(folder, **changes):
    arrays = {
        "train_features": FEATURES,
        "train_labels": LABELS,
        "test_features": -FEATURES[:7],
        "test_labels": LABELS[:7],
    }
    (folder / "source").mkdir(parents=True)
    for name, array in (arrays | changes).items():
        if array is not None:
            np.save(folder / "source" / f"{name}.npy", array)
    return prepare(folder / "source", folder / "pack")


def plan(folder, **changes):
    file = write_toml(folder / "run.toml", RUN | {"data": "pack"} | changes)
    return api.plan_run(file, api.Options(results=folder)).runs[0].task


def test_features_reach_the_network_as_they_are(tmp_path):
    assert make_pack(tmp_path).classes == ["0", "1", "2"]
    task = plan(tmp_path)
    trainer = make_trainer(task.spec, task.pack)
    inputs, labels = inputs_of(trainer, task.pack, "train", Order(np.array([5, 1]), 0, 0, range(2)))
    assert torch.equal(inputs.flatten(1), torch.from_numpy(FEATURES[[5, 1]])) and labels.tolist() == [2, 1]
    assert trainer.step()[0].isfinite() and trainer.evaluate()["val_count"] == 7
    with pytest.raises(UserError, match="feature vectors"):
        plan(tmp_path, augmentation="pad-crop")


@pytest.mark.parametrize("model", ["dense-tiny", "user_models:Flat"])
def test_any_dense_model_gets_all_the_features(tmp_path, model):
    make_pack(tmp_path)
    task = plan(tmp_path, model=model)
    assert make_trainer(task.spec, task.pack).step()[0].isfinite()


def test_other_types_and_layouts_give_the_same_pack(tmp_path):
    other = {
        "train_features": np.asfortranarray(FEATURES.astype(">f8")),
        "train_labels": LABELS.astype(float)[:, None],
        "test_features": None,
        "test_labels": None,
        "val_features": -FEATURES[:7],
        "val_labels": LABELS[:7].astype(np.uint8),
    }
    assert make_pack(tmp_path / "a").fingerprint == make_pack(tmp_path / "b", **other).fingerprint


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"test_labels": None}, "lacks test_labels.npy"),
        ({"train_labels": LABELS[1:]}, "63 labels"),
        ({"train_labels": LABELS - 1}, "row 0 holds -1"),
        ({"train_labels": LABELS + 1}, "no training images: 0"),
        ({"train_labels": np.eye(3)[LABELS]}, "one class number"),
        ({"train_labels": LABELS.astype(str)}, "should hold numbers"),
        ({"train_labels": LABELS.astype(object)}, "cannot read"),
        ({"test_labels": LABELS[:7] + 1}, "outside 0 to 2"),
        ({"test_features": FEATURES[:7, 1:]}, "9 features in a row"),
        ({"train_features": np.where(LABELS[:, None] == 2, np.nan, FEATURES)}, "row 2 holds a NaN"),
        ({"train_features": FEATURES.reshape(64, 3, 3)}, "a row of features"),
    ],
)
def test_wrong_arrays_are_refused(tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        make_pack(tmp_path, **changes)
