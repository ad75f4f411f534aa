"""The package's layers, its lock file, and that it works away from the checkout."""

import ast
import os
import re
import subprocess
import sys
import sysconfig
import tomllib

import pytest
from packaging.requirements import Requirement
from support import ROOT, runs_in

# Each line may import only from itself and the lines after it.
LAYERS = [
    "__main__ cli",
    "api",
    "grid_plan",
    "targets",
    "launch report",
    "measure trial",
    "train",
    "papers runfile",
    "pins",
    "data models optim sync",
    "task cost privacy",
    "store placement",
    "profile schedule",
    "spec spec_checks",
    "recipe measures methods catalogue fast_paths",
    "settings files locks process pulse errors __init__",
]


def test_imports_point_down_the_layers():
    depth = {name: number for number, line in enumerate(LAYERS) for name in line.split()}
    package = ROOT / "src" / "largebatch"
    for path in package.rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for top, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                    assert top != "largebatch" or not rest or depth[rest[0]] >= depth[own], f"{path} imports {rest}"


def test_the_lock_satisfies_the_project_and_names_no_address():
    lock = (ROOT / "requirements.lock").read_text()
    pins = dict(re.findall(r"^([\w-]+)==(\S+)", lock, re.MULTILINE))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"] + project["optional-dependencies"]["dev"]):
        assert pins[requirement.name] in requirement.specifier
    assert "://" not in lock


@pytest.mark.slow
def test_a_wheel_works_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")], check=True)
    # The wheel comes first on the path, and the dependencies after it.
    environment = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"}
    command = [sys.executable, "-S", "-m", "largebatch", "reproduce", "demo", "goyal-table1", "--scale", "small"]
    subprocess.run([*command, "--only", "1024, LARS", "--seeds", "1"], cwd=tmp_path, env=environment, check=True)
    (run,) = runs_in(tmp_path / "results")
    assert run.result()["state"] == "finished" and run.last_attempt()["commit"] is None
    assert (tmp_path / "site" / "largebatch" / "launch" / "job.sh").exists()
