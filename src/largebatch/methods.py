"""The `sync` setting of a spec: how workers are combined, where that is not the exact sum of their gradients."""

from typing import Literal, Self

from pydantic import Field, model_validator

from largebatch.settings import Settings

MAX_WORKERS = 64  # a checkpoint holds each one's state
ONE_BIT_COLUMN = 1024  # consecutive values of one tensor, which share their two means


class Compression(Settings):
    name: Literal["16-bit"] = "16-bit"
    type: Literal["bfloat16", "float16"] = "bfloat16"

    @property
    def workers(self) -> None:
        return None


class _OfWorkers(Settings):
    """Its arithmetic depends on the number of workers, so that is part of the experiment."""

    workers: int = Field(ge=2, le=MAX_WORKERS)


class OneBit(_OfWorkers):
    name: Literal["1-bit"] = "1-bit"
    exact_steps: int = Field(0, ge=0)  # at the start


class ParameterAveraging(_OfWorkers):
    name: Literal["parameter-averaging"] = "parameter-averaging"


class ModelAveraging(_OfWorkers):
    name: Literal["model-averaging"] = "model-averaging"
    every: int = Field(ge=1)  # steps


class BlockMomentum(_OfWorkers):
    """The defaults are CNTK's."""

    name: Literal["block-momentum"] = "block-momentum"
    every: int = Field(ge=1)
    momentum: float | None = Field(None, ge=0, lt=1)  # by default, 1 - 1 / workers
    rate: float = Field(1.0, gt=0)
    nesterov: bool = True
    reset_momentum: bool = True  # the workers' own, after each block


class Server(Settings):
    name: Literal["parameter-server"] = "parameter-server"

    @property
    def workers(self) -> None:
        return None


class AsynchronousServer(_OfWorkers):
    name: Literal["asynchronous"] = "asynchronous"
    max_staleness: int | None = None  # in updates

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_staleness is not None and self.max_staleness < self.workers - 1:
            raise ValueError(
                f"max_staleness must be at least {self.workers - 1}: of {self.workers} workers that start from the "
                "same weights, the last comes after that many updates"
            )
        return self


Method = Compression | OneBit | ParameterAveraging | ModelAveraging | BlockMomentum | Server | AsynchronousServer
METHODS: dict[str, type[Method]] = {
    "16-bit": Compression,
    "1-bit": OneBit,
    "parameter-averaging": ParameterAveraging,
    "model-averaging": ModelAveraging,
    "block-momentum": BlockMomentum,
    "parameter-server": Server,
    "asynchronous": AsynchronousServer,
}
