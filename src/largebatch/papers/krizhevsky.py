"""Krizhevsky, "One weird trick for parallelizing convolutional neural networks" (arXiv 1404.5997v2)."""

from largebatch.papers import metrics, scaling
from largebatch.papers.metrics import FINAL_ERROR, FINAL_LOSS
from largebatch.papers.published import entries, published
from largebatch.papers.table import Cell, Claim, Contents, Paper, Scale
from largebatch.recipe import SGD, Schedule
from largebatch.spec import RunSpec

PAPER = Paper("krizhevsky", "Krizhevsky")
KEY = "krizhevsky2014"


def recipe(scale: Scale, batch: int = 128, dense_batch: int | None = None) -> RunSpec:
    """The batches are the paper's, which the small scale divides by four. Each kind of layer has a rate that is
    linear in its own batch."""
    divisor, epochs = (4, 8) if scale == "small" else (1, 90)
    milestones = (epochs / 4, epochs / 2, 3 * epochs / 4)
    spec = RunSpec(
        model="alexnet-one-tower",
        data="imagenet",
        batch=batch // divisor,
        ghost_batch=16,  # there is no BN, so this only lets eight ranks share 128 images
        dense_batch=dense_batch and dense_batch // divisor,
        epochs=epochs,
        loss="logistic",
        augmentation="fixed-crop",
        canvas="centre",
        image_size=224,
        optimizer=SGD(lr=0.01, lr_in_buffer=True, weight_decay=5e-4, no_decay=("bias",)),
        schedule=Schedule(
            scaling="linear", base_batch=128 // divisor, decay="step", milestones=milestones, factor=250 ** (-1 / 3)
        ),
    )
    if scale != "small":
        return spec
    tiny = {"model": "alexnet-tiny", "model_args": {"norm": "lrn"}, "data": "fashion-sample"}
    return spec.replace(**tiny, augmentation="none", canvas="squash", image_size=None)


@PAPER.defines("table1", "Table 1: the one-tower AlexNet as its batches grow")
def table1(scale: Scale) -> Contents:
    cells: list[Cell] = []
    time = ("time (s)", metrics.TRAINING_SECONDS) if scale == "small" else ("time (h)", metrics.TRAINING_HOURS)
    for entry in entries(KEY, "Table 1", metric="top1_error_pct"):
        batch, dense_batch = int(entry.about["batch"]), int(entry.about["fc_batch"])
        spec = recipe(scale, batch, dense_batch)
        row, seeds = f"batch {spec.batch}, dense layers {spec.dense_batch}", 3 if scale == "small" else 1
        series = "one batch" if batch == dense_batch else "small batch in the dense layers"
        loss, hours, speed_up = (
            published(KEY, "Table 1", metric=name, batch=batch, fc_batch=dense_batch)
            for name in ("cross_entropy", "train_time_h", "speedup")
        )
        gpus, group = int(entry.about["gpus"]), 4 if scale == "small" else spec.group
        timed = spec.replace(ghost_batch=group).timed(gpus, parallel="hybrid")
        one_gpu = (cells[0].row if cells else row, "speed-up")
        cells += [
            Cell(row, "cross-entropy", spec, seeds, FINAL_LOSS, loss, series),
            Cell(row, "top-1 error", spec, seeds, FINAL_ERROR, entry.published, series),
            Cell(row, time[0], timed, scaling.REPEATS, time[1], hours, series),
            Cell(row, "speed-up", timed, scaling.REPEATS, metrics.SPEED_UP, speed_up, series, relative_to=one_gpu),
        ]
    baseline, *_, one_batch, two_batches = cells[1::4]
    claims = (
        Claim("Eight times the batch raises the error", one_batch.place, baseline.place),
        Claim("A small batch in the dense layers wins some of it back", one_batch.place, two_batches.place),
    )
    note = f"Times are for hybrid parallelism, with a rank for every {baseline.spec.batch} images."
    return Contents(cells, claims, notes=(note + " The paper's are for K20s." * (scale == "paper"),))
