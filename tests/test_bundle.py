"""The wheels that `make gpu-check` uses on a machine with no network."""

import runpy
import sys
import zipfile
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT

BUNDLE = runpy.run_path(str(ROOT / "tools" / "bundle_wheels.py"))


def write_wheel(folder, tag):
    with zipfile.ZipFile(folder / f"thing-1.2-{tag}-any.whl", "w") as wheel:
        wheel.writestr("thing-1.2.dist-info/METADATA", "Name: thing\nVersion: 1.2\n")


def test_the_bundle_holds_all_that_its_packages_need_and_the_lock_pins_them():
    names = BUNDLE["PACKAGES"]
    needs = [Requirement(line) for name in names for line in metadata.requires(name) or ()]
    needed = {canonicalize_name(need.name) for need in needs if not need.marker or need.marker.evaluate()}
    assert needed and needed <= set(names)
    assert [pin.partition("==")[0] for pin in BUNDLE["locked"](names)] == list(names)


def test_an_unpacked_wheel_tells_its_version(tmp_path):
    write_wheel(tmp_path, f"cp3{sys.version_info.minor}-none")
    (found,) = metadata.distributions(path=[str(BUNDLE["unpack"](tmp_path))])
    assert found.version == "1.2"


def test_missing_wheels_and_those_of_another_python_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="make gpu-bundle"):
        BUNDLE["unpack"](tmp_path)
    write_wheel(tmp_path, "cp38-cp38")
    with pytest.raises(SystemExit, match=f"--python-version 3.{sys.version_info.minor}"):
        BUNDLE["unpack"](tmp_path)
