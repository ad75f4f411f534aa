"""The files through which `doctor` and the ranks of its job talk."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

from largebatch.files import make_untracked, read_json, write_json
from largebatch.placement import Placement
from largebatch.profile import Profile

Verdict = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Visit:
    """One job's instructions, in a folder of its own."""

    folder: Path
    profile: Profile
    placement: Placement
    requirements: list[str]  # largebatch's own, which a frozen copy of the code does not know
    timeout_s: float  # for each check

    @property
    def lock(self) -> Path:
        """Held by the command while the job runs."""
        return self.folder / "held.lock"

    @property
    def log(self) -> Path:
        return self.folder / "job.log"

    def write(self) -> None:
        values: dict[str, object] = {
            "profile": self.profile.model_dump(mode="json"),
            "placement": asdict(self.placement),
        }
        values |= {"requirements": self.requirements, "timeout_s": self.timeout_s}
        make_untracked(self.folder.parent)
        write_json(self.folder / "visit.json", values, private=True)  # the profile's environment may hold secrets

    @classmethod
    def read(cls, folder: Path) -> Self:
        values = read_json(folder / "visit.json")
        return cls(folder, Profile.parse(values.pop("profile")), Placement(**values.pop("placement")), **values)


@dataclass
class RankRecord:
    """Written before each check, so that it tells where a rank was when it hung or died."""

    rank: int
    host: str
    cores: list[int]
    packages: str | None = None
    gpu: str | None = None  # its UUID
    packs: dict[str, str] = field(default_factory=dict)  # fingerprints by name
    can_connect: bool | None = None  # None until its own checks are done
    checks_begun: int = 0
    unfinished: Finding | None = None  # what holds if the current check never ends
    findings: list[Finding] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        write_json(folder / f"rank-{self.rank}.json", asdict(self))


def read_records(folder: Path) -> list[RankRecord]:
    records = []
    for path in folder.glob("rank-*.json"):
        values = read_json(path)
        values["unfinished"] = values["unfinished"] and Finding(**values["unfinished"])
        values["findings"] = [Finding(**finding) for finding in values["findings"]]
        records.append(RankRecord(**values))
    return sorted(records, key=lambda record: record.rank)
