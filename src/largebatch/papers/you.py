"""You, Gitman and Ginsburg, "Scaling SGD Batch Size to 32K for ImageNet Training" (UCB/EECS-2017-156).

Plain names are the report's. Its later texts have tables of their own: "v3" is arXiv 1708.03888v3, and "minutes"
is arXiv 1709.05011v10.
"""

from dataclasses import replace

from largebatch.papers import goyal, krizhevsky, li, metrics
from largebatch.papers.metrics import FINAL_ACCURACY, MEAN_ACCURACY, MEDIAN_ACCURACY, PEAK_ACCURACY, Metric
from largebatch.papers.plots import ACCURACIES, LOSSES, Curves, Points, Quantity
from largebatch.papers.published import Entry, entries, published
from largebatch.papers.table import Cell, Claim, Contents, Definition, Paper, Scale
from largebatch.papers.you_recipes import Setting

PAPER = Paper("you", "You et al.")
REPORT, V3, MINUTES = "you2017_report", "you2017_v3", "you2018_minutes"
COLUMN = "top-1 accuracy"
SAME_ACCURACY = 1  # point. The report calls a loss of 0.5 none.
OTHER_RATES = "LARS has the rates of recipes known to work at its trust of 0.001, which are not the printed ones."
NORMS = {"weight_norm": "weight norm", "grad_norm": "gradient norm", "weight_to_grad_ratio": "weight / gradient"}


def _seeds(scale: Scale) -> int:
    return 3 if scale == "small" else 1


def accuracies(paper: str, table: str) -> list[Entry]:
    return [entry for entry in entries(paper, table) if entry.about["metric"].endswith("accuracy_pct")]


def _metric(entry: Entry) -> Metric:
    if entry.about["metric"].startswith("peak"):
        return PEAK_ACCURACY
    return MEAN_ACCURACY if entry.about["paper"] == V3 else FINAL_ACCURACY


def cells_of(values: list[Entry], scale: Scale, by_rate: bool = False) -> list[Cell]:
    """A row names what tells it from the others. With `by_rate`, its x is its rate."""
    settings = list(map(Setting.of, values))
    several = {name for name in ("model", "epochs", "augmented") if len({getattr(each, name) for each in settings}) > 1}
    cells = []
    for entry, setting in zip(values, settings, strict=True):
        spec = setting.spec(scale)
        kind = [setting.model] * ("model" in several) + [f"batch {spec.batch}", setting.optimizer.upper()]
        details = [f"rate {spec.rates.peak:g}"] * by_rate + ["warm-up"] * (by_rate and setting.warmup_epochs > 0)
        details += [f"{spec.epochs} epochs"] * ("epochs" in several)
        column = COLUMN if "augmented" not in several else "weak augmentation" if setting.augmented else "crop and flip"
        series = ", ".join(
            kind[:-1] + details[1:] if by_rate else [*kind[:-2], kind[-1], *[column] * (column != COLUMN)]
        )
        x = spec.rates.peak if by_rate else spec.epochs if "epochs" in several else None
        cells.append(
            Cell(", ".join(kind + details), column, spec, _seeds(scale), _metric(entry), entry.published, series, x)
        )
    return cells


def _keeps(cell: Cell, baseline: Cell) -> Claim:
    text = f"{cell.row} keeps the accuracy of batch {baseline.spec.batch}, to within {SAME_ACCURACY} point"
    return Claim(text[0].upper() + text[1:], cell.place, baseline.place, -SAME_ACCURACY)


def _by_batch(
    name: str, title: str, source: tuple[str, str], claimed: int | None = None, more: str | None = None
) -> Definition:
    """`claimed` is the batch that is said to keep the accuracy, and `more` the table of v3 that goes further."""

    def contents(scale: Scale) -> Contents:
        values = accuracies(*source)
        values += [entry for entry in accuracies(V3, more) if int(entry.about["batch"]) > 8192] if more else []
        cells = cells_of(values, scale)
        if more:  # one metric for the whole table
            cells = [replace(cell, metric=FINAL_ACCURACY) for cell in cells]
        at = {int(entry.about["batch"]): cell for entry, cell in reversed(list(zip(values, cells, strict=True)))}
        departs = any((cell.spec.model, cell.spec.optimizer.name) == ("resnet-50", "lars") for cell in cells)
        claims = (_keeps(at[claimed], cells[0]),) if claimed else ()
        return Contents(cells, claims, notes=(OTHER_RATES,) if departs else ())

    return PAPER.defines(name, title)(contents)


def _by_rate(name: str, title: str, source: tuple[str, str]) -> Definition:
    def contents(scale: Scale) -> Contents:
        values = accuracies(*source)
        baseline, *others = cells = cells_of(values, scale, by_rate=True)
        largest = [cell for cell in others if cell.spec.batch == others[-1].spec.batch]
        best = max(largest, key=lambda cell: cell.published.value if cell.published else 0)
        text = f"With plain SGD at the paper's best rate, batch {best.spec.batch} loses accuracy"
        plots = (Points(x_label="peak learning rate", x_axis="log"), Curves())
        return Contents(cells, (Claim(text, baseline.place, best.place),), plots)

    return PAPER.defines(name, title)(contents)


table5 = _by_batch("table5", "Table 5: AlexNet-BN with LARS", (REPORT, "Table 5"), 8192, "Table 3b")
table6 = _by_batch("table6", "Table 6: AlexNet with LARS", (REPORT, "Table 6"), 8192, "Table 3a")
table7 = _by_batch("table7", "Table 7: ResNet-50 with LARS", (REPORT, "Table 7"), 32768)
table1 = _by_batch("table1", "Table 1: ResNet-50 with linear scaling and warm-up", (REPORT, "Table 1"), 8192)
table2 = _by_rate("table2", "Table 2: AlexNet with plain SGD, over rates", (REPORT, "Table 2"))
table3 = _by_rate("table3", "Table 3: AlexNet-BN with plain SGD, over rates", (REPORT, "Table 3"))


@PAPER.defines("table4", "Table 4: each layer's norms at the first step")
def table4(scale: Scale) -> Contents:
    """The real network with its 1,000 outputs at every scale, in a run that is cut short."""
    spec = Setting("AlexNet-BN", 4096, "lars", 10, 0, 1).spec("paper")
    spec = spec.replace(model_args={"outputs": 1000}, precision="float32", train_images=16 * 4096, val_images=16)
    if scale == "small":
        spec = spec.replace(data="fashion-sample", batch=32, ghost_batch=32, train_images=32)
    cells = []
    for entry in entries(REPORT, "Table 4"):
        tensor, name = f"{entry.about['layer']}.{entry.about['tensor']}", entry.about["metric"]
        metric = metrics.of_tensor(name, NORMS[name], tensor)
        cells.append(
            Cell(tensor, NORMS[name], spec, 3, metric, entry.published, entry.about["tensor"], entry.about["layer"])
        )
    ratio = NORMS["weight_to_grad_ratio"]
    text = "Weight over gradient norm differs between layers: it is higher in fc6's bias than in conv1's"
    note = "The weight norms follow from the initialisation alone, and so are the same on any data and at any batch."
    plots = (Points(x_label="layer", logarithmic=tuple(NORMS)),)
    return Contents(cells, (Claim(text, ("fc6.bias", ratio), ("conv1.bias", ratio)),), plots, (note,))


def _with_and_without_lars(scale: Scale) -> list[Cell]:
    """Plain SGD has the best rate of Tables 2 and 3."""
    chosen = {
        "AlexNet": ({"batch": 512}, {"batch": 8192, "lr": 0.03}, "Table 2", "Table 6"),
        "AlexNet-BN": ({"batch": 512}, {"batch": 8192, "lr": 0.3}, "Table 3", "Table 5"),
    }
    cells = []
    for model, (baseline, best, sgd, lars) in chosen.items():
        values = entries(REPORT, sgd, **baseline) + entries(REPORT, sgd, **best) + entries(REPORT, lars, batch=8192)
        for entry in values:
            setting = Setting.of(entry)
            spec, method = setting.spec(scale), setting.optimizer.upper()
            column = f"batch {spec.batch}, {method}"
            cells.append(Cell(model, column, spec, _seeds(scale), FINAL_ACCURACY, entry.published, method, panel=model))
    return cells


@PAPER.defines("figure-lars", "accuracy with and without LARS")
def figure_lars(scale: Scale) -> Contents:
    _, sgd, lars, _, sgd_bn, lars_bn = cells = _with_and_without_lars(scale)
    claims = (
        Claim("LARS beats plain SGD on AlexNet at the large batch", lars.place, sgd.place),
        Claim("LARS beats plain SGD on AlexNet-BN at the large batch", lars_bn.place, sgd_bn.place),
        Claim("With plain SGD at the large batch, BN beats LRN", sgd_bn.place, sgd.place),
    )
    notes = ("SGD has the paper's rates, which are not tuned for this network. LARS's was picked on a like one.",)
    return Contents(cells, claims, (Curves(suffix="", quantities=(ACCURACIES,)),), notes if scale == "small" else ())


@PAPER.defines("figure-loss", "training and test loss at a small and a large batch")
def figure_loss(scale: Scale) -> Contents:
    cells = [
        Cell(", ".join(cell.place), name, cell.spec, cell.seeds, metric, series=cell.row)
        for cell in _with_and_without_lars(scale)
        for name, metric in (("training loss", metrics.TRAINING_LOSS), ("test loss", metrics.FINAL_LOSS))
    ]
    return Contents(cells, plots=(Curves(suffix="", quantities=(LOSSES,), panels="series"),))


@PAPER.defines("figure-trust", "each layer's trust ratio during training")
def figure_trust(scale: Scale) -> Contents:
    layers = (
        ["conv1", "conv2", "fc3", "fc4"]
        if scale == "small"
        else [*(f"conv{n}" for n in range(1, 6)), "fc6", "fc7", "fc8"]
    )
    cells = [
        Cell(
            f"{layer}.weight",
            f"batch {cell.spec.batch}",
            cell.spec,
            cell.seeds,
            metrics.of_tensor("trust_ratio", "trust ratio", f"{layer}.weight", "last"),
        )
        for cell in table5.contents(scale).cells[:3]
        for layer in layers
    ]
    ratio = Quantity("trust ratio", (("trust_ratio", "measured"),), logarithmic=True)
    curves = Curves(suffix="", quantities=(ratio,), log="layers", x="step", x_label="step", panels="series")
    return Contents(cells, plots=(curves,))


v3_table1a = _by_rate("v3-table1a", "v3, Table 1a: AlexNet with plain SGD, over rates", (V3, "Table 1a"))
v3_table1b = _by_rate("v3-table1b", "v3, Table 1b: AlexNet-BN with plain SGD, over rates", (V3, "Table 1b"))
v3_table3a = _by_batch("v3-table3a", "v3, Table 3a: AlexNet with LARS", (V3, "Table 3a"), 8192)
v3_table3b = _by_batch("v3-table3b", "v3, Table 3b: AlexNet-BN with LARS", (V3, "Table 3b"), 8192)
v3_table4 = _by_batch("v3-table4", "v3, Table 4: ResNet-50 with LARS", (V3, "Table 4"), 16384)


@PAPER.defines("v3-table5", "v3, Table 5: AlexNet-BN at the largest batch, trained for longer")
def v3_table5(scale: Scale) -> Contents:
    cells = cells_of(accuracies(V3, "Table 5"), scale)
    claim = Claim("Twice the epochs raise the accuracy", cells[-1].place, cells[0].place)
    return Contents(cells, (claim,), (Points(x_label="epochs", x_axis="linear"), Curves()))


@PAPER.defines("minutes-table4", "Minutes, Table 4: Krizhevsky, Li and Goyal compared")
def minutes_table4(scale: Scale) -> Contents:
    resnet = goyal.recipe(scale)
    teams = {
        ("Krizhevsky, AlexNet", "Google"): {batch: krizhevsky.recipe(scale, batch) for batch in (128, 1024)},
        ("Li, ResNet-152", "Amazon"): {batch: li.recipe(scale, batch) for batch in li.RUNS},
        ("Goyal, ResNet-50", "Facebook"): {256: resnet, 8192: goyal.at_batch(resnet, goyal.large_batch(scale))},
    }
    cells = []
    for (row, team), specs in teams.items():
        goyals = team == "Facebook"
        seeds = 5 if goyals and scale == "paper" else _seeds(scale)
        for column, (batch, spec) in zip(("small batch", "large batch"), specs.items(), strict=True):
            value = published(MINUTES, "Table 4", team=team, batch=batch)
            cells.append(Cell(row, column, spec, seeds, MEDIAN_ACCURACY if goyals else FINAL_ACCURACY, value, row))
    return Contents(cells)


minutes_table5 = _by_rate(
    "minutes-table5", "Minutes, Table 5: AlexNet with plain SGD, over rates", (MINUTES, "Table 5")
)
minutes_table7 = _by_batch("minutes-table7", "Minutes, Table 7: the AlexNets with LARS", (MINUTES, "Table 7"), 8192)
minutes_table10 = _by_batch("minutes-table10", "Minutes, Table 10: ResNet-50 to 64K", (MINUTES, "Table 10"), 32768)
