"""Commands that score weights and time the loader and the network."""

import json
import math
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from largebatch.api import Options
from largebatch.cli import display
from largebatch.cli.options import app, command, results_folder, site
from largebatch.data.decoded import offer
from largebatch.data.header import read_header
from largebatch.errors import UserError
from largebatch.launch.status import precision_text
from largebatch.spec import RunSpec
from largebatch.store import Run

bench = Typer(no_args_is_help=True, help="Measure speed on this machine.")
app.add_typer(bench, name="bench")

FOR_FILES = "For a file of weights"


class SplitName(StrEnum):
    train = "train"
    val = "val"


class Interpolation(StrEnum):
    bilinear = "bilinear"
    bicubic = "bicubic"


class PhotoAugmentation(StrEnum):
    resized_crop = "resized-crop"
    fixed_crop = "fixed-crop"


def _for_files(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=FOR_FILES)


def _find_run(target: Path, options: Options) -> Run:
    if not (run := options.store.named_run(target)):
        raise UserError(f"{target} is no run's folder, and no run's id in {display.short(options.store.root)}")
    if {"measure", "timing"} & set(run.record()["resolved"]):
        raise UserError(f"{target} trains nothing, so it has no weights")
    return run


def _json(flag: str, text: str | None, template: str = "{}") -> Any:
    try:
        return None if text is None else json.loads(template.format(text))
    except ValueError:
        raise UserError(f"cannot read {flag} {text}; `largebatch evaluate --help` shows its form") from None


def _errors(top1: float, top5: float) -> str:
    return f"top-1 error {top1:.2f}%, top-5 error {top5:.2f}%"


@command(site)
def evaluate(
    target: Annotated[Path, Argument(metavar="RUN|WEIGHTS", help="A run's folder or id, or a file of weights.")],
    options: Options,
    pack: Annotated[Path | None, Argument(metavar="[PACK]", help="By default, the run's own data.")] = None,
    split: Annotated[SplitName, Option(help="The images to score.")] = SplitName.val,
    classes: Annotated[Path | None, Option(metavar="FILE", help="The class of each output, one a line.")] = None,
    predictions: Annotated[
        Path | None, Option(metavar="FILE", help="Write the predictions: CSV, or COCO JSON.")
    ] = None,
    model: Annotated[str | None, _for_files("NAME", "Ours, torchvision's, or module:function.")] = None,
    model_args: Annotated[str | None, _for_files("JSON", 'Such as {"stride": "1x1"}.')] = None,
    image_size: Annotated[int | None, _for_files("N", "The side of the centre crop; by default 224.")] = None,
    resize: Annotated[int | None, _for_files("N", "The shorter edge before it; by default 8/7 of that.")] = None,
    interpolation: Annotated[str | None, _for_files("NAME", "bilinear (the default) or bicubic.")] = None,
    mean: Annotated[str | None, _for_files("R,G,B", "Of pixels scaled to 0..1; by default ImageNet's.")] = None,
    std: Annotated[str | None, _for_files("R,G,B", "Likewise.")] = None,
) -> None:
    """Score a run's final weights, or a .pt or .safetensors file, on a pack."""
    settings = {
        "model": model,
        "model_args": _json("--model-args", model_args),
        "image_size": image_size,
        "interpolation": interpolation,
        "mean": _json("--mean", mean, "[{}]"),
        "std": _json("--std", std, "[{}]"),
    }
    settings = {name: value for name, value in settings.items() if value is not None}
    if model and not target.exists():
        raise UserError(f"{target} does not exist")
    run = None if target.is_file() else _find_run(target, options)
    if run and (settings or resize is not None):
        flag = next(iter(settings), "resize").replace("_", "-")
        raise UserError(f"--{flag} is for a file of weights; a run has its own")
    if not run and options.data:
        raise UserError("--data is for a run's own data; a file of weights is scored on PACK")
    if not run and not (model and pack):
        raise UserError("a file of weights needs a pack and a model: largebatch evaluate WEIGHTS PACK --model NAME")

    from largebatch.measure import evaluate as scoring

    if run:
        subject = scoring.of_run(run, pack, options.profile().data, classes)
    else:
        assert pack is not None
        subject = scoring.of_file(target, pack, settings, resize, classes)
    with display.bar() as bar:
        row = bar.add_task("scoring", total=None)

        def progress(done: int, total: int) -> None:
            bar.update(row, completed=done, total=total)

        if subject.spec.detects:
            from largebatch.measure import detect

            found = detect.evaluate(subject, split.value, predictions, progress)
        else:
            score = scoring.evaluate(subject, split.value, progress)
    logged = run.result() if run and subject.own_data and split == SplitName.val else None
    if subject.spec.detects:
        print(f"{found['val_count']:,} {split.value} images: {precision_text(found)}")
        if logged:
            print(f"the run logged: {precision_text(logged)}")
        return
    print(f"{score.count:,} {split.value} images: {_errors(score.top1_error, score.top5_error)}, loss {score.loss:.4f}")
    if logged:
        print(f"the run logged: {_errors(logged['val_top1_error'], logged['val_top5_error'])}")
    if subject.classes is None:
        print("The outputs were taken to be the pack's classes in its order; --classes FILE gives another.")
    if predictions:
        score.write_predictions(predictions)


@command(results_folder)
def weights(
    run: Annotated[Path, Argument(metavar="RUN", help="A finished run's folder or id.")],
    file: Annotated[Path, Argument(help="A .pt or .safetensors file to write.")],
    options: Options,
) -> None:
    """Write a run's final weights as a plain state dict."""
    found = _find_run(run, options)
    if file.resolve() in found.checkpoints():
        raise UserError(f"{file} is the run's checkpoint. Name another file.")

    from largebatch.measure.weights import how_to_load, write_weights
    from largebatch.train.checkpoint import final_weights

    write_weights(final_weights(found), file)
    print(f"{file} loads into {how_to_load(RunSpec.parse(found.record()['spec']), found.data().classes)}")


@bench.command()
def loader(
    pack: Annotated[Path, Argument(help="A pack of photographs.")],
    augmentation: PhotoAugmentation = PhotoAugmentation.resized_crop,
    interpolation: Interpolation = Interpolation.bilinear,
    images: Annotated[int, Option(min=1, metavar="N", help="Images per pipeline and round.")] = 512,
    rounds: Annotated[int, Option(min=1, metavar="N", help="Turns that each pipeline takes.")] = 3,
) -> None:
    """Print images per CPU-second beside the stock pipeline's, and the cores that a GPU needs."""
    if read_header(pack).decoded:
        raise UserError(
            f"{pack} holds decoded pixels, and the stock pipeline reads image files. Name the original pack; with "
            "--augmentation fixed-crop its decoded copy is timed."
        )

    from largebatch.data.images import DECODER
    from largebatch.measure import loading

    spec = loading.recipe(augmentation.value, interpolation.value)
    rates = loading.against_stock(pack, spec, images, rounds)
    lines = [["", *rates], ["images per CPU-second", *(f"{rate.median:,.0f}" for rate in rates.values())]]
    for gpu, wanted in loading.GPU_RATES.items():
        cores = (str(math.ceil(wanted / rate.median)) for rate in rates.values())
        lines.append([f"cores for {wanted:,.0f} images/s: {gpu}", *cores])
    print(f"{augmentation.value}, {interpolation.value}; {DECODER}\n{display.columns(lines)}")
    print(f"largebatch loads {rates[loading.OURS].median / rates[loading.STOCK].median:.1f} times as fast.")
    if hint := offer(pack, spec.transform):
        print(hint)


@command(site, under=bench)
def allreduce(
    options: Options,
    ranks: Annotated[int | None, Option(min=2, max=64, metavar="N", help="By default two, or one per GPU.")] = None,
    kilobytes: Annotated[
        list[int] | None, Option(min=1, max=4_000_000, metavar="N", help="A message size. Repeatable.")
    ] = None,
    rounds: Annotated[int, Option(min=1, metavar="N", help="Turns that each algorithm takes.")] = 9,
) -> None:
    """Time the all-reduce algorithms beside the backend's own. Under srun or torchrun, it uses their ranks."""
    if options.data:
        raise UserError("--data does not apply: the all-reduce reads no data")

    from largebatch.launch.bench_ranks import bench_allreduce

    sizes = [1000 * count for count in kilobytes or (4, 256, 4000, 100_000)]
    if found := bench_allreduce(options.profile(), options.store.launch_folder, ranks, sizes, rounds):
        setting, timings = found
        backend = {each.bytes: each.median_s for each in timings if each.algorithm == "backend"}
        lines = [["kB", "algorithm", "median (ms)", "range (ms)", "speed against the backend"]]
        for each in timings:
            median, spread = f"{1e3 * each.median_s:.2f}", f"{1e3 * each.lowest_s:.2f} to {1e3 * each.highest_s:.2f}"
            lines.append(
                [
                    f"{each.bytes // 1000:,}",
                    each.algorithm,
                    median,
                    spread,
                    f"{backend[each.bytes] / each.median_s:.2f}",
                ]
            )
        print(f"{setting}\n{display.columns(lines)}")
