"""The sections of runs that train nothing: [measure] studies a parent's final weights, and [timing] times steps."""

from typing import Annotated, Literal

from pydantic import Field

from largebatch.settings import Settings

Algorithm = Literal["backend", "ring", "halving-doubling", "hierarchical"]
Parallelism = Literal["data", "hybrid", "towers"]
FORWARD_SHARE = 0.4  # of a training epoch's work, to score both splits


class Score(Settings):
    """Loss and error on the training and validation splits."""

    name: Literal["score"] = "score"

    @property
    def epochs_of_work(self) -> float:
        return FORWARD_SHARE


class Sharpness(Settings):
    """Keskar et al. 2017, metric 2.1."""

    name: Literal["sharpness"] = "sharpness"
    epsilon: float = Field(1e-3, gt=0)
    dimensions: int | None = Field(None, ge=1, le=1000)  # of a random subspace; None is the full space
    iterations: int = Field(10, ge=1, le=100)

    @property
    def epochs_of_work(self) -> float:
        return 1.5 * self.iterations


class Interpolation(Settings):
    """The score along a path that passes `parent` at 0 and `other_parent` at 1, from -1 to 2."""

    name: Literal["interpolation"] = "interpolation"
    path: Literal["linear", "curved"] = "linear"
    points: int = Field(25, ge=2, le=1000)

    @property
    def epochs_of_work(self) -> float:
        return FORWARD_SHARE * self.points


class Timing(Settings):
    """Steps of the run on this many ranks. Each round times them with loading, without, and with each rank alone."""

    ranks: int = Field(1, ge=1, le=1 << 20)
    all_reduce: Algorithm = "backend"
    parallel: Parallelism = "data"
    shares: tuple[Annotated[float, Field(gt=0)], ...] = ()  # in place of the profile's
    link_mbit: float | None = Field(None, ge=1, le=30_000)  # each connection is slowed to this rate
    warmup_steps: int = Field(5, ge=1, le=10_000)
    steps: int = Field(40, ge=1, le=10_000)
    rounds: int = Field(3, ge=1, le=1000)

    @property
    def steps_of_work(self) -> int:
        return 2 * self.warmup_steps + 3 * self.rounds * (self.steps + 1)


Measure = Score | Sharpness | Interpolation
MEASURES: dict[str, type[Measure]] = {"score": Score, "sharpness": Sharpness, "interpolation": Interpolation}
