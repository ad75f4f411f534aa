"""Sources as people leave them: with archives, copies and lists of their own."""

import io
import zipfile

import pytest
from layouts import (
    CLASSES,
    TRAIN,
    VAL,
    below,
    by_class,
    class_folders,
    contents,
    flat,
    in_pack_order,
    jpeg,
    kaggle,
    labelled,
    lines,
    noise,
    official,
    shard,
    tar,
    write,
    zipped,
)
from PIL import Image
from support import make_spec

from largebatch import api
from largebatch.api import Cell, Table
from largebatch.data import images
from largebatch.data.decoded import decoded_path
from largebatch.data.prepare import prepare, prepare_decoded
from largebatch.data.sources.source import Hints, Observer
from largebatch.errors import UserError

RIGHT = [labelled(in_pack_order(split)) for split in (TRAIN, VAL)]
FLAT = below("train", by_class(TRAIN)) | below("val", flat(VAL))
ROWS = labelled(TRAIN)


def packed(folder, files, **lists):
    hints = {name: write(folder, {name: lines(rows)}) / name for name, rows in lists.items()}
    prepare(write(folder / "source", files), folder / "pack", Hints(**hints))
    return contents(folder / "pack")


@pytest.mark.parametrize("row", ['"{}","{}"', "{};{}", "{},,{}", "{} {}", "{}\t{}"])
def test_a_label_list_as_spreadsheets_and_r_save_it(row, tmp_path):
    rows = [row.format("image", "class"), *(row.format(name, synset) for name, synset, _ in VAL)]
    assert packed(tmp_path, FLAT, labels=rows) == RIGHT


def test_validation_images_that_were_sorted_by_copying_count_once(tmp_path):
    assert packed(tmp_path, FLAT | class_folders(), labels=[synset for _, synset, _ in VAL]) == RIGHT


def test_an_archive_beside_the_unpacked_data_is_not_opened(tmp_path):
    assert packed(tmp_path, kaggle() | {"localization_patched2019.tar.gz": b"far too large to read"}) == RIGHT


def test_empty_folders_beside_the_official_archives(tmp_path):
    for split in ("train", "val"):
        (tmp_path / "source" / split).mkdir(parents=True)
    assert packed(tmp_path, official()) == RIGHT


def test_a_zip_whose_utf8_names_are_not_flagged(tmp_path):
    archive = zipped(
        {f"{split}/{name}/a.jpg": jpeg(len(split)) for split in ("train", "val") for name in ("zoo", "XXcole")}
    )
    archive = archive.replace(b"XXcole", "école".encode())
    assert not any(member.flag_bits & 0x800 for member in zipfile.ZipFile(io.BytesIO(archive)).infolist())
    assert prepare(write(tmp_path, {"a.zip": archive}) / "a.zip", tmp_path / "pack").classes == ["zoo", "école"]


@pytest.mark.parametrize(
    ("files", "lists", "cause"),
    [
        (class_folders() | {"train/imagenet_train.tar": tar(by_class(TRAIN))}, {}, "imagenet_train.tar would become"),
        (FLAT, {"classes": CLASSES, "labels": ["Ours", *(synset for _, synset, _ in VAL)]}, "'Ours' is no synset"),
        (
            FLAT,
            {
                "classes": CLASSES,
                "labels": [f"{name},{synset.upper() if '1.' in name else synset}" for name, synset, _ in VAL],
            },
            "lack: N0",
        ),
        (
            FLAT,
            {"labels": [f"{row},{name},{synset}" for row, (name, synset, _) in enumerate(VAL)]},
            "several cells that could be the class",
        ),
        (below("train/data", by_class(TRAIN)) | below("val/data", by_class(VAL)), {}, "'data' would merge"),
        ({"train.parquet": shard(ROWS), "train_val.parquet": shard(ROWS)}, {}, "training or validation"),
        ({name: shard(ROWS) for name in ("train/0000.parquet", "train/0002.parquet", "val/0000.parquet")}, {}, "a gap"),
        (class_folders(), {"skip": [f"source/train/{each[1]}/{each[0]}" for each in TRAIN[::4]]}, "no training images"),
    ],
)
def test_what_would_give_wrong_labels_is_refused(files, lists, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        packed(tmp_path, files, **lists)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_tiff_is_not_rotated_either(orientation):
    pixels = noise(0, 10, 20, 3)
    Image.fromarray(pixels).save(file := io.BytesIO(), "TIFF", tiffinfo={274: orientation})
    assert (images.to_pixels(images.decode(file.getvalue())) == pixels).all()


def test_a_decoded_pack_serves_no_other_transform(tmp_path):
    packed(tmp_path, class_folders())
    prepare_decoded(tmp_path / "pack", Observer())
    table = Table("t", "t", [Cell("a", "b", make_spec(data="imagenet", batch=8))], "small")
    with pytest.raises(UserError, match="Name the original"):
        api.plan([table], api.Options(scale="small", data={"imagenet": decoded_path(tmp_path / "pack")}))
