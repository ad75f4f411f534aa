"""What a trial found, and the file in the results folder that keeps it. Nothing here imports torch."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, Self

from largebatch.errors import UserError
from largebatch.fast_paths import FastPath
from largebatch.files import check_format, read_json, write_json
from largebatch.store import Store, digest

FORMAT = 1

Outcome = Literal["kept", "wrong", "slower", "hung", "crashed"]
Key = dict[str, Any]  # all that a verdict depends on: the GPU, versions, network, shape and the paths to try


@dataclass(frozen=True)
class Verdict:
    path: FastPath
    outcome: Outcome
    detail: str
    before_s: float  # a pass with the paths that were kept before this one
    pass_s: float | None = None  # a pass with this one too, if it came that far

    def __str__(self) -> str:
        return f"{self.path} ({self.detail})"


@dataclass(frozen=True)
class Trial:
    key: Key
    verdicts: tuple[Verdict, ...]
    seconds: float  # that the trial took

    @property
    def kept(self) -> tuple[FastPath, ...]:
        return tuple(verdict.path for verdict in self.verdicts if verdict.outcome == "kept")

    @property
    def subject(self) -> str:
        """What was tried, in words."""
        shape = self.key["shape"]
        passes = f"{'accumulated ' * shape['accumulates']}passes of {shape['images']} in {shape['number_type']}"
        return f"{self.key['network']['model']}, {passes}{', compiled' * shape['compiled']}, on {self.key['gpu']}"

    def write(self, store: Store) -> None:
        write_json(trial_path(store, self.key), {"format": FORMAT, **asdict(self)})

    @classmethod
    def read(cls, path: Path) -> Self:
        record = read_json(path)
        check_format(path, record, FORMAT)
        return cls(record["key"], tuple(Verdict(**values) for values in record["verdicts"]), record["seconds"])


def verdict_folder(store: Store) -> Path:
    return store.root / "fast-paths"


def trial_path(store: Store, key: Key) -> Path:
    return verdict_folder(store) / f"trial-{digest(key)}.json"


def trial_paths(store: Store) -> list[Path]:
    # Listing the folder, unlike a stat, is not answered from NFS's cache of missing names.
    return sorted(verdict_folder(store).glob("trial-*.json"))


def find_trial(store: Store, key: Key) -> Trial | None:
    """A file that cannot be read counts as none, and the next trial replaces it."""
    path = trial_path(store, key)
    with suppress(UserError):
        return Trial.read(path) if path in trial_paths(store) else None
    return None
