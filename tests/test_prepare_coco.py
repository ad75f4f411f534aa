"""Data sets in COCO's format: every layout gives one pack, and its objects are those that pycocotools reads."""

import json
import shutil
import sys

import numpy as np
import pytest
from coco_support import runs_of
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO

from largebatch.data import cocotools, draws
from largebatch.data.canvases import Order
from largebatch.data.header import objects_path, read_header
from largebatch.data.prepare import prepare, prepare_decoded
from largebatch.data.scenes import Scenes, grouped_by_shape
from largebatch.data.sources.coco_json import Category, _runs_in
from largebatch.data.sources.source import Hints, Observer
from largebatch.data.staging import stage
from largebatch.errors import UserError

TRAIN, VAL = "annotations/instances_train2017.json", "annotations/instances_val2017.json"


@pytest.fixture
def source(coco_folder, tmp_path):
    return shutil.copytree(coco_folder, tmp_path / "source")


def edit(path, change):
    whole = json.loads(path.read_text())
    change(whole)
    path.write_text(json.dumps(whole))


def edit_all(source, section, change):
    for name in (TRAIN, VAL):
        edit(source / name, lambda whole: [change(each) for each in whole[section]])


def check_against_pycocotools(folder, pack):
    """The targets as torchvision's reference makes them."""
    coco, scenes = COCO(folder / TRAIN), Scenes(pack, "train", None)
    ids = [id for id in sorted(coco.imgs) if any(min(each["bbox"][2:]) > 1 for each in coco.imgToAnns[id])]
    assert len(scenes) == len(ids) < len(coco.imgs)
    for index, id in enumerate(ids):
        info, wanted = coco.imgs[id], []
        for each in coco.imgToAnns[id]:
            left, top, width, height = each["bbox"]
            box = [max(left, 0), max(top, 0), min(left + width, info["width"]), min(top + height, info["height"])]
            if not each["iscrowd"] and box[2] > box[0] and box[3] > box[1]:
                wanted.append((box, sorted(coco.cats).index(each["category_id"]) + 1, coco.annToMask(each)))
        (scene,) = scenes[Order(np.array([index]), epoch=0)]
        boxes, labels, masks = zip(*wanted, strict=True)
        np.testing.assert_allclose(scene["boxes"], boxes)
        assert scene["labels"].tolist() == list(labels)
        assert np.array_equal(scene["masks"].transpose(0, 2, 1), masks)
        assert np.array_equal(scene["pixels"].squeeze(), Image.open(folder / "train2017" / info["file_name"]))


def test_targets_are_the_references(coco_folder, coco_pack):
    check_against_pycocotools(coco_folder, coco_pack)
    header = read_header(coco_pack)
    assert (header.counts, header.objects.category_ids) == ({"train": 20, "val": 17}, [3, 7, 12, 90])


def test_real_targets_are_the_references(real_data, tmp_path):
    prepare(real_data / "tiny-coco", tmp_path / "pack")
    check_against_pycocotools(real_data / "tiny-coco", tmp_path / "pack")


def test_a_flip_moves_pixels_boxes_and_masks_together(coco_pack):
    order = Order(np.arange(20), 0, 3, range(20))
    plain, mixed = (Scenes(coco_pack, "train", None, flips)[order] for flips in (False, True))
    flipped = [(a, b) for a, b in zip(plain, mixed, strict=True) if not np.array_equal(a["pixels"], b["pixels"])]
    assert 4 < len(flipped) < 16
    for before, after in flipped:
        width = before["pixels"].shape[1]
        assert np.array_equal(after["pixels"], before["pixels"][:, ::-1])
        assert np.array_equal(after["masks"], before["masks"][:, ::-1])
        assert after["boxes"].tolist() == [[width - c, b, width - a, d] for a, b, c, d in before["boxes"]]


@given(st.lists(st.booleans(), min_size=1, max_size=60), st.integers(1, 5), st.integers(0, 99))
def test_groups_hold_one_orientation_and_every_image_comes_once(upright, group, seed):
    upright = np.array(upright)
    order = grouped_by_shape(draws.shuffle(seed, 0, len(upright)), upright, group)
    assert sorted(order) == list(range(len(upright)))
    pure = upright.sum() // group + (~upright).sum() // group
    assert all(len(set(upright[order[at * group : (at + 1) * group]])) == 1 for at in range(pure))


@given(st.integers(0, 999), st.integers(1, 200), st.integers(1, 200), st.floats(0, 1))
def test_compressed_runs_are_read_as_pycocotools_writes_them(seed, height, width, density):
    mask = (np.random.default_rng(seed).random((height, width)) < density**6).astype(np.uint8)
    assert _runs_in(cocotools.encode(mask).decode()) == runs_of(mask)


def as_downloaded(source):
    (source / "annotations" / "captions_train2017.json").write_text('{"images": [], "annotations": []}')
    shutil.copy(source / VAL, source / "annotations" / "person_keypoints_val2017.json")
    for folder, name in (("train2017",) * 2, ("val2017",) * 2, ("annotations", "annotations_trainval2017")):
        shutil.make_archive(source / name, "zip", source, folder)
        shutil.rmtree(source / folder)


def zips_beside_their_folders(source):
    shutil.make_archive(source / "annotations_trainval2017", "zip", source, "annotations")
    (source / "test2017.zip").write_text("a download that stopped")


def in_one_zip(source):
    shutil.make_archive(source.parent / "download", "zip", source.parent, "source")
    shutil.rmtree(source)
    source.mkdir()
    shutil.move(source.parent / "download.zip", source)


def with_an_images_folder(source):
    (source / "images").mkdir()
    for split in ("train2017", "val2017"):
        shutil.move(source / split, source / "images")


def a_file_in_each_split(source):
    """Both splits also use the same names for their images."""
    for name, old, new in ((TRAIN, "train2017", "train"), (VAL, "val2017", "valid")):
        edit(source / name, lambda whole: [each.update(file_name=each["file_name"][1:]) for each in whole["images"]])
        for path in list((source / old).iterdir()):
            path.rename(path.with_name(path.name[1:]))
        (source / name).rename((source / old).rename(source / new) / "_annotations.coco.json")


def as_2014(source, with_35k=True):
    """Five training images move to val2014, of which minival is the rest."""
    train, val = (json.loads((source / name).read_text()) for name in (TRAIN, VAL))
    moved = {each["id"] for each in train["images"][:5]}
    for split in ("train", "val"):
        (source / f"{split}2017").rename(source / f"{split}2014")
        (source / "annotations" / f"instances_{split}2017.json").unlink()
    for id in moved:
        shutil.move(source / "train2014" / f"{id}.png", source / "val2014")
    rest, extra = (
        train
        | {
            "images": [each for each in train["images"] if (each["id"] in moved) == side],
            "annotations": [each for each in train["annotations"] if (each["image_id"] in moved) == side],
        }
        for side in (False, True)
    )
    whole_val = val | {name: val[name] + extra[name] for name in ("images", "annotations")}
    files = {"train": rest, "val": whole_val, "minival": val} | ({"valminusminival": extra} if with_35k else {})
    for name, contents in files.items():
        (source / "annotations" / f"instances_{name}2014.json").write_text(json.dumps(contents))


def as_2014_with_only_minival(source):
    as_2014(source, with_35k=False)


def saved_on_windows(source):
    edit_all(source, "images", lambda image: image.update(file_name=f"C:\\Users\\me\\{image['file_name']}"))
    for name, encoding in ((TRAIN, "utf-8-sig"), (VAL, "utf-16")):
        (source / name).write_text(json.dumps(json.loads((source / name).read_text()), indent=2), encoding)


def written_loosely(source):
    def loosen(each):
        each.update(image_id=str(each["image_id"]), category_id=float(each["category_id"]), id=0)
        if not each["iscrowd"]:
            del each["iscrowd"]
        if isinstance(each["segmentation"], list):
            each["segmentation"] = each["segmentation"][0]

    edit_all(source, "annotations", loosen)


def among_many_other_folders(source):
    for number in range(20):
        (source / f"other{number}").mkdir()


def test_ids_that_only_look_like_numbers_stay_apart():
    ids = [Category(id=given, name="").id for given in ("1_12", "11_2", "007", "7", 7.0)]
    assert ids == ["1_12", "11_2", "007", 7, 7]


def test_labels_of_whole_images_in_this_format_leave_class_folders_as_they_are(photo_folder, photo_pack, tmp_path):
    shutil.copytree(photo_folder, tmp_path / "photos")
    for split in ("train", "val"):
        (tmp_path / "photos" / f"{split}.json").write_text('{"images": [], "annotations": [{"category_id": 1}]}')
    prepare(tmp_path / "photos", tmp_path / "pack")
    assert read_header(tmp_path / "pack").fingerprint == read_header(photo_pack).fingerprint


@pytest.mark.parametrize(
    "rearrange",
    [
        *(as_downloaded, zips_beside_their_folders, in_one_zip, with_an_images_folder, a_file_in_each_split),
        *(as_2014, as_2014_with_only_minival, saved_on_windows, written_loosely, among_many_other_folders),
    ],
)
def test_every_layout_gives_the_same_pack(source, coco_pack, tmp_path, rearrange):
    rearrange(source)
    assert prepare(source, tmp_path / "pack").fingerprint == read_header(coco_pack).fingerprint


def test_files_of_any_name_can_be_given(source, coco_pack, tmp_path):
    first, second = (source / TRAIN).rename(source / "a.json"), (source / VAL).rename(source / "b.json")
    with pytest.raises(UserError, match=r"could be meant: source/a.json, source/b.json.*--labels"):
        prepare(source, tmp_path / "pack")
    for number, hints in enumerate([Hints(val=second), Hints(val=second, labels=first)]):
        assert prepare(source, tmp_path / f"{number}", hints).fingerprint == read_header(coco_pack).fingerprint


def test_the_fingerprint_covers_the_objects(source, coco_pack, tmp_path):
    prepare(source, tmp_path / "before")
    edit(source / VAL, lambda whole: whole["annotations"][0].update(bbox=[1, 2, 30, 30]))
    assert prepare(source, tmp_path / "after").fingerprint != read_header(coco_pack).fingerprint
    with pytest.raises(UserError, match="before they changed"):
        prepare(source, tmp_path / "before")


def test_what_an_object_lacks_comes_from_what_it_has(source, tmp_path):
    def replace(whole):
        square = {"image_id": 2000, "category_id": 3}
        whole["annotations"] = [
            square | {"bbox": [4, 6, 10, 20], "segmentation": []},
            square | {"segmentation": [[4, 6, 14, 6, 14, 26, 4, 26]]},
        ]

    edit(source / VAL, replace)
    notes = []
    prepare(source, tmp_path / "pack", observer=Observer(note=notes.append))
    from_box, from_mask = Scenes(tmp_path / "pack", "val", None).annotated(0)["objects"]
    assert from_box == from_mask and from_box["area"] == 200
    assert any("1 objects have no mask" in note for note in notes)


def test_classes_can_be_chosen(source, tmp_path):
    (tmp_path / "classes.txt").write_text("kind 90\nkind 7\n")
    header = prepare(source, tmp_path / "pack", Hints(classes=tmp_path / "classes.txt"))
    scenes, coco = Scenes(tmp_path / "pack", "val", None), COCO(source / VAL)
    labels = [each["label"] for index in range(17) for each in scenes.annotated(index)["objects"]]
    assert header.classes == ["kind 7", "kind 90"]
    assert np.bincount(labels).tolist() == [len(coco.getAnnIds(catIds=id)) for id in (7, 90)]


def first(section, **changes):
    return lambda whole: whole[section][0].update(changes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda whole: whole.pop("categories"), 'no list of "categories"'),
        (lambda whole: whole["images"][0].pop("height"), r"image \d+: height: this field is required"),
        (lambda whole: whole["images"].append(whole["images"][0]), "image ids more than once"),
        (lambda whole: whole["annotations"].append(7), "should be an object"),
        (lambda whole: whole["annotations"].clear(), "no training image has a box"),
        (first("annotations", image_id=5), "image_id it does not list: 5"),
        (first("annotations", category_id=5), "category_id it does not list: 5"),
        (first("annotations", bbox=[1, 2, 3]), "annotation 1: bbox"),
        (first("annotations", bbox=[1, 2, 3, float("nan")]), "annotation 1: bbox.3: should be a finite"),
        (first("annotations", bbox=[], segmentation=[]), "neither a bbox nor a segmentation"),
        (first("annotations", segmentation=[[0, 0, 1e12, 0, 5, 5]]), "in or near the image"),
        (first("annotations", segmentation={"size": [9, 9], "counts": [81]}), r"has size \[9, 9\]"),
        (first("categories", name="cat"), "Export both splits with one list"),
    ],
)
def test_bad_annotations_are_refused_by_name(source, tmp_path, change, message):
    edit(source / TRAIN, change)
    with pytest.raises(UserError, match=message):
        prepare(source, tmp_path / "pack")
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize("counts", [[5, 5], "55", "o" * 50])
def test_runs_that_do_not_fill_the_image_are_refused(source, tmp_path, counts):
    edit(source / TRAIN, first("annotations", image_id=1007, segmentation={"size": [64, 80], "counts": counts}))
    with pytest.raises(UserError, match="image 1007: the runs of a mask do not add up"):
        prepare(source, tmp_path / "pack")


def test_a_file_that_was_cut_short_is_named(source, tmp_path):
    (source / VAL).write_text((source / VAL).read_text()[:-40])
    with pytest.raises(UserError, match=r"instances_val2017\.json is not valid JSON"):
        prepare(source, tmp_path / "pack")


def test_missing_and_turned_images_are_named_and_can_be_skipped(source, tmp_path):
    (source / "train2017" / "1007.png").unlink()
    Image.new("RGB", (64, 80)).save(source / "val2017" / "2007.png")
    listing, hints = tmp_path / "skip.txt", Hints()
    for message in ("1 of the annotated images are missing", "it is 64x80, its annotations are for 80x64, and EXIF"):
        with pytest.raises(UserError, match=message) as refusal:
            prepare(source, tmp_path / "pack", hints)
        with listing.open("a") as file:
            print(str(refusal.value).partition("\n")[2], file=file)
        hints = Hints(skip=listing)
    assert prepare(source, tmp_path / "pack", hints).counts == {"train": 19, "val": 16}
    assert Scenes(tmp_path / "pack", "val", None).annotated(1)["id"] == "2014"


def test_without_pycocotools_the_message_says_what_to_install(source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools.mask", None)
    with pytest.raises(UserError, match="pip install pycocotools"):
        prepare(source, tmp_path / "pack")


def test_the_objects_belong_to_the_pack(coco_pack, tmp_path):
    copy = stage(coco_pack, tmp_path, lambda: None)
    assert copy != coco_pack and Scenes(copy, "val", 3).annotated(2) == Scenes(coco_pack, "val", None).annotated(11)
    with pytest.raises(UserError, match="drop --decoded"):
        prepare_decoded(copy)
    objects_path(copy, "val").write_bytes(b"cut")
    with pytest.raises(UserError, match=r"val-objects\.arrow should hold"):
        read_header(copy)
