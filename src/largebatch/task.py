"""All that a worker is told: a run, and where and how far to train it."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from largebatch.placement import Placement
from largebatch.profile import Site
from largebatch.spec import RunSpec
from largebatch.store import Run


def digest_of(weights: Path) -> str:
    """What stands for a file of weights in a spec, which holds no paths."""
    with weights.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"


def backbone_link(run: Run) -> Path:
    """By it, a run that is named by its folder finds its outside weights."""
    return run.launch_folder / "backbone"


@dataclass(frozen=True)
class Task:
    spec: RunSpec
    run: Run
    pack: Path
    placement: Placement
    module_folders: tuple[Path, ...] = ()
    parents: tuple[Run, ...] = ()
    stop_after: int | None = None  # pause once this many steps are done
    checkpoint_steps: int | None = None  # besides the checkpoints that the clock calls for
    site: Site = field(default_factory=Site)
    code: dict[str, str | None] = field(default_factory=dict)  # its commit, digest and uncommitted diff
    backbone: Path | None = None  # the file whose digest is the spec's `backbone`
    pack_fingerprint: str | None = None  # as it was when the run was planned
    model_files: tuple[str, ...] = ()  # that the run file declares, relative to a module folder or absolute

    @property
    def settled(self) -> bool:
        """Whether the run has come as far as this task asks."""
        return self.run.result() is not None or self.run.saved_step() >= (self.stop_after or math.inf)

    def to_json(self) -> str:
        plain = {
            "spec": self.spec.as_given(),
            "run": self.run.path,
            "placement": asdict(self.placement),
            "parents": [parent.path for parent in self.parents],
            "site": self.site.model_dump(mode="json"),
        }
        return json.dumps(vars(self) | plain, default=str)

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        rich = {
            "spec": RunSpec.parse(values["spec"]),
            "run": Run(Path(values["run"])),
            "pack": Path(values["pack"]),
            "placement": Placement(**values["placement"] | {"shares": tuple(values["placement"]["shares"])}),
            "module_folders": tuple(map(Path, values["module_folders"])),
            "model_files": tuple(values["model_files"]),
            "parents": tuple(Run(Path(path)) for path in values["parents"]),
            "backbone": Path(values["backbone"]) if values.get("backbone") else None,
            "site": Site.parse(values["site"]),
        }
        return cls(**values | rich)
