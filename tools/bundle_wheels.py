"""Carry largebatch's small dependencies to a GPU machine that has torch and the scientific stack, but no network.

python tools/bundle_wheels.py download    where there is a network: fills .wheels/ (`make gpu-bundle`)
python tools/bundle_wheels.py unpack      on the GPU machine: prints a folder to put on PYTHONPATH
"""

import argparse
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# pydantic and submitit, with all that they import.
PACKAGES = (
    "pydantic",
    "pydantic-core",
    "annotated-types",
    "typing-extensions",
    "typing-inspection",
    "submitit",
    "cloudpickle",
)


def locked(names: tuple[str, ...]) -> list[str]:
    lines = (ROOT / "requirements.lock").read_text().splitlines()
    pins = {line.partition("==")[0]: line for line in lines}
    return [pins[name] for name in names]


def download(folder: Path, python_version: str, machine: str) -> None:
    """Replace the folder's wheels. A failed download leaves the old ones in place."""
    partial = folder / "partial"
    shutil.rmtree(partial, ignore_errors=True)
    target = ["--python-version", python_version, "--implementation", "cp"]
    target += [f"--platform={tag}_{machine}" for tag in ("manylinux2014", "manylinux_2_17", "manylinux_2_28")]
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:", "-d", str(partial)]
    if subprocess.run([*pip, *target, *locked(PACKAGES)]).returncode:
        sys.exit(f"pip could not fetch the wheels for Python {python_version} on {machine}")
    for old in folder.glob("*.whl"):
        old.unlink()
    wheels = [wheel.rename(folder / wheel.name) for wheel in partial.glob("*.whl")]
    partial.rmdir()
    megabytes = sum(wheel.stat().st_size for wheel in wheels) / 1e6
    print(f"{len(wheels)} wheels for Python {python_version} on {machine}, {megabytes:.1f} MB, are in {folder}")


def unpack(folder: Path) -> Path:
    """Needs no pip, and leaves the machine's own environment as it is."""
    wheels = sorted(folder.glob("*.whl"))
    if not wheels:
        sys.exit(f"{folder} has no wheels. Run `make gpu-bundle` where there is a network, and copy that folder here.")
    major, minor = sys.version_info[:2]
    for wheel in wheels:
        if "-py3-" not in wheel.name and f"-cp{major}{minor}-" not in wheel.name:
            sys.exit(f"{wheel.name} is not for this Python. Download again with --python-version {major}.{minor}.")
    site = folder / "site"
    shutil.rmtree(site, ignore_errors=True)
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
    return site.resolve()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["download", "unpack"])
    parser.add_argument("--folder", type=Path, default=ROOT / ".wheels")
    parser.add_argument("--python-version", default="3.12", help="of the GPU machine (default: %(default)s)")
    parser.add_argument("--machine", default="x86_64", help="its processor (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.action == "download":
        download(arguments.folder, arguments.python_version, arguments.machine)
    else:
        print(unpack(arguments.folder))
