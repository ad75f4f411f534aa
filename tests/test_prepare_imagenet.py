"""Class folders, ImageNet's archives, Kaggle's layout and parquet: the right labels, or a refusal."""

import os
import tarfile
import unicodedata

import pytest
from layouts import (
    CLASSES,
    DEVKIT_NUMBERS,
    SYNSETS,
    TRAIN,
    VAL,
    below,
    by_class,
    class_folders,
    class_tars,
    contents,
    devkit,
    devkit_files,
    flat,
    hugging_face,
    in_pack_order,
    jpeg,
    kaggle,
    labelled,
    lines,
    official,
    shard,
    tar,
    write,
    zipped,
)

from largebatch.data.prepare import prepare
from largebatch.data.sources import read_source, tree
from largebatch.data.sources.known import check_counts
from largebatch.data.sources.source import Hints, Observer, Source
from largebatch.errors import UserError

EXPECTED = [labelled(in_pack_order(TRAIN)), labelled(in_pack_order(VAL))]
SORTED_TRAIN, FLAT_VAL = below("train", by_class(TRAIN)), below("val", flat(VAL))
NUMBERED_VAL = below("val", by_class(VAL, DEVKIT_NUMBERS.get))
PLAINLY_NAMED = [(name.partition("_")[2], synset, data) for name, synset, data in TRAIN]
STRAYS = [".DS_Store", "._x.JPEG", "Thumbs.db", ".ipynb_checkpoints/x.JPEG", "README", "README.md", "__MACOSX/x.JPEG"]
STRAY_FILES = {
    f"{folder}{name}": b"no image" for name in STRAYS for folder in ("", "train/", "val/", f"train/{SYNSETS[0]}/")
}


def without(files, ending):
    return {name: data for name, data in files.items() if not name.endswith(ending)}


def changed(files, name, change):
    return files | {name: change(files[name])}


LAYOUTS = {
    "class folders": class_folders(),
    "test for val": SORTED_TRAIN | below("test", by_class(VAL)),
    "strays": class_folders() | STRAY_FILES,
    "a compressed tar": {"all.tgz": tar(below("./imagenette", class_folders() | STRAY_FILES), "w:gz")},
    "a tar a split": {"train.tar": tar(SORTED_TRAIN), "val.tar": tar(by_class(VAL))},
    "official archives": official(),
    "official archives, also unpacked": official() | class_folders() | devkit_files(),
    "archives moved into their folders": {
        "train/ILSVRC2012_img_train.tar": official()["ILSVRC2012_img_train.tar"],
        "val/ILSVRC2012_img_val.tar": official()["ILSVRC2012_img_val.tar"],
    }
    | devkit(),
    "class archives": below("train", class_tars()) | FLAT_VAL | devkit_files(),
    "flat val": SORTED_TRAIN | FLAT_VAL | devkit(),
    "half-sorted val": class_folders(val=VAL[4:]) | below("val", flat(VAL[:4])) | devkit(),
    "synsets in val's names": SORTED_TRAIN | {f"val/{name[:-5]}_{synset}.JPEG": data for name, synset, data in VAL},
    "val by devkit number": SORTED_TRAIN | NUMBERED_VAL | devkit(),
    "both by devkit number": below("train", by_class(PLAINLY_NAMED, DEVKIT_NUMBERS.get)) | NUMBERED_VAL | devkit(),
    "by number, with official names": below("train", by_class(TRAIN, DEVKIT_NUMBERS.get)) | NUMBERED_VAL,
    "kaggle": kaggle(),
    "kaggle, zipped": {"imagenet-object-localization-challenge.zip": zipped(kaggle())},
    "hugging face": hugging_face(),
    "parquet in split folders": {"train/0.parquet": shard(EXPECTED[0]), "test/0.parquet": shard(EXPECTED[1])},
    "parquet with text labels": {
        f"{split}.parquet": shard([(synset, data) for _, synset, data in in_pack_order(images)], None)
        for split, images in (("train", TRAIN), ("test", VAL))
    },
}


@pytest.fixture(scope="module")
def fingerprint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return prepare(write(folder / "source", class_folders()), folder / "pack").fingerprint


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_pack(layout, tmp_path, fingerprint):
    header = prepare(write(tmp_path / "source", LAYOUTS[layout]), tmp_path / "pack")
    assert contents(tmp_path / "pack") == EXPECTED
    assert (header.classes, header.fingerprint) == (CLASSES, fingerprint)


TRAIN_TAR, VAL_TAR, SHARD = "ILSVRC2012_img_train.tar", "ILSVRC2012_img_val.tar", "data/train-00001-of-00002.parquet"
REFUSALS = {
    "found no data set": by_class(TRAIN),
    "several data sets": below("a", class_folders()) | below("b", official()),
    "has no validation images": without(official(), VAL_TAR),
    "no labels were found": without(official(), ".tar.gz"),
    "LOC_val_solution.csv has no label": kaggle() | {"ILSVRC/Data/CLS-LOC/val/extra.JPEG": jpeg(1)},
    "in no class folder, so it has no label": class_folders() | {"train/loose.jpg": jpeg(1)},
    f"training images lack: {SYNSETS[1]}": class_folders([image for image in TRAIN if image[1] != SYNSETS[1]]),
    "no training images: n09999999": class_folders() | {"train/n09999999/.DS_Store": b""},
    "lack: 1, 2, 3, 4. ImageNet's devkit": SORTED_TRAIN | NUMBERED_VAL,
    "is filed under": SORTED_TRAIN | below("val", by_class(VAL, lambda of: CLASSES[DEVKIT_NUMBERS[of] - 1])) | devkit(),
    "img_train.tar as a tar archive": changed(official(), TRAIN_TAR, lambda data: data[:15_000]),
    "img_val.tar as a tar archive": changed(official(), VAL_TAR, lambda data: data[: data.index(b"ILSVRC", 1000)]),
    "lacks the devkit's data/meta.mat": SORTED_TRAIN | FLAT_VAL | without(devkit_files(), "meta.mat"),
    "are missing: 00001": without(hugging_face(), SHARD),
    "more than one download": hugging_face() | {"data/train-00000-of-00001.parquet": shard(EXPECTED[0])},
    "as parquet": changed(hugging_face(), SHARD, lambda data: data[:-20]),
    "name different classes": hugging_face() | {SHARD: shard(EXPECTED[0], CLASSES[::-1])},
    "one column of images": hugging_face() | {SHARD: shard(EXPECTED[0], label="score")},
    "has the label -1": without(hugging_face(), "validation-00000-of-00001.parquet"),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_a_refusal_names_its_cause(cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        prepare(write(tmp_path / "source", REFUSALS[cause]), tmp_path / "pack")
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize(
    "rows",
    [
        [synset for _, synset, _ in VAL],
        [f"val/{name} {synset}" for name, synset, _ in VAL],
        ["file,class", *(f"{name}, {synset}\r" for name, synset, _ in VAL[::-1])],
    ],
)
def test_a_list_labels_a_flat_folder_that_lacks_an_image(rows, tmp_path):
    source = write(tmp_path / "source", SORTED_TRAIN | below("val", flat(VAL[1:])) | {"list.txt": lines(rows)})
    prepare(source, tmp_path / "pack", Hints(labels=source / "list.txt"))
    assert contents(tmp_path / "pack")[1] == labelled(in_pack_order(VAL[1:]))


def test_links_capitals_and_accents_change_nothing(tmp_path, fingerprint):
    names = dict(zip(CLASSES, ["abeille", "zèbre", "étoile", "猫"], strict=True))
    files = below("train", by_class(TRAIN, lambda of: unicodedata.normalize("NFD", names[of])))
    files |= below("val", by_class([(f"é{name}".replace("JPEG", "JpG"), *rest) for name, *rest in VAL], names.get))
    real, source = write(tmp_path / "real", files), tmp_path / "source"
    (source / "train").mkdir(parents=True)
    (source / "val").symlink_to(real / "val")
    for path in real.glob("train/*/*"):
        link = source / path.relative_to(real).with_name(path.name + os.fsdecode(b"\xff.JPG"))
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(path)
    header = prepare(source, tmp_path / "pack")
    assert (header.classes, header.fingerprint) == (list(names.values()), fingerprint)
    (link.parent / "loop").symlink_to(source / "train")
    with pytest.raises(UserError, match="link to a folder that contains it"):
        prepare(source, tmp_path / "other")


def test_a_class_may_be_called_train(tmp_path):
    write(tmp_path, {f"{split}/{name}/1.jpg": b"" for split in ("train", "test") for name in ("bus", "train")})
    for source, hints in ((tmp_path, Hints()), (tmp_path / "train", Hints(tmp_path / "test"))):
        assert read_source(source, hints, Observer()).classes == ["bus", "train"]


def test_links_inside_a_tar_are_followed(tmp_path):
    source = write(tmp_path / "source", {"train/a/1.jpg": jpeg(1), "train/b/1.jpg": jpeg(2), "val/a/1.jpg": jpeg(3)})
    (source / "train/a/2.jpg").hardlink_to(source / "train/a/1.jpg")
    (source / "train/b/2.jpg").symlink_to("1.jpg")
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(source, "all")
    prepare(tmp_path / "all.tar", tmp_path / "pack")
    assert contents(tmp_path / "pack")[0] == [(0, jpeg(1)), (0, jpeg(1)), (1, jpeg(2)), (1, jpeg(2))]


def test_a_large_compressed_tar_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tree, "MAX_COMPRESSED_TAR_BYTES", 2000)
    with pytest.raises(UserError, match="Unpack it"):
        prepare(write(tmp_path / "source", LAYOUTS["a compressed tar"]), tmp_path / "pack")


def test_numbered_classes_sort_as_numbers_and_a_thousand_need_the_devkit(tmp_path):
    source = write(tmp_path, {f"train/{number}/a.jpg": b"" for number in range(1, 1001)} | {"val/10/a.jpg": b""})
    with pytest.raises(UserError, match="numbered 1 to 1000"):
        read_source(source, Hints(), Observer())
    listing = read_source(source, Hints(as_is=True), Observer())
    assert listing.classes[:3] == ["1", "2", "3"] and listing.splits["val"][0][0] == 9


EXTRA = [(f"{synset}_1.JPEG", synset, jpeg(50)) for synset in ("n00000001", "n02000000", "n09999999")]


@pytest.mark.parametrize("whole", [by_class(TRAIN + EXTRA), {"all.tar": tar(below("all", class_tars(TRAIN + EXTRA)))}])
@pytest.mark.parametrize("thousand", [official(), kaggle()])
def test_a_class_list_over_a_larger_folder_is_scored_on_the_usual_images(whole, thousand, tmp_path):
    listed = sorted([*SYNSETS, "n00000001", "n02000000"])
    write(tmp_path, below("whole", whole) | below("1k", thousand) | {"5k.txt": lines(f"{n} x" for n in listed[::-1])})
    source = next(tmp_path.glob("whole/all.tar"), tmp_path / "whole")
    header = prepare(source, tmp_path / "pack", Hints(tmp_path / "1k", classes=tmp_path / "5k.txt"))
    assert header.classes == listed
    for found, images in zip(contents(tmp_path / "pack"), (TRAIN + EXTRA[:2], VAL), strict=True):
        assert [(listed[label], data) for label, data in found] == [image[1:] for image in in_pack_order(images)]


def test_a_class_list_reports_what_it_leaves_out_and_refuses_what_is_absent(tmp_path):
    source = write(tmp_path, class_folders() | {"two.txt": lines(SYNSETS[:2]), "bad.txt": lines(["n07777777"])})
    notes = []
    listing = read_source(source, Hints(classes=source / "two.txt"), Observer(note=notes.append))
    assert len(listing.splits["val"]) == 4 and "left out 4 validation images" in notes[0]
    with pytest.raises(UserError, match="lacks 1 of the listed classes: n07777777"):
        read_source(source, Hints(classes=source / "bad.txt"), Observer())


@pytest.mark.parametrize(
    ("counts", "hints", "outcome"),
    [
        ((1_281_167, 50_000, 1000), Hints(), "the counts are those of imagenet"),
        ((1_281_166, 50_000, 1000), Hints(), None),
        ((1_281_167, 49_999, 1000), Hints(), None),
        ((999, 999, 999), Hints(), None),
        ((999, 999, 999), Hints(as_is=True), ""),
        ((9469, 3925, 10), Hints(), "not compared with published values"),
        ((5000, 49_950, 5000), Hints(classes="5k.txt"), None),
        ((5000, 50_000, 5000), Hints(classes="5k.txt"), "not compared with published values"),
    ],
)
def test_counts_near_the_published_ones_are_refused(counts, hints, outcome):
    one_each = [(label, None) for label in range(counts[2])]
    train, val = ((one_each * (count // counts[2] + 1))[:count] for count in counts[:2])
    source, notes = Source([f"n{label:08d}" for label in range(counts[2])], {"train": train, "val": val}), []
    if outcome is None:
        with pytest.raises(UserError, match=r"1,281,167 training images.*--as-is"):
            check_counts(source, hints, Observer())
    else:
        check_counts(source, hints, Observer(note=notes.append))
        assert outcome in "".join(notes) if outcome else not notes


def test_the_real_validation_labels_give_the_usual_numbers(real_data, tmp_path):
    meta = real_data / "imagenet-meta"
    train = {f"{synset}/a.JPEG": b"" for synset in (meta / "synsets.txt").read_text().split()}
    val = {f"ILSVRC2012_val_{number:08d}.JPEG": b"" for number in (1, 2, 3, 293)}
    source = write(tmp_path, {"train.tar": tar(train), "val.tar": tar(val)})
    listing = read_source(source, Hints(labels=meta / "val_labels_wnid.txt"), Observer())
    assert [label for label, _ in sorted(listing.splits["val"], key=lambda each: each[1].name)] == [65, 970, 230, 0]
