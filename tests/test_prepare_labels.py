"""`prepare` never guesses a label, and keeps validation apart from training."""

import json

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
    hugging_face,
    in_pack_order,
    jpeg,
    labelled,
    lines,
    official,
    shard,
    tar,
    write,
)
from support import make_spec, run_file

from largebatch import api
from largebatch.data.prepare import prepare, prepare_decoded
from largebatch.data.sources.source import Hints, Observer
from largebatch.errors import UserError
from largebatch.measure.evaluate import Subject, evaluate
from largebatch.models.build import Form, build_model

EXPECTED_VAL = labelled(in_pack_order(VAL))


def rows(form, images=VAL):
    """`other` is a class that is not the image's."""
    return [
        form.format(image=name, label=synset, other=CLASSES[CLASSES.index(synset) - 1]) for name, synset, _ in images
    ]


def prepared_with(text, folder):
    source = write(folder / "source", class_folders(val=[]) | below("val", flat(VAL)) | {"list.csv": lines(text)})
    prepare(source, folder / "pack", Hints(labels=source / "list.csv"))
    return contents(folder / "pack")[1]


LISTS = {
    "class first": ["Label,File Name", *rows("{label},{image}")],
    "class first, and no header": rows("{label},{image}"),
    "a column between": ["image,guess,class", *rows("{image},{other},{label}")],
    "an index": [",id,path,label", *rows("0,1,val\\{image},{label}")],
    "an empty cell before": ["note\timage\tclass\tguess", *rows("\t{image}\t{label}\t{other}")],
    "a title": ["Labels, second pass", "", "class;image", *rows("{label};{image}"), ";", "8 images;"],
    "a title and no header": ["Our labels", *rows("{image},{label}")],
    "sep": ["sep=;", "image;class;a,b", *rows("{image};{label};1,5")],
    "an unknown header": ["Bild,Klasse", *rows("{image},{label}")],
    "boxes": rows("{image}\t{label}\t0\t2\t9\t9"),
    "both splits": [*rows("train/{image},{other}"), *rows("val/{image},{label}")],
    "a header over one column": ["synset", *rows("{label}"), ""],
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_gives_the_right_labels(form, tmp_path):
    assert prepared_with(LISTS[form], tmp_path) == EXPECTED_VAL


UNCLEAR_LISTS = {
    "has no label for them": [
        "image,class,guess",
        *rows("{image},,{other}", VAL[:1]),
        *rows("{image},{label},", VAL[1:]),
    ],
    "line 1 has several cells": rows("{image},,{other}"),
    "class is in 'label' or 'category'": ["image,label,category", *rows("{image},{other},{label}")],
    "class is in 'image' or 'a' or 'b'": ["image,a,b", *rows("{image},{other},{label}")],
    "line 2 has 2 cells": ["image class guess", *rows("{image}  {other}")],
    "line 3 is empty": [*rows("{label}", VAL[:2]), "", *rows("{label}", VAL[3:]), CLASSES[0]],
}


@pytest.mark.parametrize("cause", UNCLEAR_LISTS)
def test_an_unclear_list_is_refused(cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        prepared_with(UNCLEAR_LISTS[cause], tmp_path)


def samples(seed, label_of=None):
    """Four images, each with a label file if `label_of` is given."""
    images = {f"{seed}{number}.jpg": jpeg(10 * seed + number) for number in range(4)}
    sidecars = {
        f"{seed}{number}.json": json.dumps({"label": label_of(number)}).encode() for number in range(4) if label_of
    }
    return images | sidecars


def in_folders(names, label_of=None):
    files = {}
    for seed, folder in enumerate(f"{split}/{name}" for split in ("train", "val") for name in names):
        inside = samples(seed, label_of)
        files |= {folder: tar(inside)} if folder.endswith(".tar") else below(folder, inside)
    return files


NO_CLASSES = {
    "mixed labels": (in_folders(["a.tar", "b.tar"], lambda number: number % 2), "a is a shard"),
    "one label in two folders": (in_folders(["00000", "00001"], lambda number: 3), "00001 is a shard"),
    "numbered archives": (in_folders(["pets-000.tar", "pets-001.tar"]), "named like shards"),
    "parts": (in_folders(["part_1", "part_2"]), "named like shards"),
    "nested": (in_folders(["pets/cat", "pets/dog", "wild/fox"]), "'pets' would merge"),
    "partly nested": (in_folders(["cat", "cat/lynx", "dog"]), "'cat' would merge"),
    "one folder": (in_folders(["pictures"]), "names no class"),
    "an empty label": (
        {"train.parquet": shard([("a", jpeg(1)), ("", jpeg(2))], None), "test.parquet": shard([("a", jpeg(3))], None)},
        "row 1 has the label ''",
    ),
}


@pytest.mark.parametrize("case", NO_CLASSES)
def test_what_is_no_class_does_not_become_one(case, tmp_path):
    files, cause = NO_CLASSES[case]
    with pytest.raises(UserError, match=cause):
        prepare(write(tmp_path / "source", files), tmp_path / "pack")


@pytest.mark.parametrize(
    ("folders", "hints", "classes"),
    [
        (["cat/images", "dog/images"], Hints(), ["cat", "dog"]),
        (["00000", "00001"], Hints(), ["00000", "00001"]),
        (["0.tar", "1.tar"], Hints(as_is=True), ["0", "1"]),
        (["cat/2020", "cat/2021", "dog"], Hints(as_is=True), ["cat", "dog"]),
    ],
)
def test_classes_that_only_resemble_those_are_packed(folders, hints, classes, tmp_path):
    assert prepare(write(tmp_path / "source", in_folders(folders)), tmp_path / "pack", hints).classes == classes


def test_a_few_shared_images_are_counted_and_a_majority_is_refused(tmp_path):
    copies, notes = [(f"copy-{name}", synset, data) for name, synset, data in TRAIN], []
    few = write(tmp_path / "few", class_folders(val=VAL + copies[:2]))
    prepare(few, tmp_path / "pack", observer=Observer(note=notes.append))
    assert "2 of the 10 validation images are also training images" in notes
    most = write(tmp_path / "most", class_folders(val=VAL + copies[:9]))
    for _ in range(2):  # the second call resumes
        with pytest.raises(UserError, match="9 of the 17 validation images"):
            prepare(most, tmp_path / "refused")
    assert not (tmp_path / "refused" / "pack.json").exists()


@pytest.mark.parametrize("layout", [class_folders(), official(), hugging_face()])
def test_a_validation_split_alone_is_packed(layout, tmp_path):
    files = {name: data for name, data in layout.items() if "train" not in name}
    header = prepare(write(tmp_path / "source", files), tmp_path / "pack")
    assert header.classes == CLASSES and contents(tmp_path / "pack") == [[], EXPECTED_VAL]


def test_such_a_pack_scores_as_the_whole_one_and_does_not_train(tmp_path):
    whole, alone = tmp_path / "whole", tmp_path / "alone"
    prepare(write(tmp_path / "source", class_folders()), whole)
    prepare(write(tmp_path / "val", by_class(VAL)), alone)
    assert prepare_decoded(alone).counts == {"train": 0, "val": len(VAL)}
    spec = make_spec()
    weights = build_model(spec, len(CLASSES), Form(3)).network.state_dict()
    assert evaluate(Subject(spec, weights, alone, None)).loss == evaluate(Subject(spec, weights, whole, None)).loss
    with pytest.raises(UserError, match="only validation images"):
        evaluate(Subject(spec, weights, alone, None), "train")
    with pytest.raises(UserError, match="only validation images"):
        api.plan([run_file(tmp_path / "run.toml", alone)], api.Options(results=tmp_path))


IMAGE = jpeg(0)
GUESSES = {
    "numbered 1 to 1000": {f"val/{number}/ILSVRC2012_val_{number:08d}.JPEG": IMAGE for number in range(1, 1001)},
    "named like shards": {
        f"{split}/0000{shard}/{number}{suffix}": content
        for split in ("train", "val")
        for shard in range(2)
        for number, word in enumerate([b"cat", b"a dog"])
        for suffix, content in ((".jpg", IMAGE), (".txt", word))
    },
    "class NA, which usually means": {
        **{f"val/{name}.jpg": IMAGE for name in "abc"},
        "val_annotations.txt": lines(["a.jpg,cat", "b.jpg,NA", "c.jpg,dog"]),
    },
}


@pytest.mark.parametrize("cause", GUESSES)
def test_numbers_and_markers_that_may_be_no_classes_are_refused(cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        prepare(write(tmp_path / "source", GUESSES[cause]), tmp_path / "pack")
