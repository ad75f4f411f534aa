"""Tiny data sets, written in the layouts in which real ones are downloaded."""

import gzip
import io
import json
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import savemat

from largebatch.data.header import SPLITS
from largebatch.data.pack import Split

SYNSETS = ["n01440764", "n01443537", "n02119789", "n02100735"]
CLASSES = sorted(SYNSETS)
DEVKIT_NUMBERS = {"n02119789": 1, "n02100735": 2, "n01443537": 3, "n01440764": 4}


def encode(pixels, format="JPEG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def jpeg(seed):
    return encode(noise(seed, 9 + seed % 5, 12, 3))


# Name, class and bytes, in the order of a download, which is not that of a pack.
TRAIN = [(f"{SYNSETS[n % 4]}_{40 - 3 * n}.JPEG", SYNSETS[n % 4], jpeg(n)) for n in range(12)]
VAL = [(f"ILSVRC2012_val_{n:08d}.JPEG", SYNSETS[3 * n % 4], jpeg(100 + n)) for n in range(1, 9)]


def in_pack_order(images):
    return sorted(images, key=lambda image: (image[1], image[0]))


def labelled(images):
    return [(CLASSES.index(synset), data) for _, synset, data in images]


def contents(pack):
    splits = [Split(pack, split) for split in SPLITS]
    return [[(split.labels[index], bytes(split.stored(index))) for index in range(len(split))] for split in splits]


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def below(prefix, files):
    return {f"{prefix}/{name}": data for name, data in files.items()}


def by_class(images, folder_of=str):
    return {f"{folder_of(synset)}/{name}": data for name, synset, data in images}


def flat(images):
    return {name: data for name, _, data in images}


def class_folders(train=TRAIN, val=VAL):
    return below("train", by_class(train)) | below("val", by_class(val))


def lines(rows):
    return "".join(f"{row}\n" for row in rows).encode()


def tar(files, mode="w"):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def class_tars(images=TRAIN):
    return {f"{synset}.tar": tar(flat(each for each in images if each[1] == synset)) for _, synset, _ in images}


def matlab(values):
    savemat(file := io.BytesIO(), values)
    return file.getvalue()


def devkit_files():
    rows = [(number, synset, "words", "gloss", 0) for synset, number in DEVKIT_NUMBERS.items()]
    fields = [(name, object) for name in ("ILSVRC2012_ID", "WNID", "words", "gloss", "num_children")]
    synsets = np.array([*rows, (5, "n00001740", "entity", "the root", 4)], fields)[:, None]
    truth = lines(DEVKIT_NUMBERS[synset] for _, synset, _ in VAL)
    files = {"meta.mat": matlab({"synsets": synsets}), "ILSVRC2012_validation_ground_truth.txt": truth}
    return below("ILSVRC2012_devkit_t12/data", files)


def devkit():
    return {"ILSVRC2012_devkit_t12.tar.gz": tar(devkit_files(), "w:gz")}


def official():
    return {"ILSVRC2012_img_train.tar": tar(class_tars()), "ILSVRC2012_img_val.tar": tar(flat(VAL[::-1]))} | devkit()


def kaggle():
    rows = [f"{name.removesuffix('.JPEG')},{synset} 85 1 499 272 {synset} 1 2 3 4 " for name, synset, _ in VAL[::-1]]
    images = below("train", by_class(TRAIN)) | below("val", flat(VAL)) | {"test/ILSVRC2012_test_1.JPEG": jpeg(7)}
    boxes = {f"train/{SYNSETS[0]}/a.xml": b"<annotation/>", "val/b.xml": b"<annotation/>"}
    return (
        below("ILSVRC/Data/CLS-LOC", images)
        | below("ILSVRC/Annotations/CLS-LOC", boxes)
        | {"LOC_val_solution.csv": lines(["ImageId,PredictionString", *rows])}
    )


def shard(rows, classes=CLASSES, image="image", label="label"):
    """Of (label, bytes) rows."""
    features = {image: {"_type": "Image"}, label: {"names": classes, "_type": "ClassLabel"}}
    pictures = pa.array(
        [{"bytes": data, "path": None} for _, data in rows], pa.struct({"bytes": pa.binary(), "path": pa.string()})
    )
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if classes else None
    table = pa.table({image: pictures, label: [value for value, _ in rows]}, metadata=metadata)
    pq.write_table(table, file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def hugging_face():
    train, val = (labelled(in_pack_order(images)) for images in (TRAIN, VAL))
    return {
        "README.md": b"a card",
        "data/train-00000-of-00002.parquet": shard(train[:7]),
        "data/train-00001-of-00002.parquet": shard(train[7:]),
        "data/validation-00000-of-00001.parquet": shard(val),
        "data/test-00000-of-00001.parquet": shard([(-1, jpeg(7))]),
    }


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.astype(np.uint8).tobytes()


DIGITS = {"train": (noise(1, 20, 6, 5), np.arange(20) * 7 % 10), "t10k": (noise(2, 10, 6, 5), np.arange(10)[::-1])}


def idx_files():
    return {
        f"{prefix}-{kind}-ubyte.gz": gzip.compress(idx(array), mtime=0)
        for prefix, arrays in DIGITS.items()
        for kind, array in zip(("images-idx3", "labels-idx1"), arrays, strict=True)
    }
