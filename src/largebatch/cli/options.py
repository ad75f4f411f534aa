"""The application, and the options that its commands share."""

import functools
import inspect
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Argument, Option

import largebatch
from largebatch.api import Guards, Options, Wishes
from largebatch.errors import UserError

T = TypeVar("T")
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Names = Annotated[
    list[str],
    Argument(metavar="NAME...", help="Tables (see `list`), Python files that define tables, run files or run ids."),
]


class ScaleName(StrEnum):
    paper = "paper"
    small = "small"
    smoke = "smoke"


class AlgorithmName(StrEnum):
    backend = "backend"
    ring = "ring"
    halving_doubling = "halving-doubling"
    hierarchical = "hierarchical"


class ParallelName(StrEnum):
    data = "data"
    hybrid = "hybrid"
    towers = "towers"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(largebatch.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Large-batch training grids: plan, launch on SLURM or here, and rebuild the papers' tables."""


ResultsOption = Annotated[Path, Option(metavar="DIR", help="The results folder.")]


def results_folder(results: ResultsOption = Path("results")) -> dict[str, Any]:
    return {"results": results}


def site(
    cluster: Annotated[
        Path | None, Option(metavar="FILE", help="A cluster profile. Without one, runs are local.")
    ] = None,
    data: Annotated[list[str] | None, Option(metavar="NAME=PACK", help="The pack for a data name. Repeatable.")] = None,
    results: ResultsOption = Path("results"),
) -> dict[str, Any]:
    packs = {}
    for text in data or ():
        name, _, path = text.partition("=")
        if not name or not path:
            raise UserError(f"--data {text}: write NAME=PACK, such as imagenet={text}")
        if name in packs:
            raise UserError(f"--data names {name} twice")
        packs[name] = Path(path).expanduser()
    return {"cluster": cluster, "data": packs, "results": results}


ScaleOption = Annotated[ScaleName, Option(help="The published experiment, a small one, or two steps.")]
SeedsOption = Annotated[int | None, Option(min=1, metavar="N", help="Seeds per cell, or per run file.")]


def view(scale: ScaleOption = ScaleName.paper, seeds: SeedsOption = None) -> dict[str, Any]:
    """For commands that show whole tables."""
    return {"scale": scale.value, "seeds": seeds}


def selection(
    scale: ScaleOption = ScaleName.paper,
    only: Annotated[str | None, Option(metavar="TEXT", help="Run only cells whose row or column holds this.")] = None,
    seeds: SeedsOption = None,
) -> dict[str, Any]:
    return view(scale, seeds) | {"only": only}


def wishes(
    ranks: Annotated[int | None, Option(metavar="N", help="Processes (GPUs) per run.")] = None,
    micro_batch: Annotated[int | None, Option(metavar="N", help="The most images per forward pass.")] = None,
    compile: Annotated[
        bool | None, Option("--compile/--no-compile", help="By default, only long runs on GPUs compile.")
    ] = None,
    loader_workers: Annotated[int | None, Option(min=0, metavar="N", help="Loading processes per rank.")] = None,
    checkpoint_steps: Annotated[int | None, Option(min=1, metavar="N", help="Also save every N steps.")] = None,
    stop_after: Annotated[int | None, Option(min=1, metavar="STEPS", help="Pause each run at this step.")] = None,
    all_reduce: Annotated[AlgorithmName, Option(help="How the ranks sum their gradients.")] = AlgorithmName.backend,
    parallel: Annotated[
        ParallelName, Option(help="Split the batch, the dense layers too, or two towers.")
    ] = ParallelName.data,
) -> dict[str, Any]:
    return {
        "wishes": Wishes(
            ranks, micro_batch, compile, loader_workers, checkpoint_steps, stop_after, all_reduce.value, parallel.value
        )
    }


def guards(
    max_gpu_hours: Annotated[
        float | None, Option(min=0, metavar="HOURS", help="Refuse a grid that needs more.")
    ] = None,
    same_model: Annotated[
        bool, Option("--same-model", help="The edit to your model's source changes nothing.")
    ] = False,
) -> dict[str, Any]:
    return {"guards": Guards(max_gpu_hours, same_model)}


def refuse_guards(given: Guards, needed: str) -> None:
    """Where nothing is launched, they would guard nothing."""
    if given != Guards():
        raise UserError(f"{'--same-model' if given.same_model else '--max-gpu-hours'} applies only with {needed}")


def listed(option: str, text: str | None, read: Callable[[str], T], example: str) -> tuple[T, ...]:
    try:
        return tuple(map(read, (text or "").replace(",", " ").lower().split()))
    except ValueError:
        raise UserError(f"{option} {text}: write it as {example}") from None


def command(
    *groups: Callable[..., dict[str, Any]], under: typer.Typer = app
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a command that also takes the options of `groups`, and gets them as `options` and `guards`."""

    def register(function: Callable[..., None]) -> Callable[..., None]:
        shared = {group: inspect.signature(group).parameters for group in groups}

        @functools.wraps(function)
        def call(**values: Any) -> None:
            parsed: dict[str, Any] = {}
            for group, names in shared.items():
                parsed |= group(**{name: values.pop(name) for name in names})
            if "guards" in parsed:
                values["guards"] = parsed.pop("guards")
            function(options=Options(**parsed), **values)

        own = [
            each for each in inspect.signature(function).parameters.values() if each.name not in ("options", "guards")
        ]
        parameters = own + [each for names in shared.values() for each in names.values()]
        vars(call)["__signature__"] = inspect.Signature(parameters)
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        under.command()(call)
        return function

    return register
