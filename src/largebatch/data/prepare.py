"""Turning a data set, as it was downloaded, into a pack; and a pack into its decoded form."""

import errno
import hashlib
import itertools
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import UnidentifiedImageError

from largebatch.data import images
from largebatch.data.decoded import canvas_bytes, decoded_path
from largebatch.data.header import SPLITS, Header, data_paths, header_path, index_bytes, read_header
from largebatch.data.objects import Annotations
from largebatch.data.overlap import Overlap
from largebatch.data.pack import Split, from_pixels, source_names
from largebatch.data.sources import read_source
from largebatch.data.sources.download import download_folder
from largebatch.data.sources.source import Hints, Observer, Source, threads
from largebatch.data.writer import Entry, Journal, journal_path, write_pack
from largebatch.errors import UserError
from largebatch.locks import locked
from largebatch.spec import CAFFE_CANVAS

QUEUED_PER_THREAD = 8
ROW_BYTES = 16  # beside the image and its name
LOCK_NAME = ".lock"


@dataclass(frozen=True, slots=True)
class _Job:
    """One image to pack."""

    name: str
    size: int  # in the pack
    identity: str  # changes when the image does
    make: Callable[[], Entry]


@dataclass
class _Survey:
    images: int = 0
    training_images: int = 0
    size: int = 0
    trail: str = ""  # a digest of all the jobs' identities
    kept: int = 0  # images that an earlier attempt wrote, if they are all unchanged


def prepare(source: Path, pack: Path, hints: Hints | None = None, observer: Observer | None = None) -> Header:
    """Check that every image decodes, and write the pack. A repeated call does only what is missing."""
    observer = observer or Observer()
    check_destination(pack)
    listing = read_source(source, hints or Hints(), observer)
    jobs, decoded = partial(_source_jobs, listing), bool(listing.shape)
    return _fill(pack, listing.classes, jobs, observer, decoded, None, listing.features, listing.annotations)


def prepare_decoded(pack: Path, observer: Observer | None = None) -> Header:
    """Write the pack that `decoded.best_pack` finds."""
    if read_header(pack).features:
        raise UserError(f"{pack} holds feature vectors, which need no decoding; drop --decoded")
    if read_header(pack).objects:
        raise UserError(f"{pack} is a pack for detection, whose images keep their size; drop --decoded")
    classes, decoded = read_header(pack).classes, decoded_path(pack)
    check_destination(decoded)
    return _fill(decoded, classes, partial(_decoding_jobs, pack), observer or Observer(), True, original=pack)


def check_destination(pack: Path) -> None:
    """Nothing is overwritten but what an unfinished `prepare` left."""
    if header_path(pack).exists() or not pack.exists():
        return
    ours = {pack / LOCK_NAME, download_folder(pack), *pack.glob(".*.partial")}
    if journal_path(pack).exists():
        ours |= {journal_path(pack), *data_paths(pack)}
    if others := set(pack.iterdir()) - ours:
        raise UserError(f"{pack} holds other files, such as {min(others).name}. Name a new or empty folder as PACK.")


def entry_of(source: Source, split: str, index: int) -> Entry:
    label, file = source.splits[split][index]
    stored = file.read()
    if source.features:
        return Entry(file.name, label, stored, (1, 1, len(stored) // 4), None)
    if source.shape:
        image = from_pixels(np.frombuffer(stored, np.uint8).reshape(source.shape))
    else:
        image = images.decode(stored)
    if source.annotations:
        size = tuple(source.annotations.tables[split][side][label].as_py() for side in ("width", "height"))
        if size != image.size:
            turned = ", and EXIF rotation is not applied" * (size == image.size[::-1])
            raise ValueError("it is {}x{}, its annotations are for {}x{}".format(*image.size, *size) + turned)
        return Entry(file.name, label, stored, (image.height, image.width, len(image.getbands())), None)
    return Entry.of(file.name, label, stored, image, split)


def _source_jobs(source: Source, split: str) -> Iterator[_Job]:
    for index, (label, file) in enumerate(source.splits[split]):
        identity = f"{split} {label} {file.name} {file.size} {file.stamp}"
        yield _Job(file.name, file.size, identity, partial(entry_of, source, split, index))


def _decoding_jobs(pack: Path, split: str) -> Iterator[_Job]:
    def entry(index: int, name: str) -> Entry:
        canvas = np.broadcast_to(images.to_pixels(images.caffe_canvas(original.image(index))), shape)
        return Entry(name, int(original.labels[index]), canvas.tobytes(), shape, None)

    original = Split(pack, split)
    shape = (CAFFE_CANVAS, CAFFE_CANVAS, original.header.channels)
    for index, name in enumerate(source_names(pack, split)):
        yield _Job(name, canvas_bytes(original.header), original.header.fingerprint, partial(entry, index, name))


def _fill(
    pack: Path,
    classes: list[str],
    jobs_of: Callable[[str], Iterator[_Job]],
    observer: Observer,
    decoded: bool,
    original: Path | None = None,
    features: bool = False,
    annotations: Annotations | None = None,
) -> Header:
    def all_jobs() -> Iterator[tuple[str, _Job, str]]:
        trail = hashlib.sha256(repr(classes).encode())
        if annotations:
            trail.update(annotations.digest.encode())
        for split in SPLITS:
            for job in jobs_of(split):
                trail.update(job.identity.encode())
                yield split, job, trail.hexdigest()[:16]

    with _writing(pack):
        journal = Journal.load(pack)
        survey = _survey(all_jobs(), journal)
        if header_path(pack).exists():
            return _finished(pack, survey.trail)
        if survey.kept:
            observer.note(f"resuming after {survey.kept:,} of {survey.images:,} images")
        elif journal.trail:
            observer.note("the source has changed since the last attempt, so the pack starts again")
            journal = Journal()
        objects_bytes = sum(table.nbytes for table in annotations.tables.values()) if annotations else 0
        _check_space(pack, survey.size + index_bytes(survey.images) + objects_bytes)
        stage = "decoding" if original else "packing"
        remaining = ((job, trail) for _, job, trail in itertools.islice(all_jobs(), survey.kept, None))
        entries = _entries(remaining, lambda done: observer.progress(stage, survey.kept + done, survey.images))
        splits = {"train": itertools.islice(entries, survey.training_images - journal.counts["train"]), "val": entries}
        overlap = Overlap(observer.note)
        return write_pack(pack, classes, splits, decoded, None, journal, original, features, annotations, overlap)


def _survey(jobs: Iterable[tuple[str, _Job, str]], journal: Journal) -> _Survey:
    survey = _Survey()
    for split, job, trail in jobs:
        survey.images += 1
        survey.training_images += split == "train"
        survey.size += job.size + len(job.name) + ROW_BYTES
        survey.trail = trail
        if trail == journal.trail:
            survey.kept = survey.images
    return survey


@contextmanager
def _writing(pack: Path) -> Iterator[None]:
    with locked(pack / LOCK_NAME, 0, f"another `largebatch prepare` is writing {pack}"):
        for leftover in pack.glob(".*.partial"):
            leftover.unlink()
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise UserError(f"{pack}: {error.strerror}. Make room, and repeat the command to resume.") from None


def _finished(pack: Path, trail: str) -> Header:
    header = read_header(pack)
    if header.source != trail:
        raise UserError(
            f"{pack} is a finished pack of other files, or of these before they changed. Delete it to make it anew, "
            "or name another folder."
        )
    return header


def _check_space(pack: Path, needed: int) -> None:
    room = shutil.disk_usage(pack).free + sum(path.stat().st_size for path in data_paths(pack) if path.exists())
    if needed > room:
        raise UserError(f"the pack needs {needed / 1e9:.1f} GB, and {pack} has room for {room / 1e9:.1f} GB")


def _entries(jobs: Iterable[tuple[_Job, str]], progress: Callable[[int], None]) -> Iterator[Entry]:
    """Stops yielding at the first unreadable image, but reads on, to name them all."""
    unreadable = []
    for done, entry in enumerate(_in_parallel(jobs), 1):
        progress(done)
        if isinstance(entry, str):
            unreadable.append(entry)
        elif not unreadable:
            yield entry
    if unreadable:
        heading = f"cannot read {len(unreadable):,} of the images. Mend or remove them, or list them for --skip:"
        raise UserError("\n  ".join([heading, *unreadable]))


def _in_parallel(jobs: Iterable[tuple[_Job, str]]) -> Iterator[Entry | str]:
    """In order, and with few images in memory. Pillow works without the interpreter's lock, so threads suffice."""
    queued: deque[Future[Entry | str]] = deque()
    workers = threads()
    with ThreadPoolExecutor(workers) as pool:
        for job, trail in jobs:
            queued.append(pool.submit(_attempt, job, trail))
            if len(queued) > QUEUED_PER_THREAD * workers:
                yield queued.popleft().result()
        yield from (future.result() for future in queued)


def _attempt(job: _Job, trail: str) -> Entry | str:
    """The image's entry, or why it has none."""
    try:
        return replace(job.make(), trail=trail)
    except UnidentifiedImageError:
        return f"{job.name}: not an image that Pillow reads as {', '.join(images.FORMATS)}"
    except Exception as error:  # damaged files make decoders raise errors of every kind
        return f"{job.name}: {str(error) or type(error).__name__}"
