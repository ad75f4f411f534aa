"""Images in a folder or archive for each class. That covers ImageNet's official archives and Kaggle's layout."""

import re
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from largebatch.data.sources.class_checks import (
    check_not_missing_values,
    check_not_nested,
    check_not_shards,
    check_sidecars,
)
from largebatch.data.sources.known import SYNSET
from largebatch.data.sources.labels import Labels, find_labels, read_labels
from largebatch.data.sources.search import Trail, search
from largebatch.data.sources.source import SPLIT_NAMES, Hints, Observer, Source, some, threads
from largebatch.data.sources.tree import (
    NOTES,
    File,
    Folder,
    as_folder,
    base_name,
    file_at,
    is_archive,
    is_meant_as_image,
    node_at,
    text_lines,
)
from largebatch.errors import UserError

DEVKIT_NUMBERS = set(range(1, 1001))
NEEDS_DEVKIT = (
    "ImageNet's devkit numbers its classes in another order than the sorted one. Put "
    "ILSVRC2012_devkit_t12.tar.gz in SOURCE, or name it with --labels"
)

ByClass = dict[str, list[File]]


def matches(folder: Folder) -> bool:
    return _split_folder(folder, "train") is not None


def read(trail: Trail, hints: Hints, observer: Observer) -> Source:
    """The training classes, sorted, are the class map of both splits."""
    val_folder, *around_val = _find_val(trail, hints)
    labels = read_labels(node_at(hints.labels)) if hints.labels else find_labels([val_folder, *around_val, *trail])
    wanted = _class_list(hints)
    present = _training_folders(_find_train(trail[0], hints), wanted)
    train = _list_images({name: present[name] for name in wanted or present}, "listing train", observer)
    synsets = _synsets_of_numbers(train, labels, hints)
    if not hints.as_is:
        check_not_nested(train)
        if not (synsets or wanted):
            check_not_shards(present)
    val = _validation_images(val_folder, train.keys(), synsets, labels, observer)
    train = _renamed(train, synsets)
    strangers = val.keys() - train.keys()
    unlisted = {name for name in strangers if name in present or SYNSET.fullmatch(name)}
    if mistakes := strangers - unlisted if wanted and val.keys() & train.keys() else strangers:
        numbered = _are_numbers(mistakes) and all(map(SYNSET.fullmatch, train))
        raise UserError(
            f"{val_folder.name} has classes that the training images lack: {some(mistakes)}"
            + (f". {NEEDS_DEVKIT}. Caffe's numbered lists are not read." if numbered else "")
        )
    if strangers:
        observer.note(f"left out {sum(len(val[name]) for name in strangers):,} validation images of unlisted classes")
    return _labelled(train, {"train": train, "val": val})


def holds_validation(folder: Folder) -> bool:
    return _split_folder(folder, "val") is not None


def read_validation(trail: Trail, hints: Hints, observer: Observer) -> Source:
    """A source without training images, whose validation classes are then the class map."""
    folder = _unwrapped(_split_folder(trail[0], "val") or trail[0], "val")
    labels = read_labels(node_at(hints.labels)) if hints.labels else find_labels([folder, *trail])
    val = _validation_images(folder, (), labels.by_number, labels, observer)
    val = _renamed(val, _synsets_of_numbers(val, labels, hints))
    wanted = _class_list(hints)
    if wanted:
        val = {name: val.get(name, []) for name in wanted}
    if not hints.as_is:
        check_not_shards(_class_folders(folder))
        check_not_nested({} if _loose(folder) else val)
        check_not_missing_values(val.keys() - _class_folders(folder).keys(), labels.origin)
    return _labelled(val, {"train": {}, "val": val})


def _labelled(names: Collection[str], splits: dict[str, ByClass]) -> Source:
    classes = sorted(names, key=int if _are_numbers(names) else str)
    labelled = {
        split: [(label, file) for label, name in enumerate(classes) for file in images.get(name, ())]
        for split, images in splits.items()
    }
    return Source(classes, labelled)


def _split_folder(parent: Folder, split: str) -> Folder | None:
    by_name = {name.lower(): folder for name, folder in parent.folders.items()}
    found = [by_name[name] for name in SPLIT_NAMES[split] if name in by_name]
    # Empty folders are often made beside the archives that are meant to fill them.
    return next((folder for folder in found if is_archive(folder) or folder.children), next(iter(found), None))


def _unwrapped(folder: Folder, split: str) -> Folder:
    """train.tar may hold train/, and train/ nothing but the official archive."""
    inner = _split_folder(folder, split)
    return _unwrapped(inner, split) if inner and len(folder.folders) == 1 and not _loose(folder) else folder


def _loose(folder: Folder) -> list[File]:
    return [file for name, file in folder.files.items() if not is_archive(file) and not NOTES.fullmatch(name)]


def _class_folders(folder: Folder) -> dict[str, Folder]:
    """The official archives and the devkit are often left beside what came out of them."""
    return {name: inner for name, inner in folder.folders.items() if not name.lower().startswith("ilsvrc2012_")}


def _find_train(parent: Folder, hints: Hints) -> Folder:
    """With --val, the source may be the training folder itself, and "train" one of its classes."""
    folder = _split_folder(parent, "train")
    return folder if folder and (folder.folders or not hints.val) else parent


def _find_val(trail: Trail, hints: Hints) -> Trail:
    if hints.val:
        named = as_folder(node_at(hints.val))
        trail = search(named, lambda folder: _split_folder(folder, "val")) or [named]
    folder = _split_folder(trail[0], "val")
    if not folder and not hints.val:
        raise UserError(
            f"{trail[0].name} has no validation images: no val/, test/ or ILSVRC2012_img_val.tar. If they are "
            "elsewhere, name them with --val."
        )
    return [_unwrapped(folder, "val"), *trail] if folder else trail


def _class_list(hints: Hints) -> set[str] | None:
    if not hints.classes:
        return None
    if not (lines := text_lines(file_at(hints.classes))):
        raise UserError(f"{hints.classes} should be a file with one class on each line")
    return {synset[0] if (synset := SYNSET.match(line)) else line for line in lines}


def _training_folders(folder: Folder, wanted: set[str] | None) -> dict[str, Folder]:
    folder = _unwrapped(folder, "train")
    if is_archive(folder) and len(folder.folders) == 1 and not _loose(folder):
        (folder,) = folder.folders.values()  # the whole of ImageNet comes as an archive of one folder of classes
    if loose := _loose(folder):
        raise UserError(f"{loose[0].name} is in no class folder, so it has no label; or it is a broken link")
    classes = _class_folders(folder)
    if wanted and (missing := wanted - classes.keys()):
        raise UserError(f"{folder.name} lacks {len(missing):,} of the listed classes: {some(missing)}")
    if not wanted and (strays := _strays(classes)):
        raise UserError(f"{some(strays)} would become a class, and is unlike the others. Move it, or use --classes.")
    return classes


def _strays(classes: dict[str, Folder]) -> list[str]:
    """What is no synset among synsets, or an archive among plain folders. One more class shifts every label."""
    others = [folder for name, folder in classes.items() if not SYNSET.fullmatch(name)]
    if 2 * len(others) >= len(classes):
        others = [folder for folder in others if is_archive(folder)]
    return [folder.name for folder in others] if 2 * len(others) < len(classes) else []


def _list_images(classes: dict[str, Folder], stage: str, observer: Observer) -> ByClass:
    found: ByClass = {}
    with ThreadPoolExecutor(threads()) as pool:  # shared storage is slow to answer
        listings = pool.map(lambda folder: list(folder.all_files()), classes.values())
        for name, files in zip(classes, listings, strict=True):
            found[name] = files
            observer.progress(stage, len(found), len(classes))
    check_sidecars(found)
    return {name: list(filter(is_meant_as_image, files)) for name, files in found.items()}


def _are_numbers(names: Collection[str]) -> bool:
    return all(name.isascii() and name.isdigit() for name in names)


def _synsets_of_numbers(train: ByClass, labels: Labels, hints: Hints) -> dict[int, str]:
    """What numbered folders mean, if the images are ImageNet's."""
    if not _are_numbers(train):
        return labels.by_number if all(map(SYNSET.fullmatch, train)) else {}
    # The official names begin with the synset, which settles it whatever the numbering.
    prefixes = {int(name): {base_name(file).partition("_")[0] for file in files} for name, files in train.items()}
    if all(len(found) == 1 and SYNSET.fullmatch(min(found)) for found in prefixes.values()):
        return {number: min(found) for number, found in prefixes.items()}
    if prefixes.keys() <= labels.by_number.keys():
        return labels.by_number
    if prefixes.keys() == DEVKIT_NUMBERS and not hints.as_is:
        raise UserError(f"the classes are numbered 1 to 1000. {NEEDS_DEVKIT}; if this is not ImageNet, add --as-is.")
    return {}


def _renamed(images: ByClass, synsets: dict[int, str]) -> ByClass:
    if not _are_numbers(images):
        return images
    renamed: ByClass = {}
    for name, files in images.items():
        renamed.setdefault(synsets.get(int(name), name), []).extend(files)
    return renamed


def _validation_images(
    folder: Folder, classes: Collection[str], synsets: dict[int, str], labels: Labels, observer: Observer
) -> ByClass:
    inner, loose = _class_folders(folder), _loose(folder)
    if list(inner) == ["images"] and "images" not in classes:  # a flat folder, one level down
        inner, loose = {}, [*loose, *inner["images"].images()]
    found = _renamed(_list_images(inner, "listing val", observer), synsets)
    for name, files in found.items():
        for file in files:
            listed = labels.of(file)
            if listed and _contradicts(listed, name):
                raise UserError(f"{file.name} is filed under {name}, but {labels.origin} says that it is {listed}")
    if unlabelled := [file for file in loose if not _class_of(file, labels)]:
        cause = f"{labels.origin} has no label for them" if labels.origin else "no labels were found"
        for image, name in list(labels.by_image.items())[:1]:
            cause += f" (it begins with the image {image!r} of class {name!r})"
        raise UserError(
            f"{len(unlabelled):,} validation images, such as {unlabelled[0].name}, are in no class folder, and "
            f"{cause}. Sort them into val/<class>/, or name ImageNet's devkit, LOC_val_solution.csv or a list of "
            "`image,class` lines with --labels."
        )
    stems = Counter(PurePosixPath(file.name).stem for file in loose if labels.of(file))
    if repeated := [stem for stem, count in stems.items() if count > 1]:
        raise UserError(f"several validation images are called {some(repeated)}, and {labels.origin} has one label")
    filed = {(name, base_name(file)) for name, files in found.items() for file in files}
    for file in (file for file in loose if (_class_of(file, labels), base_name(file)) not in filed):  # not its copy
        found.setdefault(_class_of(file, labels), []).append(file)
    if loose and inner:  # half sorted
        return {name: sorted(files, key=base_name) for name, files in found.items()}
    return found


def _contradicts(listed: str, folder: str) -> bool:
    """A numbered folder may stand for a class that the list names."""
    if _are_numbers([folder]):
        return _are_numbers([listed]) and int(listed) != int(folder)
    return listed != folder


def _class_of(image: File, labels: Labels) -> str:
    """Hugging Face's copy of ImageNet ends each name with the synset."""
    in_name = re.search(rf"_({SYNSET.pattern})\.\w+$", image.name)
    return labels.of(image) or (in_name[1] if in_name else "")
