"""MNIST's and CIFAR's layouts, and downloads by name."""

import gzip
import hashlib
import pickle
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from layouts import DIGITS, below, contents, encode, idx, idx_files, lines, matlab, noise, shard, tar, write

from largebatch.cli import main
from largebatch.data.header import SPLITS, read_header
from largebatch.data.pack import Split
from largebatch.data.prepare import prepare
from largebatch.data.sources import download, read_source
from largebatch.data.sources import idx as idx_layout
from largebatch.data.sources.source import Hints, Observer
from largebatch.errors import UserError

NAMES = ["apple", "bear", "cloud"]
PIXELS, LABELS = noise(3, 12, 32, 32, 3), [2, 0, 1] * 4  # the last two are the test images
ROWS = {"train": range(10), "test": range(10, 12)}
IDX_CONTENTS = [list(zip(labels, map(bytes, pixels), strict=True)) for pixels, labels in DIGITS.values()]


def planes(rows):
    return np.array([np.concatenate([PIXELS[row, :, :, colour].ravel() for colour in range(3)]) for row in rows])


def python2(values):
    """The official files hold byte strings where Python 3 would write text."""
    return pickle.dumps({key.encode(): value for key, value in values.items()}, protocol=2)


def cifar(form, hundred):
    batches = ROWS if hundred else {f"data_batch_{n + 1}": [2 * n, 2 * n + 1] for n in range(5)}
    batches = batches if hundred else batches | {"test_batch": ROWS["test"]}
    fine, meta = ("fine_", "meta") if hundred else ("", "batches.meta")
    if form == "binary":
        files = {
            f"{name}.bin": b"".join(bytes([0] * hundred + [LABELS[row]]) + planes([row]).tobytes() for row in rows)
            for name, rows in batches.items()
        }
        return files | {"fine_label_names.txt" if hundred else "batches.meta.txt": lines([*NAMES, ""])}
    values = {
        name: {"data": planes(rows), f"{fine}labels": [LABELS[row] for row in rows], "coarse_labels": [0] * len(rows)}
        for name, rows in batches.items()
    }
    if form == "matlab":
        values[meta] = {f"{fine}label_names": np.array(NAMES, object)[:, None]}
        return {f"{name}.mat": matlab(each) for name, each in values.items()}
    values[meta] = {f"{fine}label_names": [name.encode() for name in NAMES]}
    return {name: python2(each) for name, each in values.items()}


CIFAR = {
    f"{form} {100 if hundred else 10}": {"cifar.tar.gz": tar(below("cifar", cifar(form, hundred)), "w:gz")}
    for form in ("python", "binary", "matlab")
    for hundred in (False, True)
} | {
    "unpacked beside its archive": below("cifar-100-python", cifar("python", True)) | {"cifar.tar.gz": b"unused"},
    "folders": {
        f"{split}/{NAMES[LABELS[row]]}/{row}.png": encode(PIXELS[row], "PNG") for split in ROWS for row in ROWS[split]
    },
    "parquet": {
        f"cifar100/{split}-00000-of-00001.parquet": shard(
            [(LABELS[row], encode(PIXELS[row], "PNG")) for row in rows], NAMES, "img", "fine_label"
        )
        for split, rows in ROWS.items()
    },
}


@pytest.mark.parametrize("layout", CIFAR)
def test_every_form_of_cifar_gives_the_same_labels_and_pixels(layout, tmp_path):
    header = prepare(write(tmp_path / "source", CIFAR[layout]), tmp_path / "pack")
    assert (header.classes, header.size, header.channels) == (NAMES, [32, 32], 3)
    for name, rows in zip(SPLITS, ROWS.values(), strict=True):
        split = Split(tmp_path / "pack", name)
        found = [(split.labels[index], split.image(index).tobytes()) for index in range(len(split))]
        assert sorted(found) == sorted((LABELS[row], PIXELS[row].tobytes()) for row in rows)


def test_a_pickle_runs_no_code(tmp_path):
    makes_folder = b"cos\nmkdir\n(V" + bytes(tmp_path / "made") + b"\ntR."
    with pytest.raises(UserError, match=r"it would run os\.mkdir"):
        prepare(write(tmp_path / "source", cifar("python", True) | {"test": makes_folder}), tmp_path / "pack")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "files",
    [
        idx_files(),
        below("MNIST/raw", idx_files()),
        {name[:-3].replace("-idx", ".idx"): gzip.decompress(data) for name, data in idx_files().items()},
    ],
)
def test_idx_files(files, tmp_path):
    header = prepare(write(tmp_path / "source", files), tmp_path / "pack")
    assert (header.classes, header.size, header.channels, header.decoded) == (list("0123456789"), [6, 5], 1, True)
    assert contents(tmp_path / "pack") == IDX_CONTENTS


TEST_LABELS = "t10k-labels-idx1-ubyte.gz"
REFUSALS = {
    "lacks data_batch_3": {name: data for name, data in cifar("python", False).items() if name != "data_batch_3"},
    "test.bin as a CIFAR batch": cifar("binary", True) | {"test.bin": bytes(5000)},
    "labels outside 0 to 2: 3": cifar("binary", True) | {"test.bin": bytes([3] * 3074)},
    "lacks t10k-labels": {name: data for name, data in idx_files().items() if name != TEST_LABELS},
    "10 images, and there are 9 labels": idx_files() | {TEST_LABELS: idx(np.arange(9))},
    "as an IDX file of labels": idx_files() | {TEST_LABELS: b"<html>Forbidden</html>"},
    "as an IDX file of images": idx_files() | {"t10k-images-idx3-ubyte.gz": idx(DIGITS["t10k"][0])[:-1]},
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        prepare(write(tmp_path / "source", REFUSALS[cause]), tmp_path / "pack")


def test_fashion_is_known_by_its_contents_and_not_mixed_with_digits(tmp_path, monkeypatch):
    digests = [{hashlib.sha256(gzip.decompress(data)).hexdigest()[:16]} for data in idx_files().values()]
    monkeypatch.setitem(idx_layout.DIGESTS, "fashion-mnist", digests[0])
    assert read_source(write(tmp_path, idx_files()), Hints(), Observer()).classes[9] == "Ankle boot"
    monkeypatch.setitem(idx_layout.DIGESTS, "mnist", digests[1])
    with pytest.raises(UserError, match="the files are mixed"):
        read_source(tmp_path, Hints(), Observer())


def test_the_real_mnist(real_data):
    notes = []
    source = read_source(real_data / "mnist", Hints(), Observer(note=notes.append))
    assert notes == ["the counts are those of mnist"]
    assert [label for label, _ in source.splits["train"][:5]] == [5, 0, 4, 1, 9]


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The folder behind a loopback server, from which mnist is downloaded."""
    folder = write(tmp_path / "mirror", idx_files())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        sums = {name: hashlib.md5(data).hexdigest() for name, data in idx_files().items()}
        monkeypatch.setattr(download, "DOWNLOADS", {"mnist": (f"http://127.0.0.1:{server.server_port}/", sums)})
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.chdir(tmp_path)
        yield folder
        server.shutdown()


def exit_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["prepare", *arguments])
    return stop.value.code


def test_a_download_is_checked_and_fetches_each_file_once(mirror, tmp_path):
    (mirror / TEST_LABELS).write_bytes(b"something else")
    assert "MD5" in exit_of("mnist", "mnist")
    for path in mirror.iterdir():
        path.unlink()
    assert f"{TEST_LABELS}: HTTP Error 404" in exit_of("mnist", "mnist")
    write(mirror, {TEST_LABELS: idx_files()[TEST_LABELS]})
    assert exit_of("mnist", "mnist") == 0 and contents(tmp_path / "mnist") == IDX_CONTENTS
    header = read_header(tmp_path / "mnist")
    (mirror / TEST_LABELS).unlink()
    assert exit_of("mnist", "mnist") == 0 and read_header(tmp_path / "mnist") == header
    assert "did you mean mnist?" in exit_of("MNIST", "other")
