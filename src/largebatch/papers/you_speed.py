"""You et al. on time: the report's Tables 8 to 11, and the account of cost in "ImageNet Training in Minutes"."""

from dataclasses import replace

from largebatch.papers import goyal, metrics, scaling, you
from largebatch.papers.plots import Points
from largebatch.papers.published import entries, published
from largebatch.papers.table import Cell, Claim, Contents, Definition, Scale
from largebatch.papers.you import MINUTES, PAPER, REPORT
from largebatch.papers.you_recipes import Setting
from largebatch.spec import RunSpec

GPUS = (4, 8)
NOTES = ("The report's times are for the P100s of one DGX-1.",)
TARGET_ACCURACY = {"paper": 72.0, "small": 83.0}


def _timed(source: str, scale: Scale) -> dict[tuple[int, int], tuple[str, RunSpec]]:
    """By the report's batch and GPUs: their name at this scale, and the timing."""
    ranks = {gpus: gpus // 4 if scale == "small" else gpus for gpus in GPUS}
    return {
        (int(entry.about["batch"]), gpus): (
            scaling.ranks_text(count, scale),
            Setting.of(entry).spec(scale).timed(count),
        )
        for entry in you.accuracies(REPORT, source)
        for gpus, count in ranks.items()
    }


def _speeds(name: str, title: str, source: str) -> Definition:
    def contents(scale: Scale) -> Contents:
        cells = you.cells_of(you.accuracies(REPORT, source), scale)
        rows = {cell.spec.batch: cell.row for cell in cells}
        for (batch, gpus), (where, spec) in _timed(source, scale).items():
            for unit, metric, printed in (
                ("images/s", metrics.THROUGHPUT, "images_per_s"),
                ("time (s)", metrics.TRAINING_SECONDS, "train_time_s"),
            ):
                value = published(REPORT, source, batch=batch, gpus=gpus, metric=printed)
                cells.append(Cell(rows[spec.batch], f"{where}, {unit}", spec, scaling.REPEATS, metric, value, where))
        return Contents(cells, plots=(Points(),), notes=NOTES * (scale == "paper"))

    return PAPER.defines(name, title)(contents)


def _speed_ups(name: str, title: str, source: str, speeds: str) -> Definition:
    def contents(scale: Scale) -> Contents:
        timed, cells = _timed(speeds, scale), {}
        for (batch, gpus), (where, spec) in timed.items():
            row = f"batch {spec.batch}, {where}"
            cells[batch, gpus] = Cell(row, "images/s", spec, scaling.REPEATS, metrics.THROUGHPUT, series=where)
        ratios = []
        for entry in entries(REPORT, source):
            about = {name: int(entry.about[name]) for name in entry.about if name.endswith(("batch", "gpus"))}
            own, other = (cells[about[f"{which}batch"], about[f"{which}gpus"]] for which in ("", "relative_to_"))
            column = "against " + ("half the ranks" if own.spec.batch == other.spec.batch else "the small batch")
            ratio = replace(own, column=column, metric=metrics.SPEED_UP, published=entry.published)
            ratios.append(replace(ratio, relative_to=other.place, series=f"{own.series}, {column}"))
        text = "On the most ranks, the large batch is the faster"
        claim = Claim(text, cells[4096, 8].place, cells[512, 8].place)
        return Contents([*cells.values(), *ratios], (claim,), (Points(),), NOTES * (scale == "paper"))

    return PAPER.defines(name, title)(contents)


table8 = _speeds("table8", "Table 8: AlexNet-BN's speed at a small and a large batch", "Table 8")
table9 = _speed_ups("table9", "Table 9: AlexNet-BN's speed-ups", "Table 9", "Table 8")
table10 = _speeds("table10", "Table 10: AlexNet's speed at a small and a large batch", "Table 10")
table11 = _speed_ups("table11", "Table 11: AlexNet's speed-ups", "Table 11", "Table 10")


def _alexnet(scale: Scale) -> RunSpec:
    return Setting.of(you.accuracies(REPORT, "Table 10")[0]).spec(scale)


@PAPER.defines("figure-throughput", "AlexNet's throughput against batch size on one device")
def figure_throughput(scale: Scale) -> Contents:
    cells = []
    for batch in goyal.doublings(8, 1024 if scale == "small" else 4096):
        spec = _alexnet(scale).replace(batch=batch, ghost_batch=min(batch, 32)).timed(1, steps=20)
        for column in ("images/s", "without loading"):
            cells.append(Cell(f"batch {batch}", column, spec, scaling.REPEATS, scaling.THROUGHPUT[column]))
    return Contents(cells, plots=(Points(),))


@PAPER.defines("minutes-table2", "Minutes, Table 2: iterations, time, operations and communication as the batch grows")
def minutes_table2(scale: Scale) -> Contents:
    columns = {
        "iterations": metrics.ITERATIONS,
        "iteration (ms)": metrics.STEP_TIME,
        "time (s)": metrics.TRAINING_SECONDS,
        "PFLOP": metrics.OPERATIONS,
        "gradients (GB)": metrics.GRADIENT_VOLUME,
        "message rounds": metrics.MESSAGE_ROUNDS,
    }
    values = {int(entry.about["gpus"]): entry.published for entry in entries(MINUTES, "Table 2")}
    base = _alexnet(scale)
    ranks = [min(gpus, 256) if scale == "small" else gpus for gpus in values]
    cells = [
        replace(
            cell, x=None, published=values.get(cell.spec.batch // base.batch) if cell.column == "iterations" else None
        )
        for cell in scaling.cells_over_ranks(scaling.weak(base, ranks, base.batch), columns, scale)
    ]
    logarithmic = tuple(columns[name].name for name in ("iterations", "time (s)", "gradients (GB)"))
    notes = ("For AlexNet. The paper rounds ImageNet to 1,280,000 images.",) * (scale == "paper")
    return Contents(cells, plots=(Points(logarithmic=logarithmic),), notes=notes)


@PAPER.defines("figure-epochs", "epochs and steps to a target accuracy against batch size")
def figure_epochs(scale: Scale) -> Contents:
    cells = [
        replace(cell, column=name, metric=metrics.to_target(column, TARGET_ACCURACY[scale]), published=None)
        for cell in you.table7.contents(scale).cells
        for name, column in (("epochs", "epoch"), ("steps", "step"))
    ]
    note = "These are the runs of you-table7. Their rate decays over a fixed number of epochs, so none is early."
    return Contents(cells, plots=(Points(logarithmic=("step_to_target",)),), notes=(note,))
