"""Goyal et al., "Accurate, Large Minibatch SGD: Training ImageNet in 1 Hour" (arXiv 1706.02677v2)."""

from dataclasses import replace

from largebatch.papers import mask_rcnn
from largebatch.papers.metrics import MEDIAN_ERROR
from largebatch.papers.plots import TRAINING_ERROR, Curves, Points
from largebatch.papers.published import Published, published
from largebatch.papers.table import Cell, Claim, Contents, Paper, Scale
from largebatch.recipe import SGD, Schedule
from largebatch.spec import RunSpec

PAPER = Paper("goyal", "Goyal et al.")
KEY = "goyal2017"
COLUMN = "top-1 error"
SAME_ERROR = 0.5  # points. The paper calls its gap of 0.14 a match, and its gap of 1.2 at 16k a failure.


def recipe(scale: Scale) -> RunSpec:
    """The small-batch baseline of section 5.1. Its rate follows the batch by the linear scaling rule."""
    paper = RunSpec(
        model="resnet-50",
        data="imagenet",
        batch=256,
        ghost_batch=32,
        epochs=90,
        augmentation="resized-crop",
        interpolation="bicubic",
        optimizer=SGD(lr=0.1, nesterov=True, weight_decay=1e-4, no_decay=("norm",)),
        # `at_batch` turns the warm-up on.
        schedule=Schedule(
            scaling="linear", base_batch=256, warmup="none", warmup_epochs=5, decay="step", milestones=(30, 60, 80)
        ),
    )
    if scale != "small":
        return paper
    return paper.replace(
        model="resnet-tiny",
        data="fashion-sample",
        batch=64,
        epochs=12,
        augmentation="none",
        optimizer={"lr": 0.025},
        schedule={"base_batch": 64, "warmup_epochs": 2, "milestones": (4, 8, 10)},
    )


def large_batch(scale: Scale) -> int:
    return 1024 if scale == "small" else 8192


def at_batch(base: RunSpec, batch: int, warmup: str = "gradual") -> RunSpec:
    """Batches above the base one warm up from its rate, for the `warmup_epochs` of its schedule."""
    kind = warmup if batch > base.batch else "none"
    return base.replace(batch=batch, schedule={"warmup": kind})


def _cell(row: str, spec: RunSpec, scale: Scale, value: Published | None, series: str | None = None) -> Cell:
    return Cell(row, COLUMN, spec, 3 if scale == "small" else 5, MEDIAN_ERROR, value, series)


def _matches(text: str, cell: Cell, baseline: Cell) -> Claim:
    return Claim(f"{text}, to within {SAME_ERROR} points", baseline.place, cell.place, -SAME_ERROR)


def _beats(text: str, cell: Cell, other: Cell) -> Claim:
    return Claim(text, other.place, cell.place)


def _against_baseline(baseline: Cell) -> Curves:
    return Curves(suffix="", quantities=(TRAINING_ERROR,), panels="row", reference=baseline.row)


@PAPER.defines("table1", "Table 1: warm-up at a large batch")
def table1(scale: Scale) -> Contents:
    base, large = recipe(scale), large_batch(scale)
    value = published(KEY, "Table 1", batch=256)
    cells = [_cell(f"batch {base.batch}, baseline", base, scale, value, "baseline")]
    for kind, name in (("none", "no warm-up"), ("constant", "constant warm-up"), ("gradual", "gradual warm-up")):
        value = published(KEY, "Table 1", batch=8192, warmup=kind)
        cells.append(_cell(f"batch {large}, {name}", at_batch(base, large, kind), scale, value, name))
    baseline, unwarmed, constant, gradual = cells
    claims = (
        _matches("Gradual warm-up closes the gap to the small batch", gradual, baseline),
        _beats("Gradual warm-up beats no warm-up", gradual, unwarmed),
        _beats("Gradual warm-up beats constant warm-up", gradual, constant),
    )
    return Contents(cells, claims)


@PAPER.defines("table2a", "Table 2a: rules for the learning rate")
def table2a(scale: Scale) -> Contents:
    base, large = recipe(scale), large_batch(scale)
    cells = []

    def add(batch: int, share: float, scaling: str, /, **about: object) -> Cell:
        rate = share * base.optimizer.lr
        spec = base.replace(optimizer={"lr": rate}, schedule={"scaling": scaling})
        spec = at_batch(spec, batch, "none" if scaling == "none" else "gradual")
        rule = {"none": "unscaled", "sqrt": "square-root rule", "linear": "linear rule"}[scaling]
        series = f"batch {batch}" + (f", {rule}" if batch == large else "")
        cell = _cell(f"{series}, rate {spec.rates.peak:.4g}", spec, scale, published(KEY, "Table 2a", **about), series)
        cells.append(replace(cell, x=spec.rates.peak))
        return cell

    _, baseline, _ = (add(base.batch, share, "linear", batch=256, lr=0.1 * share) for share in (0.5, 1, 2))
    _, linear, _ = (add(large, share, "linear", rule=f"{0.1 * share}*32") for share in (0.5, 1, 2))
    unscaled, root = add(large, 1, "none", rule="unscaled"), add(large, 1, "sqrt", rule="0.1*sqrt(32)")
    claims = (
        _matches("The linear rule keeps the small batch's error", linear, baseline),
        _beats("The linear rule beats the square-root rule", linear, root),
        _beats("The linear rule beats an unscaled rate", linear, unscaled),
    )
    return Contents(cells, claims, (Points(x_label="peak learning rate", x_axis="log"), Curves()))


@PAPER.defines("table2b", "Table 2b: starting each block's last BN at zero")
def table2b(scale: Scale) -> Contents:
    cells = []
    for batch, papers_batch in ((recipe(scale).batch, 256), (large_batch(scale), 8192)):
        for gamma in (1, 0):
            spec = at_batch(recipe(scale), batch).replace(model_args={"zero_gamma": not gamma})
            value = published(KEY, "Table 2b", batch=papers_batch, last_bn_gamma=gamma)
            cells.append(_cell(f"batch {batch}, γ = {gamma}", spec, scale, value, f"γ = {gamma}"))
    return Contents(cells, (_beats("γ = 0 lowers the large batch's error", cells[3], cells[2]),))


@PAPER.defines("table2c", "Table 2c: ResNet-101")
def table2c(scale: Scale) -> Contents:
    base = (
        recipe(scale).replace(model_args={"width": 32})
        if scale == "small"
        else recipe(scale).replace(model="resnet-101")
    )
    small, large = (
        _cell(f"batch {batch}", at_batch(base, batch), scale, published(KEY, "Table 2c", batch=papers_batch))
        for batch, papers_batch in ((base.batch, 256), (large_batch(scale), 8192))
    )
    return Contents([small, large], (_matches("The larger network keeps its error at the large batch", large, small),))


def _by_batch(base: RunSpec, batches: list[int], scale: Scale, source: str, **about: object) -> list[Cell]:
    return [
        _cell(f"batch {batch}", at_batch(base, batch), scale, published(KEY, source, batch=batch, **about))
        for batch in batches
    ]


def doublings(first: int, last: int) -> list[int]:
    return [first << power for power in range((last // first).bit_length())]


@PAPER.defines("figure1", "Figure 1: error against batch size")
def figure1(scale: Scale) -> Contents:
    base, batches = recipe(scale), doublings(32, 4096) if scale == "small" else doublings(64, 65536)
    cells = dict(zip(batches, _by_batch(base, batches, scale, "Figure 3"), strict=True))
    baseline, large = cells[base.batch], large_batch(scale)
    claims = (
        _matches(f"Batch {large} keeps the error of batch {base.batch}", cells[large], baseline),
        _beats(f"At batch {4 * large} the error has risen", baseline, cells[4 * large]),
    )
    return Contents(list(cells.values()), claims, (Points(),))


@PAPER.defines("figure2", "Figure 2: training curves with each warm-up")
def figure2(scale: Scale) -> Contents:
    cells = table1.contents(scale).cells
    return Contents(cells, plots=(_against_baseline(cells[0]),))


@PAPER.defines("figure3", "Figure 3: training curves at each batch size")
def figure3(scale: Scale) -> Contents:
    base = recipe(scale)
    cells = [cell for cell in figure1.contents(scale).cells if cell.spec.batch >= base.batch // 2]
    return Contents(cells, plots=(_against_baseline(cells[1]),))


@PAPER.defines("figure4", "Figure 4: training and validation curves")
def figure4(scale: Scale) -> Contents:
    baseline, *_, gradual = table1.contents(scale).cells
    return Contents([baseline, gradual], plots=(Curves(suffix=""),))


@PAPER.defines("figure5", "Figure 5: training curves as the rate changes, with and without the batch")
def figure5(scale: Scale) -> Contents:
    _, baseline, doubled, _, linear, _, unscaled, root = table2a.contents(scale).cells
    return Contents([baseline, doubled, linear, root, unscaled], plots=(_against_baseline(baseline),))


@PAPER.defines("figure6", "Figure 6: error against batch size on ImageNet-5k")
def figure6(scale: Scale) -> Contents:
    """No larger data is embedded, so the small scale changes the size of the data the other way."""
    small = scale == "small"
    base = recipe(scale).replace(train_images=4096) if small else recipe(scale).replace(data="imagenet-5k")
    batches = doublings(base.batch, 1024 if small else 65536)
    cells = [replace(cell, seeds=3 if small else 1) for cell in _by_batch(base, batches, scale, "Figure 6 (text)")]
    claim = _matches(f"Batch {large_batch(scale)} keeps the error", cells[batches.index(large_batch(scale))], cells[0])
    notes = ("On a quarter of the images of goyal-figure1.",) if small else ()
    return Contents(cells, (claim,), (Points(),), notes)


@PAPER.defines("table3a", "Table 3a: Mask R-CNN on the features of each pre-training batch")
def table3a(scale: Scale) -> Contents:
    base, large = recipe(scale), large_batch(scale)
    classifiers = _by_batch(base, doublings(base.batch, 2 * large), scale, "Table 3a", model="ResNet-50")
    return mask_rcnn.transfer(classifiers, scale, large)


@PAPER.defines("table3b", "Table 3b: the linear scaling rule for Mask R-CNN")
def table3b(scale: Scale) -> Contents:
    return mask_rcnn.linear_scaling(at_batch(recipe(scale), recipe(scale).batch), scale)
