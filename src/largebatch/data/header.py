"""A pack's `pack.json`: all that planning needs to know. It is written last, so it marks a whole pack."""

from dataclasses import asdict, dataclass
from pathlib import Path

from largebatch.errors import UserError
from largebatch.files import check_format, read_json, write_json

FORMAT = 1
DETECTION_FORMAT = 2  # of packs with objects, so that a version that cannot read them says so
SPLITS = ("train", "val")


@dataclass(frozen=True)
class ObjectFiles:
    file_bytes: dict[str, int]  # by split
    category_ids: list[int | str]  # the source's, for each class
    masks: bool


@dataclass(frozen=True)
class Header:
    fingerprint: str  # of the source bytes, the labels and their order
    classes: list[str]
    counts: dict[str, int]  # images per split
    file_bytes: dict[str, int]  # size of each split's file
    channels: int  # 1 if every image is grey
    size: list[int] | None  # height and width, if all images share them
    decoded: bool  # whether images are stored as pixels, or as the files that they were
    compressed: bool = False  # then it has no index, and is read into memory
    features: bool = False  # then an "image" is 1 x 1, with a float32 in each channel
    source: str | None = None  # a digest of the source's names, sizes and dates, to recognise a repeated command
    objects: ObjectFiles | None = None  # in a pack for detection

    @property
    def pixel_bytes(self) -> int:
        return self.channels * (4 if self.features else 1)

    def write(self, pack: Path) -> None:
        record = {name: value for name, value in asdict(self).items() if value or name != "objects"}
        write_json(header_path(pack), {"format": DETECTION_FORMAT if self.objects else FORMAT, **record})


def header_path(pack: Path) -> Path:
    return pack / "pack.json"


def index_path(pack: Path, split: str) -> Path:
    """Three rows: each image's label, and where its bytes start and end in the split's file."""
    return pack / f"{split}-index.npy"


def index_bytes(images: int) -> int:
    return 128 + 3 * 8 * images  # NumPy's header, and int64 values


def split_path(pack: Path, split: str) -> Path:
    return pack / f"{split}.arrow"


def objects_path(pack: Path, split: str) -> Path:
    return pack / f"{split}-objects.arrow"


def mean_image_path(pack: Path) -> Path:
    return pack / "mean-image.npy"


def data_paths(pack: Path) -> list[Path]:
    """The files that a pack can have beside its header."""
    of_splits = [path(pack, split) for path in (split_path, index_path, objects_path) for split in SPLITS]
    return [*of_splits, mean_image_path(pack)]


def require_training_images(pack: Path) -> None:
    if not read_header(pack).counts["train"]:
        raise UserError(f"{pack} holds only validation images, for `evaluate`. This needs a pack with training images.")


def read_header(pack: Path) -> Header:
    path = header_path(pack)
    if not path.is_file():
        problem = "is not a finished pack" if pack.exists() else "does not exist"
        raise UserError(f"{pack} {problem}. Make a pack with `largebatch prepare SOURCE PACK`.")
    record = read_json(path)
    objects = record.pop("objects", None)
    check_format(path, record, DETECTION_FORMAT if objects else FORMAT)
    del record["format"]
    header = Header(**record, objects=objects and ObjectFiles(**objects))
    sizes = {split_path(pack, split): size for split, size in header.file_bytes.items()}
    if header.objects:
        sizes |= {objects_path(pack, split): size for split, size in header.objects.file_bytes.items()}
    if not header.compressed:
        sizes |= {index_path(pack, split): index_bytes(count) for split, count in header.counts.items()}
    for file, size in sizes.items():
        if not file.exists() or file.stat().st_size != size:
            raise UserError(f"{file} should hold {size:,} bytes. Copy or prepare the pack again.")
    if header.counts["train"] and not (header.objects or mean_image_path(pack).exists()):
        raise UserError(f"{mean_image_path(pack)} is missing. Copy or prepare the pack again.")
    return header
