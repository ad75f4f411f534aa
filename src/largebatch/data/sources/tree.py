"""Folders and archives as one tree of files, read where they lie."""

import io
import os
import re
import stat
import tarfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from largebatch.errors import UserError

MAX_FILE_BYTES = 1 << 30
MAX_COMPRESSED_TAR_BYTES = 4 << 30  # it has no random access, so it is unpacked into memory
ARCHIVE = re.compile(r"\.(tar|tar\.gz|tgz|zip)$", re.IGNORECASE)
# What systems and tools leave behind, and then what people keep beside images. Every other file must decode.
LITTER = re.compile(r"\..*|__macosx|@eadir|lost\+found|thumbs\.db|desktop\.ini|icon\r", re.IGNORECASE | re.DOTALL)
NOTES = re.compile(
    r"(readme|licen[cs]e)[^.]*|.*\.(txt|md|rst|html|pdf|csv|tsv|json|xml|log|sh|py|ipynb)", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Span:
    """Bytes that lie in one piece on disk."""

    path: str
    offset: int
    size: int

    def __call__(self) -> bytes:
        with open(self.path, "rb") as file:  # noqa: PTH123 (there are millions)
            file.seek(self.offset)
            return file.read(self.size)


@dataclass(frozen=True, slots=True)
class File:
    name: str  # its path from the source
    size: int
    stamp: int  # changes when the file does
    load: Callable[[], bytes]

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise UserError(f"{self.name} is over the limit of 1 GiB")
        return self.load()


@dataclass(frozen=True)
class Folder:
    name: str
    scan: Callable[[], Iterable["Node"]]

    def _list(self) -> dict[str, "Node"]:
        """By name, in order, without litter."""
        found: dict[str, Node] = {}
        for node in sorted(self.scan(), key=base_name):
            if not LITTER.fullmatch(name := base_name(node)) and found.setdefault(name, node) is not node:
                raise UserError(f"{node.name} exists twice, perhaps with its accents spelt in two ways")
        return found

    @cached_property
    def children(self) -> dict[str, "Node"]:
        return self._list()

    @cached_property
    def folders(self) -> dict[str, "Folder"]:
        """Archives count too, by their name without the suffix, unless they lie beside their unpacked form."""
        archives = {ARCHIVE.sub("", name): as_folder(file) for name, file in self.files.items() if is_archive(file)}
        return archives | {name: node for name, node in self.children.items() if isinstance(node, Folder)}

    @cached_property
    def files(self) -> dict[str, File]:
        return {name: node for name, node in self.children.items() if isinstance(node, File)}

    def all_files(self) -> Iterator[File]:
        """At any depth."""
        for node in self._list().values():  # in Python 3.11, threads take turns at a cached property
            if isinstance(node, Folder):
                yield from node.all_files()
            else:
                yield node

    def images(self) -> Iterator[File]:
        return filter(is_meant_as_image, self.all_files())


Node = File | Folder


def base_name(node: Node) -> str:
    return node.name.rpartition("/")[2]


def is_meant_as_image(file: File) -> bool:
    return not NOTES.fullmatch(base_name(file))


def is_archive(node: Node) -> bool:
    return bool(ARCHIVE.search(node.name))


def node_at(path: Path) -> Node:
    if not path.exists():
        raise UserError(f"{path} does not exist")
    return _on_disk(str(path), _printable(path.resolve().name if path.is_dir() else path.name), frozenset())


def file_at(path: Path) -> File:
    if not isinstance(node := node_at(path), File):
        raise UserError(f"{path} is a folder, and should be a file")
    return node


def as_folder(node: Node) -> Folder:
    if isinstance(node, Folder):
        return node
    if not is_archive(node):
        raise UserError(f"{node.name} is neither a folder nor a .tar, .tar.gz, .tgz or .zip archive")
    members = _zip_members if node.name.lower().endswith(".zip") else _tar_members
    return Folder(node.name, lambda: _nest(node.name, members(node)))


def text_of(file: File) -> str:
    return unicodedata.normalize("NFC", file.read().decode("utf-8-sig", errors="backslashreplace"))


def text_lines(file: File) -> list[str]:
    return [line.strip() for line in text_of(file).splitlines() if line.strip()]


def matlab_variables(file: File) -> dict[str, Any]:
    from scipy.io import loadmat

    return dict(loadmat(io.BytesIO(file.read()), squeeze_me=True))


@contextmanager
def parsing(file: File, kind: str) -> Iterator[None]:
    """Parsers meet a damaged file with errors of every kind."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"cannot read {file.name} as {kind}; is it damaged or cut short? ({error!r})") from None


def _printable(name: str) -> str:
    """One spelling, and so one order, however the file system stores accents."""
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def _on_disk(path: str, name: str, ancestors: frozenset[tuple[int, int]]) -> Node:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:  # a broken link, which is named with the other unreadable files
        return File(name, 0, 0, Span(path, 0, 0))
    if not stat.S_ISDIR(status.st_mode):
        load = Span(path, 0, status.st_size) if stat.S_ISREG(status.st_mode) else bytes  # a pipe would never end
        return File(name, status.st_size, status.st_mtime_ns, load)

    def scan() -> list[Node]:
        if (identity := (status.st_dev, status.st_ino)) in ancestors:
            raise UserError(f"{path} is a link to a folder that contains it")
        inside = ancestors | {identity}
        return [_on_disk(entry.path, f"{name}/{_printable(entry.name)}", inside) for entry in os.scandir(path)]

    return Folder(name, scan)


def _nest(name: str, files: Iterable[File]) -> list[Node]:
    """The children of the folder `name`, from all the files below it."""
    direct: list[Node] = []
    deeper: dict[str, list[File]] = {}
    for file in files:
        if (end := file.name.find("/", len(name) + 1)) < 0:
            direct.append(file)
        else:
            deeper.setdefault(file.name[:end], []).append(file)
    return direct + [Folder(folder, partial(_nest, folder, below)) for folder, below in deeper.items()]


def _member(archive: File, path: str, size: int, load: Callable[[], bytes]) -> File:
    parts = [part for part in _printable(path).split("/") if part not in ("", ".")]
    return File("/".join([archive.name, *parts]), size, archive.stamp, load)


def _open(archive: File) -> io.BufferedIOBase:
    if not isinstance(archive.load, Span):
        return io.BytesIO(archive.read())
    file = Path(archive.load.path).open("rb")  # noqa: SIM115
    file.seek(archive.load.offset)
    return file


def _zip_name(member: zipfile.ZipInfo) -> str:
    """macOS and Linux tools write UTF-8 without setting its flag, and Python then reads code page 437."""
    with suppress(UnicodeError):
        return member.filename if member.flag_bits & 0x800 else member.filename.encode("cp437").decode()
    return member.filename


def _zip_members(archive: File) -> list[File]:
    span = archive.load
    with parsing(archive, "a zip archive"):
        opened = zipfile.ZipFile(
            span.path if isinstance(span, Span) and not span.offset else io.BytesIO(archive.read())
        )
    members = [member for member in opened.infolist() if not member.is_dir()]
    return [_member(archive, _zip_name(each), each.file_size, partial(opened.read, each)) for each in members]


def _tar_members(archive: File) -> list[File]:
    compressed, found, held = not archive.name.lower().endswith(".tar"), [], 0
    with (
        parsing(archive, "a tar archive"),
        _open(archive) as raw,
        tarfile.open(fileobj=raw, mode="r:gz" if compressed else "r:") as tar,
    ):
        for member in tar:
            if member.isreg() and not member.issparse() and not compressed and isinstance(archive.load, Span):
                span = Span(archive.load.path, member.offset_data, member.size)
                found.append(_member(archive, member.name, member.size, span))
            elif (held := held + member.size) > MAX_COMPRESSED_TAR_BYTES:
                raise UserError(f"{archive.name} is compressed and holds over 4 GiB. Unpack it, or gunzip it.")
            elif content := tar.extractfile(member):  # which follows links
                data = content.read()
                found.append(_member(archive, member.name, len(data), partial(bytes, data)))
        # tarfile takes a missing or damaged header for the archive's end, and gzip checks its sum only at the end.
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("no end marker")
        if compressed:
            tar.fileobj.read(1 << 20)
    return found
