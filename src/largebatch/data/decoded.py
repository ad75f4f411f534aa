"""The decoded pack: a pack's images already resized to 256x256, for recipes that begin with that resize."""

import shlex
from pathlib import Path

from largebatch.data.header import Header, header_path, read_header
from largebatch.errors import UserError
from largebatch.spec import CAFFE_CANVAS, Transform


def decoded_path(pack: Path) -> Path:
    return pack / f"decoded-{CAFFE_CANVAS}"


def canvas_bytes(header: Header) -> int:
    return CAFFE_CANVAS**2 * header.channels


def _begins_with_canvas(transform: Transform) -> bool:
    return transform.augmentation == "fixed-crop" and transform.interpolation == "bilinear" and not transform.canvas


def best_pack(pack: Path, transform: Transform) -> Path:
    """The decoded pack if it is finished and gives this transform the same pixels; otherwise `pack`."""
    decoded = decoded_path(pack)
    usable = _begins_with_canvas(transform) and header_path(decoded).exists()
    return decoded if usable and read_header(decoded).fingerprint == read_header(pack).fingerprint else pack


def require_fit(pack: Path, transform: Transform) -> None:
    """A decoded pack has its original's fingerprint, so with another transform a wrong run would get a right id."""
    header = read_header(pack)
    if header.objects and not transform.whole:
        raise UserError(f'{pack} holds objects to detect, so it needs a detector, such as model = "mask-rcnn"')
    if transform.whole and not header.objects:
        raise UserError(f"{pack} holds no objects to detect. Prepare a data set in COCO's format.")
    as_given = (transform.augmentation, transform.image_size, transform.mean, transform.std) == ("none", 1, (0,), (1,))
    if header.features and not as_given:
        raise UserError(
            f"{pack} holds feature vectors, which are used as they are. Leave out augmentation, image_size, mean "
            "and std, and take a dense model, such as keskar-f2."
        )
    if header.decoded and header.size == [CAFFE_CANVAS] * 2 and not _begins_with_canvas(transform):
        raise UserError(f"{pack} holds images resized for fixed-crop, so the score would differ. Name the original.")


def offer(pack: Path, transform: Transform) -> str | None:
    """A line that tells how to make the decoded pack, if it is missing and would speed this transform up."""
    header = read_header(pack)
    if header.decoded or not _begins_with_canvas(transform) or best_pack(pack, transform) != pack:
        return None
    gigabytes = max(0.1, sum(header.counts.values()) * canvas_bytes(header) / 1e9)
    return (
        f"A decoded pack gives the same results and loads far faster. It takes {gigabytes:,.1f} GB: "
        f"largebatch prepare {shlex.quote(str(pack))} --decoded"
    )
