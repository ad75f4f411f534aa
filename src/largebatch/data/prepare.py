"""Turning `train/<class>/` and `val/<class>/` folders into a pack of the original bytes."""

import os
import shutil
import unicodedata
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from largebatch.data import images
from largebatch.data.header import SPLITS, Header, mean_image_path, split_path
from largebatch.data.pack import Entry, write_pack
from largebatch.errors import UserError
from largebatch.profile import usable_cores

MAX_FILE_BYTES = 1 << 30
# Files that sit beside images and are not meant as any. Every other file must decode.
STRAY_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "readme", "license", "licence", "icon\r"}
STRAY_SUFFIXES = {".txt", ".md", ".csv", ".json", ".xml", ".sh", ".py"}
IN_FLIGHT = 256


@dataclass(frozen=True)
class SourceFile:
    path: Path
    name: str
    label: int


def prepare(source: Path, pack: Path, progress: Callable[[int, int], None] = lambda done, total: None) -> Header:
    """Check that every image decodes, and write the pack. `progress` gets images done and in all."""
    classes, files = find_images(source)
    _check_destination(pack, [file for split in files.values() for file in split])
    total, unreadable = sum(map(len, files.values())), []

    def entries(split: str, done: int) -> Iterator[Entry]:
        with ThreadPoolExecutor(usable_cores()) as pool:
            for start in range(0, len(files[split]), IN_FLIGHT):
                chunk = files[split][start : start + IN_FLIGHT]
                for entry in pool.map(lambda file: _read(file, split), chunk):
                    if isinstance(entry, str):
                        unreadable.append(entry)
                    elif not unreadable:
                        yield entry
                progress(done + start + len(chunk), total)
        if unreadable and split == SPLITS[-1]:
            raise UserError(
                "\n  ".join([f"cannot read {len(unreadable)} of the files; mend or remove them:", *unreadable])
            )

    return write_pack(pack, classes, {"train": entries("train", 0), "val": entries("val", len(files["train"]))})


def find_images(source: Path) -> tuple[list[str], dict[str, list[SourceFile]]]:
    """The sorted names of the training folders are the class map of both splits."""
    folders = {split: _class_folders(source, split) for split in SPLITS}
    classes = list(folders["train"])
    if strangers := sorted(set(folders["val"]) - set(classes)):
        raise UserError(f"{source / 'val'} has classes that train lacks: {', '.join(strangers[:10])}")
    files: dict[str, list[SourceFile]] = {split: [] for split in SPLITS}
    for label, name in enumerate(classes):
        for split in SPLITS:
            paths = list(_files_below(folders[split][name])) if name in folders[split] else []
            if not paths and split == "train":
                raise UserError(f"{folders[split][name]} holds no images")
            files[split] += [SourceFile(path, _printable(path.relative_to(source)), label) for path in paths]
    if not files["val"]:
        raise UserError(f"{source / 'val'} holds no images")
    return classes, files


def _class_folders(source: Path, split: str) -> dict[str, Path]:
    if not (source / split).is_dir():
        raise UserError(f"{source / split} is not a folder. SOURCE must hold train/<class>/ and val/<class>/.")
    children = _children(source / split)
    if loose := [path for path in children if not path.is_dir()]:
        raise UserError(f"{loose[0]} is in no class folder, so it has no label. Use {split}/<class>/<image>.")
    return {_printable(path.name): path for path in children}


def _files_below(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    if folder.resolve() in ancestors:
        raise UserError(f"{folder} is a link to a folder that contains it")
    for path in _children(folder):
        yield from _files_below(path, ancestors | {folder.resolve()}) if path.is_dir() else [path]


def _children(folder: Path) -> list[Path]:
    def stray(path: Path) -> bool:
        if path.name.startswith(".") or path.name.lower() == "__macosx":
            return True
        return (path.name.lower() in STRAY_NAMES or path.suffix.lower() in STRAY_SUFFIXES) and not path.is_dir()

    return sorted((path for path in folder.iterdir() if not stray(path)), key=lambda path: _printable(path.name))


def _printable(name: Path | str) -> str:
    """One spelling, and so one order, however the file system stores accents."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _check_destination(pack: Path, files: list[SourceFile]) -> None:
    if (pack / "pack.json").exists():
        raise UserError(f"{pack} is a finished pack already. Delete it to make it anew, or name another folder.")
    pack.mkdir(parents=True, exist_ok=True)
    ours = {mean_image_path(pack), *(split_path(pack, split) for split in SPLITS), *pack.glob(".*.partial")}
    if set(pack.iterdir()) - ours:
        raise UserError(f"{pack} holds other files. Name a new or empty folder for the pack.")
    for leftover in ours:
        leftover.unlink(missing_ok=True)
    needed = sum(file.path.stat().st_size for file in files if file.path.exists())
    if needed > (free := shutil.disk_usage(pack).free):
        raise UserError(f"the pack needs {needed / 1e9:.1f} GB, and {pack} has {free / 1e9:.1f} GB free")


def _read(file: SourceFile, split: str) -> Entry | str:
    """The file's entry, or why it has none."""
    try:
        if file.path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("over the limit of 1 GiB")
        stored = file.path.read_bytes()
        return Entry.of(file.name, file.label, stored, images.decode(stored), split)
    except UnidentifiedImageError:
        return f"{file.name}: not an image of a known format ({', '.join(images.FORMATS)})"
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        return f"{file.name}: {error}"
