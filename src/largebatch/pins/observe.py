"""Watching which modules, files, folders and environment variables a user's model takes in while it is tried."""

import importlib.util
import json
import os
import re
import site
import sys
import sysconfig
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path, PurePath
from types import FrameType
from typing import Any

import largebatch
from largebatch.pins.listings import Listing
from largebatch.pins.variables import is_setting, value_digest

SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
CREDENTIALS = ("token", "stored_tokens", ".netrc")  # which a model hub's client reads
GENERATED = "_remote_module"  # torch writes and imports it
LONGEST_PATH = 4096
TESTS_OF_A_PATH = ("exists", "lexists", "isfile", "isdir", "is_file", "is_dir")
SCANS = ("os.listdir", "os.scandir", "glob.glob/2", "pathlib.Path.glob", "pathlib.Path.rglob")
READS_OF_A_MAPPING = ("get", "__getitem__", "__contains__", "setdefault", "pop")


@cache
def is_installed(path: str) -> bool:
    folders = [*site.getsitepackages(), sysconfig.get_path("stdlib"), *largebatch.__path__]
    in_packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return in_packages or any(map(Path(path).is_relative_to, folders))


def _installed_from_source() -> set[str]:
    """The packages that were installed from a folder or a repository. Their version need not change with their code."""
    packages = set()
    for distribution in metadata.distributions():
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        by_conda = (
            distribution.read_text("INSTALLER") or ""
        ).strip() == "conda"  # its packages keep their build folder
        if not by_conda and ("dir_info" in origin or "vcs_info" in origin):
            packages |= {file.parts[0].removesuffix(".py") for file in distribution.files or ()}
    return packages


def _absolute(path: Any) -> Path:
    return Path(os.path.normpath(Path(os.fsdecode(path)).absolute()))


class Observer:
    """Python reports the files that it opens. A library that reads in compiled code does not, so a file also counts
    when the model's code hands its path to a library."""

    def __init__(self, entry_module: str, module_folders: Sequence[Path]) -> None:
        self.entry_module, self.module_folders = entry_module, module_folders
        self._modules_before = set(sys.modules)
        self._own_packages = {entry_module.partition(".")[0], *_installed_from_source()} - self._modules_before
        self._read: set[Path] = set()
        self._named: dict[Path, int | None] = {}  # with the time of its last change, when it was first named
        self._environment, self._started = dict(os.environ), time.time_ns()
        self._variables: dict[object, set[str]] = defaultdict(set)  # by the place in the code that reads them
        self._listings: dict[Listing, object] = {}  # with what each held when it was first looked at
        self._watching = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a process of its own: an audit hook cannot be removed."""
        sys.addaudithook(self._on_audit)
        self._watch_safetensors()
        self._watching = True
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(None)
            self._watching = False

    def modules(self) -> dict[str, Path]:
        """The user's modules, by their path below the folder from which they were imported."""
        files = {}
        for name in set(sys.modules) - self._modules_before | {self.entry_module}:
            origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
            if origin and Path(origin).is_file() and self._is_model_code(name, origin):
                path = _absolute(origin)
                depth = name.count(".") + 1 + (path.stem == "__init__")
                files["/".join(path.parts[-depth:])] = path
        return files

    def files(self) -> set[Path]:
        """All else that it read. A named file that changed meanwhile is one of its outputs."""
        named = {path for path, changed in self._named.items() if changed and changed == _last_change(path)}
        values = {_absolute(self._environment[name]) for name in self.variables() if name in self._environment}
        named |= {path for path in values if 0 < (_last_change(path) or 0) < self._started}
        found = set(map(_source_of, self._read | named))
        return {path for path in found if path.is_file() and _may_decide_a_result(path)}

    def listings(self) -> set[Listing]:
        """Where it looked for files. A place that changed meanwhile holds its outputs."""
        steady = (listing for listing, held in self._listings.items() if held == _contents(listing))
        return {listing for listing in steady if _may_decide_a_result(listing.folder / listing.pattern)}

    def note_listing(self, listing: Listing) -> None:
        if listing not in self._listings:
            watching, self._watching = self._watching, False
            try:
                self._listings[listing] = _contents(listing)
            finally:
                self._watching = watching

    def variables(self) -> dict[str, str]:
        """The digests of those that its own code read. Copying the whole environment reads none."""
        kept = {name for name, value in self._environment.items() if os.environ.get(name) == value}
        names = {name for read in self._variables.values() if not kept <= read for name in read}
        return {name: value_digest(name, self._environment) for name in sorted(names) if is_setting(name)}

    def _is_model_code(self, module: str, file: str) -> bool:
        if module == self.entry_module or module.partition(".")[0] in self._own_packages:
            return True
        return not (file.startswith("<") or GENERATED in file or is_installed(file))

    def _is_model_frame(self, frame: FrameType) -> bool:
        return self._is_model_code(str(frame.f_globals.get("__name__")), frame.f_code.co_filename)

    def _on_audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        reads = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if self._watching and (reads or event == "sqlite3.connect") and not isinstance(arguments[0], int):
            self._note_read(_absolute(arguments[0]))
        elif self._watching and event in SCANS and not isinstance(arguments[0], int):
            self._note_scan(event, arguments)

    def _note_scan(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "glob.glob/2":
            pattern = os.fsdecode(arguments[0])
            pattern = pattern if arguments[1] else pattern.replace("**", "*")
            listing = Listing.of_pattern(_absolute(arguments[2] or "."), pattern)
        elif event.startswith("pathlib"):
            listing = Listing.of_pattern(_absolute(arguments[0]), "**/" * event.endswith("rglob") + str(arguments[1]))
        else:
            listing = Listing(_absolute(arguments[0] or "."), "*")
        # A search by pattern scans folders, and only its matches count.
        in_search = event.startswith("os.") and any("glob" in call.f_code.co_name for call in _callers()[:-1])
        if not in_search and self._is_looked_for_by_model(listing.folder):
            self.note_listing(listing)

    def _is_looked_for_by_model(self, path: Path) -> bool:
        """By its own code, or by a library to which it handed the path. An import looks everywhere."""
        callers = _callers()
        if not callers or any("importlib" in str(call.f_globals.get("__name__")) for call in callers):
            return False
        return self._is_model_frame(callers[-1]) or (path in self._named and self._is_asked_for_by_model(path))

    def _note_read(self, path: Path) -> None:
        if _last_change(path) is None and self._is_looked_for_by_model(path):
            self.note_listing(Listing.of_path(path))
        if path.suffix in (".py", ".pyc") or self._is_asked_for_by_model(path):
            self._read.add(path)

    def _is_asked_for_by_model(self, path: Path) -> bool:
        """What a library reads while it is imported is its own business."""
        frame: FrameType | None = sys._getframe()
        while frame:
            if self._is_model_frame(frame):
                return True
            if frame.f_code.co_filename.startswith("<frozen importlib._bootstrap>"):
                return False
            frame = frame.f_back
        return any(path.is_relative_to(folder) for folder in self.module_folders if folder != folder.parent)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        if not (frame.f_back and self._is_model_frame(frame.f_back)) or self._is_model_frame(frame):
            return None
        for value in list(frame.f_locals.values()):
            self._note_name(value)
        if frame.f_code.co_name in TESTS_OF_A_PATH and frame.f_code.co_argcount:
            tested = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(tested, str | PurePath):
                self.note_listing(Listing.of_path(_absolute(tested)))
        for name in _variables_read_by(frame):
            if isinstance(name, str) and os.environ.get(name) == self._environment.get(name):  # or the model set it
                self._variables[frame.f_back.f_code, frame.f_back.f_lasti].add(name)
        if frame.f_code is os.getenv.__code__ or frame.f_locals.get("self") is os.environ:
            return None  # `files` sees to the values of the variables that count
        frame.f_trace_lines = False
        return self._on_return

    def _on_return(self, frame: FrameType, event: str, value: Any) -> None:
        """A path that a library builds, as `os.path.join` does, may go straight into compiled code."""
        if event == "return":
            self._note_name(value)

    def _note_name(self, value: object) -> None:
        # A path object that is still being built has no text yet.
        with suppress(AttributeError):
            if issubclass(type(value), str | PurePath) and len(str(value)) < LONGEST_PATH:
                path = _absolute(value)
                self._named.setdefault(path, _last_change(path))

    def _watch_safetensors(self) -> None:
        """Libraries that load pretrained weights find the path themselves, and open it in compiled code."""
        import safetensors
        import safetensors.torch

        original = safetensors.safe_open

        def safe_open(filename: Any, *arguments: Any, **keywords: Any) -> Any:
            self._note_read(_absolute(filename))
            return original(filename, *arguments, **keywords)

        for module in (safetensors, safetensors.torch):
            vars(module)["safe_open"] = safe_open


def _callers() -> list[FrameType]:
    """The calls that led to this module, from the latest back to the first outside the standard library."""
    frame: FrameType | None = sys._getframe()
    callers = []
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module != __name__:
            callers.append(frame)
            if module.partition(".")[0] not in sys.stdlib_module_names:
                break
        frame = frame.f_back
    return callers


def _contents(listing: Listing) -> dict[str, int | None]:
    """Each name, and for a file the time of its last change."""
    paths = {name: listing.folder / name for name in listing.names()}
    return {name: _last_change(path) if os.path.isfile(path) else None for name, path in paths.items()}  # noqa: PTH113


def _variables_read_by(call: FrameType) -> Sequence[object]:
    code, arguments = call.f_code, call.f_locals
    if code is os.getenv.__code__ or (code.co_name in READS_OF_A_MAPPING and arguments.get("self") is os.environ):
        return [arguments.get("key")]
    return re.findall(r"\$\{?(\w+)", str(arguments["path"])) if code is os.path.expandvars.__code__ else []


def _last_change(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except (OSError, ValueError):  # most texts are no paths
        return None


def _source_of(path: Path) -> Path:
    """Python reads a module's cached bytecode in place of its source."""
    with suppress(ValueError):
        return Path(importlib.util.source_from_cache(str(path))) if path.suffix == ".pyc" else path
    return path


def _may_decide_a_result(path: Path) -> bool:
    text = str(path)
    of_the_system = text.startswith(SYSTEM_FOLDERS) and not text.startswith("/dev/shm/")
    generated = GENERATED in text or "/torchinductor_" in text
    return not (of_the_system or generated or is_installed(text) or path.name in CREDENTIALS)
