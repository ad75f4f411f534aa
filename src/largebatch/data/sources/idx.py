"""MNIST, Fashion-MNIST and their like: four IDX files, gzipped or not."""

import gzip
import hashlib
import io
import re

import numpy as np
from numpy.typing import NDArray

from largebatch.data.sources.known import FASHION_CLASSES
from largebatch.data.sources.source import Source, labelled_pixels
from largebatch.data.sources.tree import MAX_FILE_BYTES, File, Folder, parsing
from largebatch.errors import UserError

PREFIXES = {"train": "train", "val": "t10k"}
UNSIGNED_BYTES = b"\0\0\x08"
# The two sets use the same file names, so only the contents tell them apart: SHA-256 of the unzipped files.
DIGESTS = {
    "mnist": {"ba891046e6505d7a", "65a50cbbf4e906d7", "0fa7898d509279e4", "ff7bcfd416de3373"},
    "fashion-mnist": {"c59f468a2f672dc8", "bad3541b69d91243", "5b4141f0afbad91e", "0402a96d92fd2663"},
}


def _find(folder: Folder, prefix: str, kind: str) -> File | None:
    pattern = re.compile(rf"{prefix}-{kind}[-.]idx\d-ubyte(\.gz)?", re.IGNORECASE)
    return next((file for name, file in folder.files.items() if pattern.fullmatch(name)), None)


def matches(folder: Folder) -> bool:
    return _find(folder, "train", "images") is not None


def read(folder: Folder) -> Source:
    origins: dict[str, str] = {}

    def array(prefix: str, kind: str, dimensions: int) -> tuple[File, NDArray[np.uint8]]:
        if not (file := _find(folder, prefix, kind)):
            raise UserError(f"{folder.name} lacks {prefix}-{kind}-idx{dimensions}-ubyte.gz")
        with parsing(file, f"an IDX file of {kind}"):
            content = file.read()
            if content.startswith(b"\x1f\x8b"):  # browsers may unzip a file and keep its name
                content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_FILE_BYTES)
            if content[:4] != UNSIGNED_BYTES + bytes([dimensions]):
                raise ValueError("wrong magic number")
            digest = hashlib.sha256(content).hexdigest()[:16]
            origins.update({name: file.name for name, digests in DIGESTS.items() if digest in digests})
            shape = np.frombuffer(content, ">u4", dimensions, 4)
            return file, np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape)

    pixels = {split: array(prefix, "images", 3) for split, prefix in PREFIXES.items()}
    labels = {split: array(prefix, "labels", 1)[1].tolist() for split, prefix in PREFIXES.items()}
    if len(origins) > 1:
        raise UserError("the files are mixed: " + ", and ".join(f"{file} is {of}'s" for of, file in origins.items()))
    sizes = {images.shape[1:] for _, images in pixels.values()}
    if len(sizes) > 1:
        raise UserError(f"the training and test images in {folder.name} differ in size")
    numbers = [str(label) for label in range(max(labels["train"], default=0) + 1)]
    classes = FASHION_CLASSES if "fashion-mnist" in origins else numbers
    splits = {split: labelled_pixels(*pixels[split], labels[split], len(classes)) for split in PREFIXES}
    return Source(classes, splits, (*sizes.pop(), 1))
