"""Rebuild the embedded pack: python tools/make_fashion_sample.py FOLDER_OF_THE_FOUR_IDX_FILES

It holds the first 16,384 training images and the first 4,096 test images of Fashion-MNIST.
"""

import sys
from functools import partial
from pathlib import Path

from largebatch.catalogue import DATA_SETS
from largebatch.data.header import SPLITS
from largebatch.data.prepare import entry_of
from largebatch.data.sources import read_source
from largebatch.data.sources.source import Hints, Observer
from largebatch.data.writer import write_pack

if __name__ == "__main__":
    source, sample = read_source(Path(sys.argv[1]), Hints(), Observer()), DATA_SETS["fashion-sample"]
    assert sample.embedded and sample.counts
    splits = {
        split: map(partial(entry_of, source, split), range(count))
        for split, count in zip(SPLITS, sample.counts[:2], strict=True)
    }
    print(write_pack(sample.embedded, source.classes, splits, decoded=True, compression="zstd"))
