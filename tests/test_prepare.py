"""Writing packs: unreadable files, resuming, the decoded pack, and reading at scale."""

import errno
import json
import re
import shutil
import signal
import struct
import subprocess
import sys
import tracemalloc
import zlib
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import TRAIN, VAL, class_folders, contents, encode, jpeg, noise, write

from largebatch.catalogue import DATA_SETS
from largebatch.data import images, writer
from largebatch.data.decoded import best_pack, decoded_path, offer
from largebatch.data.header import SPLITS, data_paths, index_path, mean_image_path, read_header, split_path
from largebatch.data.pack import Entry, Split, write_pack
from largebatch.data.prepare import prepare, prepare_decoded
from largebatch.data.sources.source import Hints, Observer
from largebatch.errors import UserError
from largebatch.launch.prepare_job import prepare_script
from largebatch.profile import load_profile
from largebatch.spec import Transform
from largebatch.store import Store

FIXED_CROP = Transform("fixed-crop", 227, 0, "bilinear", None, (1.0,))
GREY = ("grey.png", TRAIN[0][1], encode(noise(0, 20, 30), "PNG"))
FILES = class_folders([*TRAIN, GREY])
IMAGES = len(FILES)
KILLED_AT_11 = """
import os, pathlib, signal, sys
from largebatch.data import prepare, writer
writer.RECORD_BATCH_IMAGES = 3
observer = prepare.Observer(lambda stage, done, total: done == 11 and os.kill(os.getpid(), signal.SIGKILL))
prepare.prepare(*map(pathlib.Path, sys.argv[1:]), observer=observer)
"""


@pytest.fixture(scope="module", autouse=True)
def small_batches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "RECORD_BATCH_IMAGES", 3)
        yield


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write(tmp_path_factory.mktemp("source"), FILES)


@pytest.fixture(scope="module")
def unbroken(source, tmp_path_factory):
    prepare(source, pack := tmp_path_factory.mktemp("unbroken"))
    return pack


def files_of(pack):
    return {path.name: path.read_bytes() for path in pack.iterdir() if path.is_file()}


def stop_at(count, error=KeyboardInterrupt):
    def progress(stage, done, total):
        if (done, total) == (count, IMAGES):
            raise error

    return Observer(progress)


def images_read(make):
    counts = []
    make(observer=Observer(lambda stage, done, total: counts.append(total)))
    return counts.count(IMAGES)


def test_the_header_and_the_mean_image(unbroken):
    header, canvases = read_header(unbroken), []
    assert (header.counts, header.channels, header.size, header.decoded) == ({"train": 13, "val": 8}, 3, None, False)
    for *_, data in [*TRAIN, GREY]:
        canvases.append(np.asarray(images.caffe_canvas(images.decode(data).convert("RGB"))))
    np.testing.assert_allclose(np.load(mean_image_path(unbroken)), np.mean(canvases, axis=0), atol=1e-4)
    table = pa.ipc.open_file(split_path(unbroken, "val")).read_all()  # any Arrow reader can open it
    assert list(zip(table["label"].to_pylist(), table["image"].to_pylist(), strict=True)) == contents(unbroken)[1]
    some = Split(unbroken, "val", 4)
    assert [(some.labels[index], some.stored(index)) for index in range(len(some))] == contents(unbroken)[1][::2]


def test_the_embedded_sample_still_has_its_fingerprint(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RECORD_BATCH_IMAGES", 1 << 20)
    sample = DATA_SETS["fashion-sample"].embedded
    splits = [[Entry("", label, data, (28, 28, 1), None) for label, data in split] for split in contents(sample)]
    header = write_pack(tmp_path, read_header(sample).classes, dict(zip(SPLITS, splits, strict=True)), decoded=True)
    assert header.fingerprint == read_header(sample).fingerprint == "fb929edfb246"


def test_a_killed_prepare_resumes_to_the_same_files(source, unbroken, tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_AT_11, source, tmp_path]).returncode == -signal.SIGKILL
    with pytest.raises(UserError, match="not a finished pack"):
        Split(tmp_path, "train")
    with split_path(tmp_path, "train").open("ab") as file:
        file.write(b"half of a batch" * 1000)
    assert images_read(lambda observer: prepare(source, tmp_path, observer=observer)) == IMAGES - 9
    assert files_of(tmp_path) == files_of(unbroken)
    assert images_read(lambda observer: prepare(source, tmp_path, observer=observer)) == 0


@settings(max_examples=6)
@given(st.lists(st.integers(1, IMAGES), min_size=1, max_size=3).map(sorted))
def test_stops_anywhere_change_nothing(source, unbroken, tmp_path_factory, stops):
    pack = tmp_path_factory.mktemp("stopped")
    for count in stops:
        with pytest.raises(KeyboardInterrupt):
            prepare(source, pack, observer=stop_at(count))
    assert images_read(lambda observer: prepare(source, pack, observer=observer)) <= IMAGES - stops[-1] + 3
    assert files_of(pack) == files_of(unbroken)


def test_a_changed_source_starts_again_but_never_replaces_a_finished_pack(tmp_path):
    source, pack = write(tmp_path / "source", FILES), tmp_path / "pack"
    with pytest.raises(KeyboardInterrupt):
        prepare(source, pack, observer=stop_at(11))
    first = min(source.glob("train/*/*"))
    first.write_bytes(jpeg(77))
    prepare(source, pack)
    assert contents(pack)[0][0] == (0, jpeg(77)) and len(contents(pack)[0]) == 13
    first.unlink()
    with pytest.raises(UserError, match="finished pack of other files"):
        prepare(source, pack)


def test_other_files_are_never_overwritten(source, tmp_path):
    with pytest.raises(UserError, match="holds other files"):
        prepare(source, write(tmp_path, {"train.arrow": b"mine"}))
    assert files_of(tmp_path) == {"train.arrow": b"mine"}


def test_all_unreadable_files_are_named_at_once(unbroken, tmp_path):
    png = GREY[2]
    size = b"IHDR" + struct.pack(">II", 9000, 9000) + png[24:29]
    huge = png[:12] + size + struct.pack(">I", zlib.crc32(size)) + png[33:]
    folder = f"val/{VAL[0][1]}"
    bad = {"train/n02119789/z.jpg": jpeg(1)[:-100], f"{folder}/empty.jpg": b"", f"{folder}/huge.png": huge}
    source, pack = write(tmp_path / "source", FILES | bad), tmp_path / "pack"
    (source / folder / "gone.jpg").symlink_to("nowhere")
    with pytest.raises(UserError, match="cannot read 4 of the images") as refusal:
        prepare(source, pack)
    assert all(name in str(refusal.value) for name in [*bad, "gone.jpg"])
    assert re.search("huge.png: .*over the limit", str(refusal.value))
    (source / folder / "gone.jpg").unlink()
    reasons, hints = str(refusal.value).splitlines()[1:], Hints(skip=tmp_path / "skip.txt")
    hints.skip.write_text("\n".join(reasons))
    with pytest.raises(UserError, match=r"the source lacks: .*gone.jpg"):
        prepare(source, pack, hints)
    hints.skip.write_text("\n".join(line for line in reasons if "gone.jpg" not in line))
    assert images_read(lambda observer: prepare(source, pack, hints, observer)) == IMAGES - 12
    assert read_header(pack).fingerprint == read_header(unbroken).fingerprint


def test_of_the_conformance_images_only_the_12_bit_one_is_refused(real_data, tmp_path):
    source = write(tmp_path / "source", {"train/all/a.jpg": jpeg(0)})
    (source / "val").mkdir()
    (source / "val" / "all").symlink_to(real_data / "conformance")
    with pytest.raises(UserError, match=r"cannot read 1 of the images.*\n.*mozjpeg/testorig12.jpg"):
        prepare(source, tmp_path / "pack")


def test_a_full_disk(source, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="repeat the command to resume"):
        prepare(source, tmp_path / "fills", observer=stop_at(5, OSError(errno.ENOSPC, "No space left")))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=sum(map(len, FILES.values()))))
    with pytest.raises(UserError, match="the pack needs"):
        prepare(source, tmp_path / "full", observer=stop_at(1))


def test_a_pack_that_was_copied_in_part_is_refused(unbroken, tmp_path):
    for number, path in enumerate(filter(Path.exists, data_paths(unbroken))):
        cut = shutil.copytree(unbroken, tmp_path / str(number)) / path.name
        cut.unlink() if path == mean_image_path(unbroken) else cut.write_bytes(path.read_bytes()[:-8])
        with pytest.raises(UserError, match=path.name):
            Split(cut.parent, "train")


def test_the_decoded_pack_is_the_same_experiment(unbroken, tmp_path):
    pack = shutil.copytree(unbroken, tmp_path / "pack")
    with pytest.raises(KeyboardInterrupt):
        prepare_decoded(pack, stop_at(8))
    assert best_pack(pack, FIXED_CROP) == pack and f"GB: largebatch prepare {pack} --decoded" in offer(pack, FIXED_CROP)
    assert images_read(lambda observer: prepare_decoded(pack, observer)) == IMAGES - 6
    decoded = best_pack(pack, FIXED_CROP)
    assert decoded == decoded_path(pack) and offer(pack, FIXED_CROP) is None
    assert read_header(decoded).fingerprint == read_header(pack).fingerprint
    assert mean_image_path(decoded).read_bytes() == mean_image_path(pack).read_bytes()
    for split, stored in zip(SPLITS, contents(pack), strict=True):
        fast = Split(decoded, split)
        assert fast.labels.tolist() == [label for label, _ in stored]
        for index, (_, data) in enumerate(stored):
            assert np.array_equal(fast.pixels(index), images.caffe_canvas(images.decode(data).convert("RGB")))
    for other in (replace(FIXED_CROP, interpolation="bicubic"), replace(FIXED_CROP, augmentation="resized-crop")):
        assert best_pack(pack, other) == pack and offer(unbroken, other) is None
    replace(read_header(pack), fingerprint="of other data").write(pack)
    assert best_pack(pack, FIXED_CROP) == pack


def page_table_kb():
    return int(re.search(r"VmPTE:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@pytest.mark.parametrize("count", [1_300_000, pytest.param(13_000_000, marks=pytest.mark.slow)])
def test_memory_does_not_grow_with_the_pack(count, unbroken, tmp_path):
    """The split's file is sparse, with an image's worth of bytes between entries."""
    pack, starts = shutil.copytree(unbroken, tmp_path / "pack"), np.arange(count) * 110_000
    np.save(index_path(pack, "train"), [np.arange(count) % 4, starts, starts + 100])
    with split_path(pack, "train").open("wb") as file:
        file.truncate(count * 110_000)
    record = json.loads((pack / "pack.json").read_text())
    record["counts"]["train"], record["file_bytes"]["train"] = count, count * 110_000
    (pack / "pack.json").write_text(json.dumps(record))
    indices, before = np.random.default_rng(0).integers(count, size=20_000), page_table_kb()
    tracemalloc.start()
    split = Split(pack, "train")
    assert all(split.stored(index)[0] == 0 and split.labels[index] == index % 4 for index in indices)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20 and page_table_kb() - before < 20_000  # one lasting mapping takes 70,000


def test_the_job_asks_for_cores_and_no_gpu(tmp_path):
    profile = load_profile(Path(__file__).parents[1] / "jobs/clusters/infiniband.toml")
    profile = profile.replace(cpus_per_node=64, memory_per_node_gb=400, memory_flag="mem-per-gpu")
    text = prepare_script(profile, Store(tmp_path), tmp_path / "pack", ["my source", "pack"]).text
    assert "--cpus-per-task=16" in text and "--mem=102400M" in text and not re.search("--(gpus|gres)", text)
    assert "largebatch prepare 'my source' pack" in text
