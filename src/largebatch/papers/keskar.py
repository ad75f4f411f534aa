"""Keskar et al., "On Large-Batch Training for Deep Learning: Generalization Gap and Sharp Minima".

It is arXiv 1609.04836v2, and its code is keskarnitish/large-batch-training.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from largebatch.catalogue import DATA_SETS
from largebatch.measures import Interpolation, Measure, Score, Sharpness
from largebatch.papers import metrics
from largebatch.papers.metrics import SHARPNESS, TEST_ACCURACY, TRAINING_ACCURACY, Metric
from largebatch.papers.plots import ACCURACIES, LOSSES, WEIGHT_DISTANCE, Curves, Points
from largebatch.papers.published import published
from largebatch.papers.table import Cell, Claim, Contents, Paper, Scale
from largebatch.recipe import Adam, Conservative
from largebatch.spec import RunSpec

PAPER = Paper("keskar", "Keskar et al.")
KEY = "keskar2017"
EPSILONS = (1e-3, 5e-4)
ADVERSARIAL_STEP = 0.01
NO_GAIN = 0.5  # points. The paper finds none from adversarial training, nor on C3 from conservative training.
BATCHES = "SB: batch 256. LB: a tenth of the training set."
BY_NETWORK = (Points(x_label="network"),)


@dataclass(frozen=True)
class Network:
    name: str
    small: RunSpec
    large_batch: int
    seeds: int
    figure_seeds: int  # the paper's figures draw one trial
    scoring_group: int  # the images over which BN normalises in every measurement

    def at(self, batch: int) -> RunSpec:
        return self.small.replace(batch=batch, ghost_batch=batch)

    @property
    def methods(self) -> dict[str, RunSpec]:
        return {"SB": self.small, "LB": self.at(self.large_batch)}

    def cell(self, column: str, spec: RunSpec, measure: Measure, metric: Metric, series: str, panel: str = "") -> Cell:
        measured = spec.measured(measure, self.scoring_group)
        return Cell(self.name, column, measured, self.seeds, metric, None, series, self.name, panel)


def networks(scale: Scale, *names: str) -> list[Network]:
    """Pixels are scaled to 0..1, and Adam has Keras's defaults. The small scale has one network for all."""

    def network(name: str, model: str, data: str, epochs: int) -> Network:
        spec = RunSpec(
            model=model,
            data=data,
            batch=256,
            ghost_batch=256,
            epochs=epochs,
            augmentation="none",
            mean=(0,),
            std=(1,),
            optimizer=Adam(lr=1e-3),
        )
        counts = DATA_SETS[data].counts
        assert counts
        if scale == "small":
            return Network(name, spec, counts[0] // 10, seeds=3, figure_seeds=3, scoring_group=2048)
        return Network(name, spec, counts[0] // 10, seeds=5, figure_seeds=1, scoring_group=5000)

    if scale == "small":
        return [network("F1-tiny", "dense-tiny", "fashion-sample", 100)]
    rows = [
        ("F1", "keskar-f1", "mnist", 20),
        ("F2", "keskar-f2", "timit", 100),
        ("C1", "keskar-c1", "cifar10", 100),
        ("C2", "vgg-cifar", "cifar10", 100),
        ("C3", "keskar-c1", "cifar100", 100),
        ("C4", "vgg-cifar", "cifar100", 100),
    ]
    return [network(*row) for row in rows if row[0] in names or not names]


def _with_published(cell: Cell, table: str, **about: object) -> Cell:
    name = cell.metric.name if cell.metric is SHARPNESS else f"{cell.metric.name}_pct"
    return replace(cell, published=published(KEY, table, model=cell.row, metric=name, **about))


def _sharpnesses(
    network: Network, spec: RunSpec, series: str, table: str | None, dimensions: int | None = None
) -> Iterator[Cell]:
    for epsilon in EPSILONS:
        measure, label = Sharpness(epsilon=epsilon, dimensions=dimensions), f"ε = {epsilon:g}"
        cell = network.cell(f"{series} sharpness, {label}", spec, measure, SHARPNESS, series, label)
        yield _with_published(cell, table, method=series, eps=epsilon) if table else cell


@PAPER.defines("table2", "Table 2: accuracy at a small and a large batch")
def table2(scale: Scale) -> Contents:
    cells = [
        _with_published(each.cell(f"{method} {split}", spec, Score(), metric, method), "Table 2", method=method)
        for each in networks(scale)
        for split, metric in (("training", TRAINING_ACCURACY), ("test", TEST_ACCURACY))
        for method, spec in each.methods.items()
    ]
    claims = [
        Claim(
            f"{each.name}: the large batch has the lower test accuracy", (each.name, "SB test"), (each.name, "LB test")
        )
        for each in networks(scale)
    ]
    return Contents(cells, tuple(claims), (*BY_NETWORK, Curves(quantities=(ACCURACIES,))), (BATCHES,))


def _sharpness_table(scale: Scale, table: str, dimensions: int | None) -> Contents:
    cells, claims = [], []
    for each in networks(scale):
        small, large = (list(_sharpnesses(each, spec, name, table, dimensions)) for name, spec in each.methods.items())
        cells += [cell for pair in zip(small, large, strict=True) for cell in pair]
        claims.append(Claim(f"{each.name}: the large batch's minimum is sharper", large[0].place, small[0].place))
    return Contents(cells, tuple(claims), BY_NETWORK, (BATCHES,))


@PAPER.defines("table3", "Table 3: sharpness in the full space")
def table3(scale: Scale) -> Contents:
    return _sharpness_table(scale, "Table 3", None)


@PAPER.defines("table4", "Table 4: sharpness in random subspaces of 100 dimensions")
def table4(scale: Scale) -> Contents:
    return _sharpness_table(scale, "Table 4", 100)


def _remedy(chosen: list[Network], table: str | None, changes: dict[str, object], also_small: bool = False) -> Contents:
    """The plain large batch, which the paper leaves to its Tables 2 and 3, is there for the claims."""
    cells, claims = [], []
    for each in chosen:
        small, plain = each.methods.values()
        remedied = plain.replace(**changes)
        for method, spec in (("SB", small.replace(**changes) if also_small else small), ("LB", remedied)):
            cell = each.cell(f"{method} test", spec, Score(), TEST_ACCURACY, method)
            cells.append(_with_published(cell, table, method=method) if table else cell)
        cells += _sharpnesses(each, remedied, "LB", table)
        cells += [
            each.cell("plain LB test", plain, Score(), TEST_ACCURACY, "plain LB"),
            next(_sharpnesses(each, small, "plain SB", None)),
        ]
        *_, accuracy, sharp, _, unremedied, flat = (cell.place for cell in cells)
        claims += [
            Claim(f"{each.name}: the remedy raises the large batch's test accuracy", accuracy, unremedied)
            if table and (table, each.name) != ("Table 7", "C3")
            else Claim(f"{each.name}: the remedy gains under {NO_GAIN} points", unremedied, accuracy, -NO_GAIN),
            Claim(f"{each.name}: its minimum stays sharper than the plain small batch's", sharp, flat),
        ]
    return Contents(cells, tuple(claims), BY_NETWORK, (BATCHES, "Plain: without the remedy."))


@PAPER.defines("table6", "Table 6: augmentation as a remedy")
def table6(scale: Scale) -> Contents:
    return _remedy(networks(scale, "C1", "C2", "C3", "C4"), "Table 6", {"augmentation": "affine"}, also_small=True)


@PAPER.defines("table7", "Table 7: conservative training as a remedy")
def table7(scale: Scale) -> Contents:
    return _remedy(networks(scale), "Table 7", {"conservative": Conservative()})


@PAPER.defines("adversarial", "adversarial training as a remedy")
def adversarial(scale: Scale) -> Contents:
    made = _remedy(networks(scale), None, {"adversarial": ADVERSARIAL_STEP})
    return replace(made, notes=(*made.notes, "The paper prints no values, and reports no gain in accuracy."))


@PAPER.defines("figure2", "Figure 2: training and test accuracy by epoch")
def figure2(scale: Scale) -> Contents:
    cells = [
        Cell(each.name, method, spec, each.seeds, metrics.FINAL_ACCURACY)
        for each in networks(scale, "F2", "C1")
        for method, spec in each.methods.items()
    ]
    return Contents(cells, plots=(Curves(suffix="", quantities=(ACCURACIES,)),), notes=(BATCHES,))


def _path(scale: Scale, measure: Interpolation) -> Contents:
    ends = {"beyond SB": metrics.LOSS_AT_PATH_START, "beyond LB": metrics.LOSS_AT_PATH_END}
    cells = [
        Cell(
            each.name,
            column,
            each.small.measured(measure, each.scoring_group, each.methods["LB"]),
            each.figure_seeds,
            metric,
        )
        for each in networks(scale)
        for column, metric in ends.items()
    ]
    label = "α (0: small batch, 1: large batch)"
    curves = Curves("curves", "", (LOSSES, ACCURACIES), "measure", "alpha", label, panels="row")
    return Contents(cells, plots=(curves,), notes=(BATCHES,))


@PAPER.defines("figure3", "Figure 3: the straight path between the two minima")
def figure3(scale: Scale) -> Contents:
    return _path(scale, Interpolation(path="linear"))


@PAPER.defines("figure7", "Figure 7: the curved path between the two minima")
def figure7(scale: Scale) -> Contents:
    return _path(scale, Interpolation(path="curved"))


def _series_cells(each: Network, label: str, x: int, made: list[Cell]) -> list[Cell]:
    """Cells of a figure that has a row for each x."""
    return [replace(cell, row=f"{each.name}, {label}", x=x, panel=each.name, seeds=each.figure_seeds) for cell in made]


@PAPER.defines("figure4", "Figure 4: test accuracy and sharpness against batch size")
def figure4(scale: Scale) -> Contents:
    cells = []
    for each in networks(scale, "F2", "C1"):
        doublings = [batch for batch in (128 << power for power in range(10)) if batch < each.large_batch]
        for batch in [*doublings, each.large_batch]:
            made = [each.cell("test accuracy", each.at(batch), Score(), TEST_ACCURACY, "test accuracy")]
            made += [
                each.cell(
                    f"sharpness, ε = {epsilon:g}",
                    each.at(batch),
                    Sharpness(epsilon=epsilon),
                    SHARPNESS,
                    f"ε = {epsilon:g}",
                )
                for epsilon in EPSILONS
            ]
            cells += _series_cells(each, f"batch {batch}", batch, made)
    return Contents(cells, plots=(Points(),))


@PAPER.defines("figure5", "Figure 5: a large batch that starts from the small batch's weights")
def figure5(scale: Scale) -> Contents:
    cells = []
    for each in networks(scale, "F2", "C1"):
        for epochs in (1, 3, 10, 30, 100) if scale == "small" else range(1, 101):
            warm = each.small.replace(epochs=epochs)
            large = each.methods["LB"].replace(parent=warm)
            made = [
                each.cell("SB test", warm, Score(), TEST_ACCURACY, "SB"),
                each.cell("then LB, test", large, Score(), TEST_ACCURACY, "then LB"),
                each.cell("then LB, sharpness", large, Sharpness(), SHARPNESS, "then LB"),
            ]
            cells += _series_cells(each, f"{epochs} SB epochs", epochs, made)
    return Contents(cells, plots=(Points(x_label="epochs at the small batch", x_axis="linear"),), notes=(BATCHES,))


@PAPER.defines("figure6", "Figure 6: sharpness against the loss, during training")
def figure6(scale: Scale) -> Contents:
    cells = []
    for each in networks(scale, "F2", "C1"):
        for epochs in (count for count in (1, 2, 3, 5, 10, 20, 50, 100) if count <= each.small.epochs):
            made = [
                each.cell(method, spec.replace(epochs=epochs), Sharpness(), SHARPNESS, method)
                for method, spec in each.methods.items()
            ]
            cells += _series_cells(each, f"{epochs} epochs", epochs, made)
    points = Points(x_label=metrics.LOSS_AT_MINIMUM.label, x_axis="log", x_metric=metrics.LOSS_AT_MINIMUM)
    return Contents(cells, plots=(points,), notes=(BATCHES,))


@PAPER.defines("distance", "how far each batch takes the weights from their start")
def distance(scale: Scale) -> Contents:
    cells = [
        Cell(each.name, method, spec, each.seeds, metrics.DISTANCE, x=each.name)
        for each in networks(scale)
        for method, spec in each.methods.items()
    ]
    claims = [
        Claim(f"{each.name}: the small batch ends farther from the start", (each.name, "SB"), (each.name, "LB"))
        for each in networks(scale)
    ]
    plots = (*BY_NETWORK, Curves(quantities=(WEIGHT_DISTANCE,)))
    return Contents(cells, tuple(claims), plots, (BATCHES, "The paper gives a ratio of 3 to 10."))
