"""A run is its spec: ranks and micro-batches change only its speed."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, assert_same_run, cli, column, make_spec, only_run, run_file, runs_in, write_toml

from largebatch import api
from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.placement import passes, place
from largebatch.profile import Profile

WARM = {"warmup": "gradual", "warmup_epochs": 1, "decay": "poly"}
CASES = {
    "resnet": {"schedule": WARM, "optimizer": {"lr": 0.1, "nesterov": True, "clip_norm": 1}},
    "bn-dropout-lars": {
        "model": "alexnet-tiny",
        "augmentation": "pad-crop",
        "bn_update": "per-group",
        "optimizer": {"name": "lars", "lr": 5, "weight_decay": 1e-3},
    },
    "no-bn": {"model": "alexnet-tiny", "model_args": {"norm": "lrn"}, "augmentation": "fixed-crop", "mean_image": True},
    "dense-batch": {"model": "alexnet-tiny", "batch": 48, "dense_batch": 24, "loss": "logistic", "noise_every": 4},
    "remedies": {
        "model": "alexnet-tiny",
        "augmentation": "affine",
        "adversarial": 0.02,
        "conservative": {"updates": 2},
    },
    "user-bn": {"model": "user_models:Classic"},
    "user-no-bn": {
        "model": "user_models:Classic",
        "model_args": {"norm": False},
        "optimizer": {"name": "adam", "lr": 1e-3},
    },
    "user-generator": {"model": "user_models:Skipping", "noise_every": 9},
}


def test_one_spec_is_one_run_on_one_two_and_three_ranks(tmp_path, photo_pack):
    shutil.copy(ROOT / "tests" / "user_models.py", tmp_path)
    files = [run_file(tmp_path / f"{name}.toml", photo_pack, **changes) for name, changes in CASES.items()]
    for ranks, micro_batch, workers in ((1, 40, 0), (2, 16, 2), (3, 8, 0)):
        placement = ["--ranks", ranks, "--micro-batch", micro_batch, "--loader-workers", workers]
        cli("submit", *files, *placement, "--results", tmp_path / str(ranks))
    references = runs_in(tmp_path / "1")
    assert len(references) == len(CASES)
    for ranks in (2, 3):
        for run, reference in zip(runs_in(tmp_path / str(ranks)), references, strict=True):
            assert run.last_attempt()["ranks"] == ranks
            assert column(run.metrics_csv, "val_count") == [23, 23]
            assert_same_run(run, reference)


@pytest.mark.slow
def test_compiled_ranks_and_a_machine_with_no_compiler_give_the_same_run(tmp_path, photo_pack, monkeypatch):
    file = run_file(tmp_path / "run.toml", photo_pack, model="alexnet-tiny", batch=32, val_images=1)
    cli("train", file, "--compile", "--ranks", 2, "--results", tmp_path / "compiled")
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    cli("train", file, "--compile", "--results", tmp_path / "eager")
    compiled, eager = only_run(tmp_path / "compiled"), only_run(tmp_path / "eager")
    assert compiled.last_attempt()["compiled"] and not eager.last_attempt()["compiled"]
    assert_same_run(compiled, eager)


@given(st.integers(1, 60), st.integers(1, 8), st.data())
def test_passes_deal_whole_groups_evenly_and_each_position_once(groups, size, data):
    spec = make_spec(batch=groups * size, ghost_batch=size)
    ranks, micro_batch = data.draw(st.integers(1, groups)), size * data.draw(st.integers(1, groups))
    dealt = [passes(spec, rank, ranks, micro_batch) for rank in range(ranks)]
    assert [position for own in dealt for part in own for position in part] == list(range(spec.batch))
    assert all(0 < len(part) <= micro_batch and len(part) % size == 0 for own in dealt for part in own)
    shares = [sum(map(len, own)) for own in dealt]
    assert max(shares) - min(shares) <= size


def test_batch_8192_is_one_run_on_256_40_and_8_gpus():
    placed = {}
    for site in ("infiniband", "lab", "workstation"):
        options = api.Options(cluster=ROOT / "jobs" / "clusters" / f"{site}.toml", only="gradual", seeds=1)
        (planned,) = api.plan(["goyal-table1"], options).runs
        placed[planned.task.placement.nodes, planned.task.placement.ranks] = planned.task.run.id
    assert list(placed) == [(32, 256), (10, 40), (1, 8)]
    assert len(set(placed.values())) == 1


def test_impossible_placements_are_refused():
    lab = Profile(gpus_per_node=4, cpus_per_node=8, gpu_memory_gb=11, max_ranks=40)
    with pytest.raises(UserError, match=r"ghost_batch = 512.*needs about \d+\.\d GiB"):
        place(make_spec(model="resnet-50", image_size=224, batch=512, ghost_batch=512), lab)
    with pytest.raises(UserError, match="1 to 5 ranks"):
        place(make_spec(), lab, ranks=6)
    with pytest.raises(UserError, match="nearest valid choice is 16"):
        place(make_spec(), lab, micro_batch=15)


def test_running_out_of_memory_halves_the_micro_batch_and_changes_nothing(tmp_path, photo_pack):
    shutil.copy(ROOT / "tests" / "user_models.py", tmp_path)
    file = run_file(tmp_path / "run.toml", photo_pack, model="user_models:Hungry", model_args={"limit": 10})
    cli("train", file, "--results", tmp_path / "tight")
    cli("train", file, "--micro-batch", 8, "--results", tmp_path / "told")
    run = only_run(tmp_path / "tight")
    assert len(run.attempt_paths()) == 3 and run.last_attempt()["micro_batch"] == 8
    assert_same_run(run, only_run(tmp_path / "told"))
    file = run_file(tmp_path / "run.toml", photo_pack, model="user_models:Hungry", model_args={"limit": 7})
    assert "ghost_batch = 8 does not fit" in cli("train", file, "--micro-batch", 8, "--results", tmp_path, ok=False)


def test_checkpoints_live_on_scratch_until_the_run_ends(tmp_path, photo_pack):
    site = {"scheduler": "local", "gpus_per_node": 0, "cpus_per_node": 1, "checkpoint_folder": "scratch"}
    command = [
        "train",
        run_file(tmp_path / "run.toml", photo_pack),
        "--cluster",
        write_toml(tmp_path / "site.toml", site),
    ]
    cli(*command, "--results", tmp_path, "--checkpoint-steps", 1, "--stop-after", 4)
    run = only_run(tmp_path)
    assert len(list(tmp_path.glob("scratch/*/checkpoint*"))) == 2 and not list(run.path.glob("checkpoint*"))
    cli(*command, "--results", tmp_path)
    assert run.last_attempt()["first_step"] == 4
    assert not list((tmp_path / "scratch").iterdir()) and run.checkpoints() == [run.path / "checkpoint-000000006.pt"]


def test_a_staged_and_decoded_pack_gives_the_same_run(tmp_path, photo_pack):
    pack = shutil.copytree(photo_pack, tmp_path / "pack")
    file = run_file(tmp_path / "run.toml", pack, augmentation="fixed-crop", mean_image=True)
    cli("train", file, "--results", tmp_path / "original")
    assert "--decoded" in cli("plan", file)
    cli("prepare", pack, "--decoded")
    site = {"scheduler": "local", "gpus_per_node": 0, "cpus_per_node": 1, "local_scratch": str(tmp_path / "scratch")}
    cli("train", file, "--cluster", write_toml(tmp_path / "site.toml", site), "--results", tmp_path / "staged")
    (staged,) = (tmp_path / "scratch").rglob("pack.json")
    assert read_header(staged.parent).decoded
    assert_same_run(only_run(tmp_path / "staged"), only_run(tmp_path / "original"))
