"""The small data sets that can be fetched by name."""

import hashlib
import http.client
import urllib.request
from pathlib import Path

from largebatch.data.sources.source import Observer
from largebatch.data.sources.tree import MAX_FILE_BYTES
from largebatch.errors import UserError, nearest
from largebatch.files import atomic_write

TIMEOUT_S = 60
BLOCK_BYTES = 1 << 20
CIFAR_HOME = "https://www.cs.toronto.edu/~kriz/"
# Where each lives, and its files' published MD5 sums.
DOWNLOADS = {
    "mnist": (
        "https://ossci-datasets.s3.amazonaws.com/mnist/",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
    "fashion-mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        {
            "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
            "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
            "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
            "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
        },
    ),
    "cifar10": (CIFAR_HOME, {"cifar-10-binary.tar.gz": "c32a1d4ab5d03f1284b67883e8d87530"}),
    "cifar100": (CIFAR_HOME, {"cifar-100-binary.tar.gz": "03b5dce01913d631647c71ecec9e9cb8"}),
}


def download_folder(pack: Path) -> Path:
    return pack / "download"


def locate(source: str, pack: Path, observer: Observer) -> Path:
    """The path that `source` is, or else the folder to which the data set of that name is downloaded."""
    path = Path(source).expanduser()
    if path.exists() and not (source in DOWNLOADS and path.resolve() == pack.resolve()):
        return path
    if source not in DOWNLOADS:
        meant = nearest(source, DOWNLOADS, 0.8)
        advice = f"did you mean {meant}?" if meant else f"only {', '.join(DOWNLOADS)} can be downloaded by name"
        raise UserError(f"{source} does not exist; {advice}")
    folder, (home, sums) = download_folder(pack) / source, DOWNLOADS[source]
    for name, md5 in sums.items():
        if not (folder / name).exists():  # a file gets its name only once it has passed the check
            _fetch(home + name, md5, folder / name, observer)
    return folder


def _fetch(address: str, md5: str, path: Path, observer: Observer) -> None:
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with urllib.request.urlopen(address, timeout=TIMEOUT_S) as response, atomic_write(path) as file:
            total = response.length or MAX_FILE_BYTES
            while file.tell() < MAX_FILE_BYTES and (block := response.read(BLOCK_BYTES)):
                digest.update(block)
                file.write(block)
                observer.progress(f"downloading {path.name}", file.tell(), total)
            if digest.hexdigest() != md5:
                raise UserError(f"{address} arrived with the MD5 sum {digest.hexdigest()}, and should have {md5}")
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"cannot download {address}: {error}. Fetch the data set where there is a network, and name its folder "
            "as SOURCE."
        ) from None
