"""Which version of largebatch runs, and the frozen copy of it that queued jobs use."""

import hashlib
import json
import shutil
import subprocess
import uuid
from functools import cache
from importlib import metadata
from pathlib import Path

from largebatch.files import make_untracked
from largebatch.store import Store

PACKAGE = Path(__file__).parents[1]
# Python puts a script's folder first on its path, even in a container that drops PYTHONPATH.
ENTRY_SCRIPT = "import runpy, sys\n\nrunpy.run_module(sys.argv.pop(1), run_name='__main__')\n"


def _code_files() -> list[Path]:
    return sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.sh")])


@cache
def digest() -> str:
    total = hashlib.sha256()
    for path in _code_files():
        total.update(bytes(path.relative_to(PACKAGE)) + hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()[:12]


def _git(*arguments: str) -> str | None:
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", *arguments], cwd=PACKAGE, capture_output=True, text=True, errors="replace")
    return done.stdout if done.returncode in (0, 1) else None  # 1: `diff --no-index` found a difference


@cache
def provenance() -> dict[str, str | None]:
    """The diff covers only the package's code. Other files of a checkout, such as profiles, may hold secrets."""
    if _git("ls-files", "__init__.py"):
        code = ("--", "*.py", "*.sh")
        untracked = (_git("ls-files", "-z", "--others", "--exclude-standard", *code) or "").split("\0")[:-1]
        diffs = [_git("diff", "--no-color", "--relative", "HEAD", *code)]
        diffs += [_git("diff", "--no-color", "--no-index", "/dev/null", name) for name in untracked]
        commit = (_git("rev-parse", "HEAD") or "").strip()
        return {"commit": commit or None, "digest": digest(), "diff": "".join(filter(None, diffs))}
    origins = [each.read_text("direct_url.json") for each in metadata.distributions(name="largebatch")]
    origin = json.loads(next(iter(origins), None) or "{}")
    return {"commit": origin.get("vcs_info", {}).get("commit_id"), "digest": digest(), "diff": None}


def frozen_folder(store: Store) -> Path:
    return store.launch_folder / f"code-{digest()}"


def freeze(store: Store) -> None:
    make_untracked(store.launch_folder)
    if frozen_folder(store).exists():
        return
    partial = store.launch_folder / f".code-{uuid.uuid4().hex}"
    shutil.copytree(PACKAGE, partial / "largebatch", ignore=shutil.ignore_patterns("__pycache__", "*.arrow", "*.npy"))
    (partial / "enter.py").write_text(ENTRY_SCRIPT)
    partial.rename(frozen_folder(store))
