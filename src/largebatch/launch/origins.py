"""Which commands asked for a queued run, so that `cancel` finds its job after the run file or table has changed."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass

from largebatch.files import read_json, write_json
from largebatch.store import Run

FILE = "origins.json"


@dataclass(frozen=True)
class Origin:
    target: str  # an absolute path, or a table's name
    scale: str
    selection: str = ""  # the options that narrow or redirect the target

    def covers(self, other: "Origin") -> bool:
        """Without options, a target stands for all that was submitted from it."""
        return (self.target, self.scale) == (other.target, other.scale) and self.selection in ("", other.selection)


def recorded(run: Run) -> list[Origin]:
    path = run.launch_folder / FILE
    return [Origin(**values) for values in read_json(path)["origins"]] if path.exists() else []


def record(run: Run, origins: Iterable[Origin]) -> None:
    write_json(run.launch_folder / FILE, {"origins": [asdict(origin) for origin in dict.fromkeys(origins)]})
