"""Goyal et al., section 5.5: time against GPUs, with 32 images on each."""

from collections.abc import Mapping
from dataclasses import replace

from largebatch.papers import goyal, metrics, scaling
from largebatch.papers.metrics import Metric
from largebatch.papers.published import Published, published
from largebatch.papers.table import Cell, Claim, Contents, Scale

GPUS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 352)  # the paper starts at 8; the others give a small site something to time
SMALL_RANKS = (1, 2, 4, 8, 16)
NOTE = "The paper's values are from its text, which rounds them, for P100s on 50 Gbit Ethernet."


def _contents(
    scale: Scale, columns: Mapping[str, Metric], values: Mapping[tuple[int, str], Published | None]
) -> Contents:
    if scale == "small":
        timings = scaling.weak(goyal.recipe(scale).replace(model_args={"width": 64}), SMALL_RANKS, steps=20)
    else:
        timings = scaling.weak(goyal.recipe(scale), GPUS)
    cells = scaling.cells_over_ranks(timings, columns, scale, baseline=0 if scale == "small" else GPUS.index(8))

    def compared(cell: Cell) -> Cell:
        return replace(cell, published=values.get((cell.spec.groups, cell.column)))

    return Contents(list(map(compared, cells)), plots=(scaling.AGAINST_RANKS,), notes=(NOTE,) * (scale == "paper"))


@goyal.PAPER.defines("figure7", "Figure 7: time per iteration and per epoch against GPUs")
def figure7(scale: Scale) -> Contents:
    columns = {"iteration (ms)": metrics.STEP_TIME, "rise (%)": metrics.STEP_TIME_RISE, "epoch (s)": metrics.EPOCH_TIME}
    minutes = published(goyal.KEY, "Figure 7 (text)", metric="epoch_time_min")
    values = {
        (8, "epoch (s)"): minutes and replace(minutes, printed=f"{60 * minutes.value:g}"),
        (352, "epoch (s)"): published(goyal.KEY, "Figure 7 (text)", metric="epoch_time_s"),
        (352, "rise (%)"): published(goyal.KEY, "Figure 7 (text)", metric="iteration_time_increase_pct"),
    }
    return _contents(scale, columns | {f"{part} (ms)": each for part, each in scaling.SPLIT.items()}, values)


@goyal.PAPER.defines("figure8", "Figure 8: throughput against GPUs")
def figure8(scale: Scale) -> Contents:
    made = _contents(scale, scaling.THROUGHPUT, {(352, "efficiency (%)"): published(goyal.KEY, "Figure 8 (text)")})
    claim = Claim("On 352 GPUs the efficiency is above 85%", made.cells[-1].place, None, 85)
    return made if scale == "small" else replace(made, claims=(claim,))
