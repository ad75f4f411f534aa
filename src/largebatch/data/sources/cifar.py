"""CIFAR-10 and CIFAR-100 in their Python, binary and Matlab versions. CIFAR-100 gets its 100 fine labels."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from largebatch.data.sources.source import Labelled, Source, labelled_pixels
from largebatch.data.sources.tree import File, Folder, matlab_variables, parsing, text_lines
from largebatch.errors import UserError

SIDE = 32
IMAGE_BYTES = 3 * SIDE * SIDE


@dataclass(frozen=True)
class _Version:
    train: list[str]
    val: list[str]
    meta: str
    prefix: str  # of its keys for labels and their names


def _versions(suffix: str, meta_10: str, meta_100: str) -> list[_Version]:
    return [
        _Version([f"data_batch_{number}{suffix}" for number in range(1, 6)], [f"test_batch{suffix}"], meta_10, ""),
        _Version([f"train{suffix}"], [f"test{suffix}"], meta_100, "fine_"),
    ]


VERSIONS = [
    *_versions("", "batches.meta", "meta"),
    *_versions(".bin", "batches.meta.txt", "fine_label_names.txt"),
    *_versions(".mat", "batches.meta.mat", "meta.mat"),
]


def matches(folder: Folder) -> _Version | None:
    return next((version for version in VERSIONS if folder.files.keys() & version.train), None)


def read(folder: Folder) -> Source:
    version = matches(folder)
    assert version
    if missing := [name for name in (*version.train, *version.val, version.meta) if name not in folder.files]:
        raise UserError(f"{folder.name} looks like CIFAR, but lacks {', '.join(missing)}")
    meta = folder.files[version.meta]
    with parsing(meta, "CIFAR's class names"):
        names = text_lines(meta) if meta.name.endswith(".txt") else _load(meta)[f"{version.prefix}label_names"]
        classes = [name.decode() if isinstance(name, bytes) else str(name).strip() for name in names]
    splits = {
        split: [image for name in batches for image in _batch(folder.files[name], version, len(classes))]
        for split, batches in (("train", version.train), ("val", version.val))
    }
    return Source(classes, splits, (SIDE, SIDE, 3))


def _batch(file: File, version: _Version, classes: int) -> Labelled:
    with parsing(file, "a CIFAR batch"):
        if file.name.endswith(".bin"):
            label_bytes = 2 if version.prefix else 1  # the coarse label comes first
            records = np.frombuffer(file.read(), np.uint8).reshape(-1, label_bytes + IMAGE_BYTES)
            labels, planes = records[:, label_bytes - 1], records[:, label_bytes:]
        else:
            batch = _load(file)
            labels, planes = batch[f"{version.prefix}labels"], np.asarray(batch["data"])
        pixels = planes.astype(np.uint8, casting="safe").reshape(len(planes), 3, SIDE, SIDE).transpose(0, 2, 3, 1)
        return labelled_pixels(file, pixels, [int(label) for label in labels], classes)


def _load(file: File) -> dict[str, Any]:
    if file.name.endswith(".mat"):
        return matlab_variables(file)
    pickled = _PlainUnpickler(io.BytesIO(file.read()), encoding="bytes").load()
    return {key.decode() if isinstance(key, bytes) else key: value for key, value in pickled.items()}


class _Pickled:
    """Stands in for NumPy's arrays and types, and only records what the pickle says of them."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray[Any, Any]:
        _, shape, kind, fortran, data = self.state
        if kind.arguments[0] not in ("u1", b"u1"):
            raise ValueError("the pixels are not bytes")
        return np.frombuffer(data, np.uint8).reshape(shape, order="F" if fortran else "C")


class _PlainUnpickler(pickle.Unpickler):
    """Imports nothing and calls nothing that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return _Pickled
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in the old protocol
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}, which CIFAR's files do not")
