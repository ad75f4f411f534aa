"""The command that answers "how many GPUs, and which batch size?"."""

from typing import Annotated

from typer import Option

from largebatch import api
from largebatch.api import Guards, Options
from largebatch.cli import display, grids
from largebatch.cli.options import Names, command, guards, listed, refuse_guards, selection, site, wishes
from largebatch.errors import UserError
from largebatch.launch.predict import Prediction


def _text(prediction: Prediction, least_efficiency: float, unit: str) -> str:
    parts = ["step (ms)", "compute", "communication", "loading"]
    lines = [[f"{unit}s", "nodes", *parts, "time to train", "efficiency", f"{unit}-hours", ""]]
    best = prediction.recommended(least_efficiency)
    for each in prediction.forecasts:
        times = (f"{1e3 * seconds:,.1f}" for seconds in (each.step.total_s, *vars(each.step).values()))
        totals = (display.duration(each.train_s), f"{each.efficiency:.0%}", display.hours(each.gpu_hours))
        remark = "recommended" if each is best else "" if each.available else "more than a run may take here"
        lines.append([str(each.ranks), str(each.nodes), *times, *totals, remark])
    spec = prediction.spec
    heading = f"{prediction.label}: {spec.model}, batch {spec.batch}, {spec.epochs} epochs"
    advice = f"Recommended: --ranks {best.ranks}, the fastest with at least {least_efficiency:.0%} efficiency."
    return "\n".join([heading, display.columns(lines), advice, f"Predicted, with {prediction.basis}."])


@command(selection, site, wishes, guards)
def predict(
    names: Names,
    options: Options,
    guards: Guards,
    measure: Annotated[bool, Option("--measure", help="First time a few steps on the site, and wait.")] = False,
    batches: Annotated[str | None, Option(metavar="N,N", help="Batch sizes, in place of the run's own.")] = None,
    efficiency: Annotated[float, Option(min=0, max=100, metavar="PERCENT", help="The least to recommend.")] = 80,
) -> None:
    """Predict time to train, efficiency and GPU-hours on each number of GPUs, and recommend one."""
    sizes = listed("--batches", batches, int, "256,8192")
    for name in ("ranks", "checkpoint_steps", "stop_after"):
        if getattr(options.wishes, name) is not None:
            raise UserError(f"--{name.replace('_', '-')} does not apply: predict covers whole runs on any ranks")
    if measure:
        grids.run_to_end(api.plan_timings(names, options), guards)
    else:
        refuse_guards(guards, "--measure")
    predictions = api.predict(names, options, sizes)
    unit = "GPU" if options.profile().gpus_per_node else "rank"
    print("\n\n".join(_text(each, efficiency / 100, unit) for each in predictions))
    print("\nTimes leave out validation, checkpoints and the queue.")
    if not measure and any("assumed" in each.basis for each in predictions):
        print("Assumed values can be off severalfold. --measure replaces them with timings.")
