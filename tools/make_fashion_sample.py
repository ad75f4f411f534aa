"""Rebuild the embedded pack: python tools/make_fashion_sample.py FOLDER_OF_THE_FOUR_IDX_FILES

It holds the first 16,384 training images and the first 4,096 test images of Fashion-MNIST.
"""

import gzip
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from largebatch.catalogue import DATA_SETS
from largebatch.data.pack import Entry, write_pack

CLASSES = ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def entries(folder: Path, prefix: str, split: str, count: int) -> Iterator[Entry]:
    def read(kind: str, header_bytes: int) -> np.ndarray:
        return np.frombuffer(
            gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes())[header_bytes:], np.uint8
        )

    pixels, labels = read("images-idx3", 16).reshape(-1, 28, 28), read("labels-idx1", 8)
    for index in range(count):
        image = pixels[index]
        yield Entry.of(f"{prefix}/{index}", int(labels[index]), image.tobytes(), Image.fromarray(image), split)


if __name__ == "__main__":
    source, sample = Path(sys.argv[1]), DATA_SETS["fashion-sample"]
    assert sample.embedded and sample.counts
    splits = {
        "train": entries(source, "train", "train", sample.counts[0]),
        "val": entries(source, "t10k", "val", sample.counts[1]),
    }
    print(write_pack(sample.embedded, CLASSES, splits, decoded=True, compression="zstd"))
