import pytest
from support import BASE, make_spec, run_file

from largebatch import catalogue
from largebatch.errors import UserError
from largebatch.papers import TABLES
from largebatch.runfile import known_packs, load_run_file, request_for


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"bacth": 4}, ["'bacth'", "'batch'"]),
        ({"lr": 0.1}, ["'lr'", "[optimizer]"]),
        ({"model": "resnet-5O"}, ["model", "'resnet-50'"]),
        ({"model": "net.py:build"}, ["model", "module:function"]),
        ({"model_args": {"widht": 8}}, ["model_args", "'width'"]),
        ({"precision": "float46"}, ["precision", "'float64'"]),
        ({"batch": 100, "ghost_batch": 32}, ["ghost_batch = 25", "batch = 96"]),
        ({"batch": 0}, ["batch", "1"]),
        ({"epochs": 1.5}, ["epochs", "1.5"]),
        ({"seed": True}, ["seed"]),
        ({"mean": [123, 117, 104]}, ["mean", "1"]),
        ({"parent": BASE | {"model_args": {"width": 8}}}, ["parent", "width is 8"]),
        ({"model": "resnet-50", "ghost_batch": 1}, ["ghost_batch", "use 2"]),
        ({"optimizer": {"lr": 1, "no_decay": ["norm"]}}, ["no_decay", "weight_decay"]),
        ({"schedule": {"decay": "poly", "factor": 0.5}}, ["factor", "step"]),
        ({"model": "dense-tiny", "ghost_batch": 1}, ["ghost_batch", "use 2"]),
        ({"fill": 127}, ["fill", "pad-crop"]),
        ({"canvas": "centre"}, ["canvas", "fixed-crop"]),
        ({"dense_batch": 20}, ["dense_batch", "ghost_batch = 8"]),
        ({"schedule": {"decay": "step", "milestones": [1], "factors": [0.1, 0.2]}}, ["factors", "each of [1"]),
        ({"padding": 2}, ["padding", "pad-crop"]),
        ({"model": "alexnet-bn"}, ["image_size", "224 to 227"]),
        ({"optimizer": "sgd"}, ["optimizer", "[optimizer]"]),
        ({"optimizer": {"name": "LARS", "lr": 1}}, ["optimizer", "'lars'"]),
        ({"optimizer": {"lr": -1}}, ["optimizer.lr", "greater than 0"]),
        ({"optimizer": {"lr": float("nan")}}, ["optimizer.lr", "finite"]),
        ({"optimizer": {"lr": 1, "momentun": 0.9}}, ["optimizer", "'momentum'"]),
        ({"optimizer": {"lr": 1, "trust": 0.1}}, ["'trust'", "lars"]),
        ({"optimizer": {"lr": 1, "seed": 1}}, ["'seed'", "at the top"]),
        ({"optimizer": {"lr": 1, "no_decay": ["nrom"]}}, ["no_decay", "'norm'"]),
        ({"optimizer": {"lr": 1, "momentum_correction": True}}, ["lr_in_buffer"]),
        ({"optimizer": {"name": "lars", "variant": "timm", "lr": 1}}, ["weight_decay"]),
        ({"schedule": {"warmup_epochs": 1}}, ["warmup_epochs", 'warmup = "gradual"']),
        ({"schedule": {"warmup": "gradual"}}, ["warmup_epochs = 5", "epochs = 2"]),
        ({"schedule": {"decay": "step", "milestones": [30]}}, ["milestones", "epochs = 2"]),
        ({"schedule": {"decay": "poly", "milestones": [1]}}, ["milestones", "step"]),
    ],
)
def test_a_bad_value_is_refused_with_its_field_and_a_valid_choice(changes, words):
    with pytest.raises(UserError) as refusal:
        make_spec(**changes)
    assert all(word in str(refusal.value) for word in words), refusal.value


def test_released_ids_never_change():
    pinned = {
        "goyal-table1": "aad647d0253a",
        "you-table5": "9d3fa15cd780",
        "you-table6": "86cc03d0cf4e",
        "you-table7": "ae917582b61f",
    }
    assert {name: TABLES[name]("paper").cells[-1].spec.hash for name in pinned} == pinned


def test_the_hash_covers_resolved_values():
    scaled = make_spec(optimizer={"lr": 0.1}, schedule={"scaling": "linear", "base_batch": 8})
    assert scaled.hash == make_spec(optimizer={"lr": 0.5 + 1e-14}).hash
    assert scaled.hash != make_spec(optimizer={"lr": 0.5 + 1e-9}).hash
    assert make_spec().hash == make_spec(model_args={"width": 16}, seed=0, schedule={"warmup": "none"}).hash


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1},
        {"ghost_batch": 4},
        {"bn_update": "per-group"},
        {"revision": 2},
        {"data": "other"},
        {"precision": "float32"},
        {"interpolation": "bicubic"},
        {"std": [0.5]},
        {"val_images": 3},
        {"model_args": {"zero_gamma": False}},
        {"optimizer": BASE["optimizer"] | {"no_decay": ["bias"]}},
        {"optimizer": BASE["optimizer"] | {"clip_norm": 5}},
        {"schedule": {"decay": "poly"}},
        {"parent": BASE},
        {"loss": "logistic"},
        {"dense_batch": 8},
        {"conservative": {}},
        {"adversarial": 0.01},
        {"noise_every": 5},
        {"optimizer": BASE["optimizer"] | {"weight_decay_epochs": 1}},
    ],
)
def test_whatever_changes_the_experiment_changes_the_hash(changes):
    assert make_spec(**changes).hash != make_spec().hash


def test_a_raised_revision_supersedes_only_the_runs_that_it_bears_on(monkeypatch):
    sgd, adam = make_spec(), make_spec(optimizer={"name": "adam", "lr": 1e-3})
    before = sgd.hash, adam.hash
    monkeypatch.setitem(catalogue.REVISIONS, "optimizer:sgd", 2)
    sgd, adam = sgd.replace(), adam.replace()  # a spec keeps its hash
    assert sgd.hash != before[0] and sgd.superseded_hashes == [before[0]]
    assert adam.hash == before[1] and adam.superseded_hashes == []


def test_lars_does_not_start_gamma_at_zero_unless_it_leaves_gamma_alone():
    lars = {"name": "lars", "lr": 1}
    assert make_spec().arguments["zero_gamma"]
    assert not make_spec(optimizer=lars).arguments["zero_gamma"]
    assert make_spec(optimizer=lars | {"variant": "mlperf"}).arguments["zero_gamma"]


def test_a_network_of_one_size_gets_that_size_on_any_data():
    assert make_spec(model="keskar-c1", image_size=None, augmentation=None).transform.image_size == 32


def test_caffes_alexnet_gets_pixels_on_caffes_scale():
    assert make_spec(model="alexnet-caffe", image_size=None).transform.std == (1 / 255,)


def test_a_table_on_small_images_of_its_own_must_give_the_transform():
    packs = {"mine": catalogue.DATA_SETS["fashion-sample"].embedded}
    vague = make_spec(data="mine", augmentation=None, image_size=None)
    with pytest.raises(UserError, match="augmentation='none', image_size=28"):
        request_for(vague, packs)
    assert request_for(vague.replace(augmentation="none", image_size=28, mean=[0.3], std=[0.3]), packs).pack


def test_a_packs_path_is_not_in_the_hash(tmp_path, photo_pack):
    (tmp_path / "moved").symlink_to(photo_pack)
    here = load_run_file(run_file(tmp_path / "a.toml", photo_pack), {})
    relative = load_run_file(run_file(tmp_path / "b.toml", "moved"), {})
    assert here.spec.hash == relative.spec.hash
    assert "photos" not in str(here.spec.resolved())


def test_a_file_saved_on_windows_is_the_same_run(tmp_path):
    clean = run_file(tmp_path / "clean.toml", "fashion-sample")
    windows = tmp_path / "windows.toml"
    windows.write_text(clean.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_run_file(windows, known_packs({})).spec == load_run_file(clean, known_packs({})).spec
    windows.write_text(clean.read_text(), encoding="utf-16")
    with pytest.raises(UserError, match="UTF-8"):
        load_run_file(windows, {})


def test_a_misspelt_data_name_and_a_loop_of_parents_are_refused(tmp_path):
    with pytest.raises(UserError, match="did you mean 'fashion-sample'"):
        load_run_file(run_file(tmp_path / "a.toml", "fashion_sample"), known_packs({}))
    with pytest.raises(UserError, match="loops"):
        load_run_file(run_file(tmp_path / "a.toml", "fashion-sample", parent="a.toml"), known_packs({}))


def test_replacing_model_args_keeps_the_others_unless_the_model_changes():
    spec = make_spec(model="mine:make", model_args={"depth": 2, "head": {"width": 3, "drop": 0.1}})
    assert spec.replace(model_args={"head": {"width": 4}}).model_args == {"depth": 2, "head": {"width": 4, "drop": 0.1}}
    assert spec.replace(model="resnet-tiny", model_args={"width": 8}).model_args == {"width": 8}
    assert spec.replace(model_args={}).model_args == {}


@pytest.mark.parametrize(
    "changes",
    [
        *({"optimizer": {"name": name, "lr": 1}} for name in ("adamw", "radam", "lamb", "larc", "sgdw")),
        {"schedule": {"decay": "cosine"}},
        {"label_smoothing": 0.1},
        {"mixup": 0.2},
        {"precision": "float16"},
        {"augmentation": "random-crop"},
        {"model": "wrn-28-10"},
    ],
)
def test_no_hint_offers_another_experiment(changes):
    with pytest.raises(UserError, match="unknown") as refusal:
        make_spec(**changes)
    assert "did you mean" not in str(refusal.value)
