"""A pack's `pack.json`: all that planning needs to know. It is written last, so it marks a whole pack."""

from dataclasses import asdict, dataclass
from pathlib import Path

from largebatch.errors import UserError
from largebatch.files import check_format, read_json, write_json

FORMAT = 1
SPLITS = ("train", "val")


@dataclass(frozen=True)
class Header:
    fingerprint: str  # of the source bytes, the labels and their order
    classes: list[str]
    counts: dict[str, int]  # images per split
    file_bytes: dict[str, int]  # size of each split's file
    channels: int  # 1 if every image is grey
    size: list[int] | None  # height and width, if all images share them
    decoded: bool  # whether images are stored as pixels, or as the files that they were

    def write(self, pack: Path) -> None:
        write_json(pack / "pack.json", {"format": FORMAT, **asdict(self)})


def split_path(pack: Path, split: str) -> Path:
    return pack / f"{split}.arrow"


def mean_image_path(pack: Path) -> Path:
    return pack / "mean-image.npy"


def read_header(pack: Path) -> Header:
    path = pack / "pack.json"
    if not path.is_file():
        problem = "is not a finished pack" if pack.exists() else "does not exist"
        raise UserError(f"{pack} {problem}. Make a pack with `largebatch prepare SOURCE PACK`.")
    record = read_json(path)
    check_format(path, record, FORMAT)
    del record["format"]
    header = Header(**record)
    for split, size in header.file_bytes.items():
        file = split_path(pack, split)
        if not file.exists() or file.stat().st_size != size:
            raise UserError(f"{file} should hold {size:,} bytes. Copy or prepare the pack again.")
    return header
