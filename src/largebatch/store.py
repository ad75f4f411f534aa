"""The results folder, which is the only state.

A run's id is `<spec hash>-<data fingerprint>`, and a timing's goes on with `-<setup key>`.
"""

import csv
import hashlib
import io
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from largebatch.errors import UserError
from largebatch.files import check_format, read_json, write_json
from largebatch.locks import is_locked, locked
from largebatch.spec import PARENT_FIELDS, RunSpec

FORMAT = 1
AGAIN = "-again"  # ends the id of a finished run's second training, made for children when its weights are gone
TAIL_BYTES = 4096  # more than two rows of any log
CHECKPOINTS = f"checkpoint-{'[0-9]' * 9}.pt"


@dataclass(frozen=True)
class DataRecord:
    """The data that a run saw."""

    fingerprint: str
    train_images: int
    val_images: int
    classes: int

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.train_images, self.val_images, self.classes


@dataclass(frozen=True)
class Setup:
    """The hardware and the choices that a timing belongs to. It names no host or account."""

    site: str  # a digest of what the profile says of the hardware
    host: str | None  # a digest of the name of the cluster or machine; None away from the cluster
    device: Literal["cpu", "cuda"]
    gpu_model: str | None
    ranks_per_node: int | None  # None: all ranks are on one machine
    cores_per_rank: int
    network_gbit: float | None
    infiniband: bool
    choices: str  # the options that override the worker's own

    @property
    def key(self) -> str:
        return digest(asdict(self))

    def same_hardware(self, other: "Setup") -> bool:
        return self.site == other.site and (self.host == other.host or None in (self.host, other.host))


def digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]


def data_fingerprint(spec: RunSpec, own: str, of_parents: Sequence[str]) -> str:
    """What a run's id says of its data: its own pack's fingerprint, joined with its parents' where they differ."""
    if spec.measure and of_parents:
        return of_parents[0]
    joined = own
    for parents in of_parents:
        if parents != own:
            joined = hashlib.sha256(f"{parents} {joined}".encode()).hexdigest()[:12]
    return joined


def read_rows(path: Path) -> list[dict[str, str]]:
    """The complete rows of a log that may be growing, or may have been cut off in mid-line."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))


def last_row(path: Path) -> dict[str, str]:
    """The last complete row of a log of numbers, in a time that does not grow with it. Empty if there is none."""
    if not path.exists():
        return {}
    with path.open("rb") as file:
        header = file.readline()
        file.seek(max(len(header), path.stat().st_size - TAIL_BYTES))
        lines = [header, *file.read().split(b"\n")[-2:-1]]
    return next(csv.DictReader(line.decode() for line in lines), {})


def checkpoint_step(path: Path) -> int:
    return int(path.stem.removeprefix("checkpoint-"))


@dataclass(frozen=True)
class Run:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    @property
    def fingerprint(self) -> str:
        return self.id.split("-")[1]

    def log(self, name: str) -> Path:
        return self.path / f"{name}.csv"

    @property
    def metrics_csv(self) -> Path:
        return self.log("metrics")

    @property
    def measure_csv(self) -> Path:
        return self.log("measure")

    @property
    def steps_csv(self) -> Path:
        return self.log("steps")

    @property
    def launch_folder(self) -> Path:
        """Console output and what else belongs to the machine and not to the result."""
        return self.path / "launch"

    @property
    def pack_link(self) -> Path:
        return self.launch_folder / "pack"

    @property
    def recorded_model(self) -> Path:
        """The Python files of the user's model that are kept with the logs. In a repository, only its own."""
        return self.path / "model"

    @property
    def frozen_model(self) -> Path:
        """All its modules, and the other files that it reads, which may be private. Workers import this copy."""
        return self.launch_folder / "model"

    @property
    def micro_batch_limit(self) -> Path:
        """Written after running out of memory, and valid until the next submission."""
        return self.launch_folder / "micro-batch"

    def duplicate_mark(self, job_id: str | None) -> Path:
        """Left by a job that found another one training the run."""
        return self.launch_folder / f"duplicate-{job_id}"

    def create(
        self, spec: RunSpec, data: DataRecord, parents: Sequence["Run"] = (), setup: Setup | None = None
    ) -> None:
        if not (self.path / "spec.json").exists():
            record = {
                "format": FORMAT,
                "spec": spec.as_given(),
                "resolved": spec.resolved(),
                "data": asdict(data),
                "parent": None,
            } | dict(zip(PARENT_FIELDS, (parent.id for parent in parents), strict=False))
            write_json(self.path / "spec.json", record | ({"setup": asdict(setup)} if setup else {}))

    def record(self) -> dict[str, Any]:
        record = read_json(self.path / "spec.json")
        check_format(self.path / "spec.json", record, FORMAT)
        return record

    def data(self) -> DataRecord:
        return DataRecord(**self.record()["data"])

    def setup(self) -> Setup | None:
        """Only a timing has one."""
        return Setup(**values) if (values := self.record().get("setup")) else None

    def result(self) -> dict[str, Any] | None:
        """Present once the run has finished or diverged."""
        path = self.path / "result.json"
        # Listing the folder, unlike a stat, is not answered from NFS's cache of missing names.
        return read_json(path) if self.path.is_dir() and path in self.path.iterdir() else None

    def lacks_weights(self) -> bool:
        """Whether it finished and only its logs are here, as in a clone of committed results."""
        return (self.result() or {}).get("state") == "finished" and not self.checkpoints()

    def finish(self, result: dict[str, Any]) -> None:
        write_json(self.path / "result.json", result)

    def source_digests(self) -> list[str]:
        """The versions of the user's model that count as this run's. Empty for other models."""
        path = self.path / "model.json"
        return list(read_json(path)["digests"]) if path.exists() else []

    def attempt_paths(self) -> list[Path]:
        return sorted(self.path.glob("attempts/*.json"))

    def _hosts_path(self, attempt: Path) -> Path:
        return self.launch_folder / f"hosts-{attempt.name}"

    def record_hosts(self, attempt: Path, hosts: Sequence[str]) -> None:
        """Apart from the attempt's record, which may be published."""
        write_json(self._hosts_path(attempt), {"hosts": list(dict.fromkeys(hosts))})

    def attempt(self, path: Path) -> dict[str, Any]:
        """An attempt's record, with its hosts where they are at hand."""
        hosts = self._hosts_path(path)
        return read_json(path) | (read_json(hosts) if hosts.exists() else {})

    def last_attempt(self) -> dict[str, Any] | None:
        paths = self.attempt_paths()
        return self.attempt(paths[-1]) if paths else None

    def was_simulated(self) -> bool:
        """Whether any of it ran on the tests' simulated GPU, whose times say nothing of any hardware."""
        devices = (device for path in self.attempt_paths() for device in read_json(path).get("devices", ()))
        return any(device.startswith("simulated") for device in devices)

    @property
    def scratch_link(self) -> Path:
        """Where the site keeps the checkpoints of an unfinished run, if not in its folder."""
        return self.launch_folder / "scratch"

    def checkpoint_path(self, step: int, final: bool = False) -> Path:
        folder = self.scratch_link if self.scratch_link.is_dir() and not final else self.path
        return folder / f"checkpoint-{step:09d}.pt"

    def saved_step(self) -> int:
        return max((checkpoint_step(path) for path in self.checkpoints()), default=0)

    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        return sorted([*self.path.glob(CHECKPOINTS), *self.scratch_link.glob(CHECKPOINTS)], key=checkpoint_step)

    def writing(self, patience_s: float = 10.0) -> AbstractContextManager[None]:
        """Be the run's only writer."""
        return locked(self.path / ".lock", patience_s, f"run {self.id} is being trained by another process")

    def has_writer(self) -> bool:
        return is_locked(self.path / ".lock")


@dataclass(frozen=True)
class Store:
    root: Path

    @property
    def launch_folder(self) -> Path:
        """Job scripts, their output and the frozen code."""
        return self.root / "launch"

    def run(self, run_id: str) -> Run:
        return Run(self.root / "runs" / run_id)

    def named_run(self, target: Path) -> Run | None:
        """The run with this folder, this id, or an id that starts so."""
        if target.exists():
            return Run(target.resolve()) if (target / "spec.json").exists() else None
        if not re.fullmatch(r"[0-9a-f]{4}[\w-]*", str(target)):
            return None
        ids = sorted(path.parent.name for path in self.root.glob(f"runs/{target}*/spec.json"))
        if len(ids) > 1 and str(target) != ids[0]:
            raise UserError(f"{target} is the start of several runs' ids: {', '.join(ids[:5])}")
        return self.run(ids[0]) if ids else None

    def find(self, spec_hash: str) -> list[Run]:
        """The spec's runs, one for each data set that it ran on, as of this store's first search."""
        return self._runs_by_hash.get(spec_hash, [])

    def timings(self) -> list[Run]:
        return [Run(path.parent) for path in sorted(self.root.glob("runs/*/timing.csv"))]

    @cached_property
    def _runs_by_hash(self) -> dict[str, list[Run]]:
        runs = defaultdict(list)
        for path in sorted(self.root.glob("runs/*/spec.json")):
            if not path.parent.name.endswith(AGAIN):
                runs[path.parent.name.partition("-")[0]].append(Run(path.parent))
        return runs
