"""Table 3 of Goyal et al.: Mask R-CNN from large-batch features, and the linear scaling rule for Mask R-CNN itself."""

from largebatch.catalogue import DATA_SETS
from largebatch.papers.metrics import Metric
from largebatch.papers.plots import Curves, Points, Quantity
from largebatch.papers.published import published
from largebatch.papers.table import Cell, Claim, Contents, Scale
from largebatch.recipe import SGD, Schedule
from largebatch.spec import RunSpec

METRICS = {
    kind: Metric(f"{kind}_ap", f"{kind} AP (%)", f"{kind} AP (%) after the last epoch", f"val_{kind}_ap", decimals=1)
    for kind in ("box", "mask")
}
CURVES = Curves(quantities=(Quantity("AP (%)", (("val_box_ap", "box"), ("val_mask_ap", "mask"))),))
KEY = "goyal2017"
SAME_AP = 0.5  # points. The paper calls gaps of up to 0.2 no loss, and those of 0.7 and 0.8 at 16k a loss.
PER_GPU = 2
# The schedule of Mask R-CNN (arXiv 1703.06870, section 3.1), in steps of 16 images. The warm-up is Detectron's.
STEPS, DROP_STEP, WARMUP_STEPS = 160_000, 120_000, 500


def recipe(parent: RunSpec, scale: Scale, batch: int | None = None) -> RunSpec:
    """The rate follows the batch by the linear scaling rule. Durations are in epochs, so the steps follow it too."""
    counts = DATA_SETS["coco"].counts
    assert counts
    epochs_per_step = 16 / counts[0]
    spec = RunSpec(
        model="mask-rcnn-tiny" if scale == "small" else "mask-rcnn",
        parent=parent,
        data="coco",
        batch=16,
        ghost_batch=PER_GPU,
        epochs=round(STEPS * epochs_per_step),
        optimizer=SGD(lr=0.0025, weight_decay=1e-4, no_decay=("bias",)),
        schedule=Schedule(
            scaling="linear",
            base_batch=PER_GPU,
            warmup="gradual",
            warmup_epochs=WARMUP_STEPS * epochs_per_step,
            decay="step",
            milestones=(DROP_STEP * epochs_per_step,),
        ),
    )
    if scale == "small":
        spec = spec.replace(
            data="fashion-scenes",
            batch=8,
            epochs=4,
            optimizer={"lr": 0.01},
            schedule={"warmup_epochs": 0.5, "milestones": (3,)},
        )
    spec = spec.replace(batch=batch or spec.batch)
    return spec.replace(schedule={"warmup_from": spec.rates.peak / 3})


def _cells(row: str, spec: RunSpec, seeds: int, table: str, batch: int) -> list[Cell]:
    values = {kind: published(KEY, table, batch=batch, metric=f"{kind}_ap_pct") for kind in METRICS}
    return [Cell(row, f"{kind} AP", spec, seeds, metric, values[kind], x=batch) for kind, metric in METRICS.items()]


def _keeps(text: str, row: str, baseline: str) -> tuple[Claim, ...]:
    return tuple(
        Claim(f"{text} the {column}, to within {SAME_AP} points", (row, column), (baseline, column), -SAME_AP)
        for column in ("box AP", "mask AP")
    )


def transfer(classifiers: list[Cell], scale: Scale, large_batch: int) -> Contents:
    """Each of these cells, of which the first is the baseline, with the detector that starts from its runs."""
    cells = []
    for each in classifiers:
        cells += [each, *_cells(each.row, recipe(each.spec, scale), each.seeds, "Table 3a", each.spec.batch)]
    large = next(each.row for each in classifiers if each.spec.batch == large_batch)
    claims = _keeps(f"Pre-training at batch {large_batch} keeps", large, classifiers[0].row)
    return Contents(cells, claims, (Points(x_label="pre-training batch size (images)"),))


def linear_scaling(classifier: RunSpec, scale: Scale) -> Contents:
    cells = []
    for gpus in (1, 2, 4, 8):
        spec = recipe(classifier, scale, PER_GPU * gpus)
        row = f"{gpus} GPU{'s' * (gpus > 1)}, batch {spec.batch}, rate {spec.rates.peak:g}"
        cells += _cells(row, spec, 3 if scale == "small" else 1, "Table 3b", spec.batch)
    return Contents(cells, _keeps("Eight times the batch keeps", cells[-1].row, cells[0].row), (Points(), CURVES))
