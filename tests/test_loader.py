"""What the loader yields, however it is placed, and the benchmark of it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image
from support import ROOT, make_spec

from largebatch.cli import main
from largebatch.data import crops, draws, images, jpeg, loader
from largebatch.data.handover import PREFETCH, Slots
from largebatch.data.loader import Canvases, Loader, evaluation_orders, training_orders
from largebatch.data.pack import Entry, Split, write_pack
from largebatch.errors import UserError
from largebatch.measure import loading

CPU = torch.device("cpu")


def make_loader(split, spec, passes=(range(40),), steps=range(7), device=CPU, workers=0, **options):
    def orders():
        return training_orders(spec, len(split), list(passes), steps)

    return Loader(Canvases(split, spec.transform), orders, device, True, workers, **options)


def joined(batches):
    return [torch.cat(column).cpu() for column in zip(*batches, strict=True)]


def assert_same(batches, expected):
    torch.testing.assert_close(joined(batches), joined(expected), atol=0, rtol=0)


def copy_of(pack, folder, change, **options):
    """The pack, with `change(index, split)` giving each image's stored bytes and the image."""

    def entries(name):
        split = Split(pack, name)
        return [Entry.of(str(at), int(label), *change(at, split), name) for at, label in enumerate(split.labels)]

    write_pack(folder, Split(pack, "val").header.classes, {name: entries(name) for name in ("train", "val")}, **options)
    return Split(folder, "train")


@pytest.fixture
def split(photo_pack):
    return Split(photo_pack, "train")


def test_each_epoch_is_a_fresh_shuffle_that_ranks_divide():
    def indices(seed, passes):
        orders = training_orders(make_spec(seed=seed), 130, passes, range(6))
        return np.concatenate([order.indices for order in orders]).reshape(6, -1)

    whole = indices(0, [range(40)])
    assert np.array_equal(whole, np.hstack([indices(0, [range(8), range(8, 24)]), indices(0, [range(24, 40)])]))
    assert np.array_equal(whole.reshape(2, 120), [draws.shuffle(0, epoch, 130)[:120] for epoch in (0, 1)])
    assert not np.array_equal(whole, indices(1, [range(40)]))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("augmentation", ["resized-crop", "pad-crop"])
def test_batches_do_not_depend_on_the_placement(augmentation, device, split, monkeypatch):
    spec, device = make_spec(augmentation=augmentation), torch.device(device)
    monkeypatch.setattr(loader, "THREAD_PIXELS", 0)
    expected = list(make_loader(split, spec, may_hold=False))
    uneven = [range(8), range(8, 32), range(32, 40)]
    assert_same(make_loader(split, spec, uneven, device=device, workers=2, may_hold=False), expected)
    held = make_loader(split, spec, uneven, device=device, workers=2)
    assert held.resident == (augmentation != "resized-crop")
    assert_same(held, expected)
    assert_same(make_loader(split, spec, steps=range(4, 7), device=device, may_hold=False), expected[4:])


def test_a_slow_reader_gets_batches_that_workers_have_not_overwritten(split, monkeypatch):
    parent, pixels = os.getpid(), Slots.pixels

    def slow_in_the_parent(slots, slot):
        time.sleep(0.03 if os.getpid() == parent else 0)
        return pixels(slots, slot)

    monkeypatch.setattr(Slots, "pixels", slow_in_the_parent)
    assert_same(make_loader(split, make_spec(), workers=1), make_loader(split, make_spec()))


def test_slots_are_used_again():
    slots = Slots()
    assert len({slots.take((size, 4)).start for size in [8, 8, 3] * 10}) == PREFETCH + 1


def test_validation_repeats_in_order_also_after_an_unfinished_pass(photo_pack):
    canvases = Canvases(Split(photo_pack, "val"), make_spec().transform)
    validation = Loader(canvases, lambda: evaluation_orders(range(23), 3), CPU, False, 2, may_hold=False)
    next(iter(validation))
    pixels, table = canvases[evaluation_orders(range(23), 23)[0]]
    for _ in range(2):
        torch.testing.assert_close(joined(validation)[:2], [pixels, table[:, 1]], atol=0, rtol=0)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_a_canvas_is_the_resized_crop_of_its_draws(interpolation, split, monkeypatch):
    spec = make_spec(interpolation=interpolation, seed=5)
    (order,) = training_orders(spec, 130, [range(8, 40)], range(4, 5))
    expected = []
    for index, row in zip(
        order.indices, draws.uniform(5, draws.Stream.CROP, 1, range(48, 80), crops.DRAWS), strict=True
    ):
        crop = split.image(index).crop(crops.choose_box(*split.image(index).size, row))
        expected.append(np.asarray(crop.resize((16, 16), Image.Resampling[interpolation.upper()]), int))
    if jpeg.VERSION:
        monkeypatch.delattr(images, "decode")  # ordinary JPEGs in a pack must take the fast path
    canvases, table = Canvases(split, spec.transform)[order]
    assert np.abs(canvases.numpy() - expected).max() <= 2
    assert table[:, 1].tolist() == split.labels[order.indices].tolist()


def test_shifts_and_flips_take_every_value(split):
    _, _, shifts, keys = joined(make_loader(split, make_spec(augmentation="pad-crop", padding=2)))
    assert [column.unique().tolist() for column in shifts.T] == [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [0, 1], [0]]
    turns = joined(make_loader(split, make_spec(augmentation="affine")))[2][:, 3]
    assert turns.min() < 6000 and turns.max() > 60_000
    assert len(keys.unique()) == len(keys)


@pytest.mark.parametrize("augmentation", ["resized-crop", "none"])
def test_grey_images_fill_all_channels_of_a_colour_pack(augmentation, photo_pack, tmp_path):
    def mixed(index, split):
        if index % 2:
            return bytes(split.stored(index)), split.image(index)
        return b"P5 9 9 255 " + bytes([77] * 81), Image.new("L", (9, 9), 77)

    split, spec = copy_of(photo_pack, tmp_path, mixed), make_spec(augmentation=augmentation)
    canvases, table = Canvases(split, spec.transform)[next(training_orders(spec, 130, [range(40)], range(1)))]
    assert (canvases.flatten(1) == 77).all(1).tolist() == (table[:, 0] % 2 == 0).tolist()


def test_a_decoded_pack_gives_the_same_fixed_crops(split, photo_pack, tmp_path):
    def canvas(index, split):
        image = images.caffe_canvas(split.image(index))
        return image.tobytes(), image

    decoded, spec = copy_of(photo_pack, tmp_path, canvas, decoded=True), make_spec(augmentation="fixed-crop")
    assert_same(make_loader(decoded, spec, steps=range(2)), make_loader(split, spec, steps=range(2)))


def test_a_resident_split_decodes_each_image_once_when_it_is_first_wanted(split, monkeypatch):
    decoded, decode = [], images.decode
    monkeypatch.setattr(images, "decode", lambda encoded: decoded.append(1) or decode(encoded))
    batches = iter(make_loader(split, make_spec(augmentation="none"), steps=range(30)))
    next(batches)
    assert len(decoded) == 40
    list(batches)
    assert len(decoded) == 130


@pytest.mark.parametrize("workers", [0, 1])
def test_a_damaged_image_is_named(workers, photo_pack, tmp_path):
    victim = draws.shuffle(0, 0, 130)[45]

    def cut(index, split):
        return bytes(split.stored(index)[: 300 if index == victim else None]), split.image(index)

    with pytest.raises(UserError, match=rf"^image {victim} is damaged"):
        list(make_loader(copy_of(photo_pack, tmp_path, cut), make_spec(), workers=workers))


def test_workers_outlast_a_warning_and_end_with_the_iteration(split):
    others = set(multiprocessing.active_children())
    batches = iter(make_loader(split, make_spec(), workers=1))
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR2):
        subprocess.run([sys.executable, "-Sc", f"import os; os.kill({worker.pid}, {int(number)})"], check=True)
    assert len(list(batches)) == 6
    assert worker.exitcode == 0


def test_a_dead_worker_is_reported(split):
    others = set(multiprocessing.active_children())
    batches = iter(make_loader(split, make_spec(), workers=1))
    next(batches)
    (worker,) = set(multiprocessing.active_children()) - others
    worker.kill()
    with pytest.raises(RuntimeError, match="a loader worker has died"):
        list(batches)


def test_with_a_fork_server_the_rank_never_forks_and_its_workers_outlast_a_warning_but_not_the_rank(photo_pack):
    script = f"""
import os, signal
from pathlib import Path
from test_loader import Split, assert_same, make_loader, make_spec
from largebatch.data.workers import start_fork_server
signal.signal(signal.SIGUSR2, lambda *_: None)
start_fork_server()
del os.fork
split = Split(Path({str(photo_pack)!r}), "train", 100)
batches = iter(make_loader(split, make_spec(), steps=range(20), workers=2))
first = [next(batches), next(batches)]
os.killpg(0, signal.SIGUSR2)
assert_same(first + list(batches), make_loader(split, make_spec(), steps=range(20)))
next(unfinished := iter(make_loader(split, make_spec(), workers=2)))
os._exit(0)
"""
    # The call returns only when every process that holds the output has ended.
    options = {"cwd": ROOT / "tests", "process_group": 0, "capture_output": True, "text": True, "timeout": 120}
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.returncode == 0, done.stderr


def test_python_exits_in_the_middle_of_an_epoch(photo_pack):
    script = f"""
from pathlib import Path
from largebatch.measure.loading import Split, ours, recipe
batches = ours(Split(Path({str(photo_pack)!r}), "train"), recipe("resized-crop", "bilinear"))
next(batches)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_benchmark_counts_the_time_of_workers():
    def burn(_):
        until = time.process_time() + 0.02
        while time.process_time() < until:
            pass

    def pipeline():
        return iter(
            torch.utils.data.DataLoader(range(99), num_workers=1, collate_fn=burn, multiprocessing_context="fork")
        )

    # Without the worker it would be tens of times as high. The queue may hide two of the batches.
    assert loading.compare({"burner": pipeline}, 8 * loading.BATCH, 1)["burner"].median <= loading.BATCH / 0.015


def test_bench_loader_prints_both_rates_and_the_cores(photo_pack, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["bench", "loader", str(photo_pack), "--images", "64", "--rounds", "1"])
    lines = [line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["largebatch", "torchvision"]
    for rate, cores in zip(lines[2][-2:], lines[4][-2:], strict=True):
        assert int(cores) == pytest.approx(7010 / int(rate) + 0.5, abs=1, rel=0.05)
