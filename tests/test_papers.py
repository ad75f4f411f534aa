"""The built-in tables, against the project's copy of the published values."""

import csv
import math
from pathlib import Path

import pytest

from largebatch import papers
from largebatch.measures import Sharpness
from largebatch.papers import TABLES, goyal
from largebatch.papers.table import SCALES
from largebatch.report import definitions
from largebatch.schedule import learning_rate

with (Path(papers.__file__).parent / "published.csv").open(encoding="utf-8") as file:
    LINES = dict(enumerate(csv.DictReader(file), 2))
PAPER = {name: definition("paper") for name, definition in TABLES.items()}
PUBLISHED = [(cell, LINES[cell.published.line]) for table in PAPER.values() for cell in table.cells if cell.published]
COMPARED = [(cell, row) for cell, row in PUBLISHED if not cell.spec.timing]
DATA = {"ImageNet-1k": "imagenet", "ImageNet-5k": "imagenet-5k", "CIFAR-10": "cifar10", "CIFAR-100": "cifar100"}
EMBEDDED = {"fashion-sample", "fashion-scenes"}
NETWORKS = {
    "AlexNet": {"alexnet-caffe", "hoffer-alexnet", "alexnet-one-tower"},
    "AlexNet-OWT": {"alexnet-one-tower"},
    "Mask R-CNN": {"mask-rcnn"},
    "VGG": {"vgg-cifar"},
    "F1": {"keskar-f1", "hoffer-f1"},
    "F2": {"keskar-f2"},
    **{name: {"keskar-c1", "hoffer-c1"} for name in ("C1", "C3")},
    **{name: {"vgg-cifar"} for name in ("C2", "C4")},
}


def test_every_accuracy_norm_and_sharpness_belongs_to_a_cell():
    kinds = ("error", "accuracy", "entropy", "norm", "grad_ratio", "sharpness", "_ap_")
    wanted = {line for line, row in LINES.items() if any(kind in row["metric"] for kind in kinds)}
    assert len(wanted) > 350 and {cell.published.line for cell, _ in COMPARED} == wanted


def test_every_published_time_in_a_table_or_figure_stands_beside_a_timing_of_the_same_run():
    kinds = ("time", "_per_s", "speedup", "efficiency", "iterations")
    wanted = {
        n for n, row in LINES.items() if any(kind in row["metric"] for kind in kinds) and "Sec" not in row["table"]
    }
    timed = [(cell, row) for cell, row in PUBLISHED if cell.spec.timing]
    assert {cell.published.line for cell, _ in timed} == wanted
    for cell, row in timed:
        assert (cell.spec.batch, f"gpus={cell.spec.timing.ranks}") == (int(row["batch"]), row["setting"].split(";")[0])
        assert not row["model"] or cell.spec.model in NETWORKS.get(row["model"], {row["model"].lower()})
        assert cell.metric.relative == ("relative" in row["setting"] or row["metric"] == "speedup")


def test_each_cell_runs_what_its_published_value_is_of():
    for cell, row in COMPARED:
        spec, measure = cell.spec.trained, cell.spec.measure
        setting = dict(part.split("=") for part in row["setting"].split(";"))
        batch = spec.parent.batch if "batch_is" in setting else spec.batch
        assert batch == int(row["batch"]) - (row["batch"] == "72133"), row  # a tenth, rounded down for ten steps
        assert spec.data == DATA.get(row["dataset"], row["dataset"].lower()), row
        assert spec.model in NETWORKS.get(row["model"], {row["model"].lower()}), row
        assert cell.metric.is_accuracy == ("accuracy" in row["metric"]), row
        assert not spec.detects or row["metric"] == f"{cell.metric.name}_pct", row
        assert ("train" in cell.metric.column) == ("train" in row["metric"]), row
        ours = {
            "lr": pytest.approx(spec.rates.peak, rel=1e-3),
            "pretrain_lr": spec.parent and pytest.approx(spec.parent.rates.peak),
            "iterations": pytest.approx(spec.epochs * (117_266 // spec.batch), rel=0.008),
            "epochs": spec.epochs,
            "warmup_epochs": spec.rates.warmup_epochs or 0,
            "fc_batch": spec.dense_batch,
            "last_bn_gamma": int(not spec.arguments.get("zero_gamma")),
            "eps": isinstance(measure, Sharpness) and measure.epsilon,
        }
        if (spec.model, spec.optimizer.name) == ("resnet-50", "lars"):
            del ours["lr"]  # a departure, with a test of its own
        assert all(float(setting[name]) == ours[name] for name in ours.keys() & setting.keys()), row
        ours = {
            "optimizer": spec.optimizer.name,
            "warmup": spec.rates.warmup,
            "space": isinstance(measure, Sharpness)
            and (f"random{measure.dimensions}" if measure.dimensions else "full"),
            "remedy": "conservative" if spec.conservative else spec.augmentation == "affine" and "augmentation",
            "layer": str(cell.metric.tensor).partition(".")[0],
            "tensor": str(cell.metric.tensor).partition(".")[2],
        }
        assert all(setting[name] == ours[name] for name in ours.keys() & setting.keys()), row


def test_the_papers_own_numbers_bear_out_each_claim():
    checked = 0
    for table in PAPER.values():
        cells = {cell.place: cell.published for cell in table.cells}
        for claim in table.claims:
            if cells[claim.higher] and cells.get(claim.lower):
                assert cells[claim.higher].value - cells[claim.lower].value > claim.by, claim
                checked += 1
    assert checked > 60


@pytest.mark.parametrize("scale", SCALES)
def test_every_table_is_stored_and_read_back_whole(scale, tmp_path):
    for name, definition in TABLES.items():
        if scale != "paper" or name != "keskar-figure5":  # it has 600 cells, and nothing that the others lack
            table = definition(scale)
            definitions.save(table, definitions.Store(tmp_path))
            again = definitions.load(definitions.path_of(definitions.Store(tmp_path), table.file_stem))
            assert [cell.spec.hash for cell in again.cells] == [cell.spec.hash for cell in table.cells]
            assert definitions.as_record(again) == definitions.as_record(table)
            assert scale == "paper" or not any(cell.published for cell in table.cells)
            assert scale != "small" or {cell.spec.data for cell in table.cells} <= EMBEDDED


def hoffers(row, column, table="hoffer-table1"):
    return next(cell.spec for cell in PAPER[table].cells if cell.place == (row, column))


@pytest.mark.parametrize(
    ("row", "rates"),
    [
        ("F1", {0: 0.1, 10: 0.01, 20: 1e-3, 30: 1e-4}),
        ("C3", {0: 1e-3, 60: 1e-2, 120: 1e-3, 180: 1e-4}),
        ("WRN-16-4", {0: 0.1, 60: 0.02, 120: 4e-3, 140: 1e-4}),
    ],
)
def test_regime_adaptation_stretches_every_phase_of_the_authors_schedule(row, rates):
    small, adapted = hoffers(row, "SB"), hoffers(row, "LB+LR+GBN+RA")
    ratio = 4096 // small.batch
    assert (adapted.epochs, adapted.group, hoffers(row, "LB+LR").group) == (ratio * small.epochs, 128, 4096)
    for epoch in range(small.epochs):
        rate = rates[max(start for start in rates if start <= epoch)]
        assert learning_rate(small.rates, epoch, 1, small.epochs) == pytest.approx(rate)
        for step in (epoch * ratio, (epoch + 1) * ratio - 1):
            assert learning_rate(adapted.rates, step, 1, adapted.epochs) == pytest.approx(rate * math.sqrt(ratio))


def test_regime_adaptation_stretches_the_weight_decay_too():
    assert hoffers("AlexNet, batch 4096", "LB+LR+GBN+RA", "hoffer-table2").optimizer.weight_decay_epochs == 15 * 32


def test_tables_share_their_runs():
    def trained(name):
        specs = [spec for _, _, spec in PAPER[name].runs() if not spec.timing]
        return {(spec.parent if spec.detects else spec.trained).hash for spec in specs}

    for part, whole in (
        ("goyal-figure4", "goyal-figure1"),
        ("goyal-table3a", "goyal-figure1"),
        ("goyal-table3b", "goyal-figure1"),
        ("keskar-table3", "keskar-table2"),
        ("you-table8", "you-table5"),
        ("you-v3-table1b", "you-table3"),
    ):
        assert trained(part) <= trained(whole)


def test_each_seed_of_a_path_joins_two_runs_from_one_start():
    for seed, spec in enumerate(PAPER["keskar-figure3"].with_seeds(3).cells[0].specs()):
        assert [(parent.seed, parent.batch) for parent in spec.parents] == [(seed, 256), (seed, 6000)]


def test_an_edit_reaches_the_runs_that_are_measured():
    cell = PAPER["keskar-table3"].edited("longer", epochs=40).cells[0]
    assert (cell.spec.parent.epochs, cell.spec.group, cell.published) == (40, 5000, None)
    warm = PAPER["keskar-figure5"].edited("exact", precision="float64").cells[1].spec
    assert warm.precision == warm.parent.precision == warm.parent.parent.precision == "float64"


def test_an_edit_leaves_a_parents_recipe_alone():
    before = TABLES["keskar-figure5"]("small")
    edited = before.edited("other", optimizer={"lr": 0.5}, epochs=7, model="keskar-f1").cells[1].spec.trained
    assert (edited.optimizer.lr, edited.epochs, edited.model) == (0.5, 7, "keskar-f1")
    assert (edited.parent.optimizer.lr, edited.parent.epochs, edited.parent.model) == (1e-3, 1, "keskar-f1")
    (detector, *_) = PAPER["goyal-table3b"].edited("other", optimizer={"lr": 0.5}, image_size=600).cells
    assert detector.spec.parent.hash == PAPER["goyal-table3b"].cells[0].spec.parent.hash


@pytest.mark.parametrize(("scale", "epochs", "warmup"), [("paper", 90, 5), ("paper", 120, 5), ("small", 90, 2)])
def test_goyals_warm_up_follows_the_recipe_and_not_its_length(scale, epochs, warmup):
    base = goyal.recipe(scale).replace(epochs=epochs)
    assert goyal.at_batch(base, 8192).rates.warmup_epochs == warmup
    assert goyal.at_batch(base.replace(schedule={"warmup_epochs": 3}), 8192).rates.warmup_epochs == 3


def test_resnet_50s_lars_steps_are_near_those_of_recipes_that_work():
    # Rate times trust in MLPerf's reference, and at 64K in TensorFlow's TPU ResNet.
    working = {8192: 0.010, 16384: 0.025, 32768: 0.0312, 65536: 0.041}
    specs = [cell.spec for table in PAPER.values() for cell in table.cells]
    lars = [spec for spec in specs if (spec.model, spec.optimizer.name) == ("resnet-50", "lars")]
    assert {spec.batch for spec in lars} == set(working)
    for spec in lars:
        assert spec.rates.peak * spec.optimizer.rule.trust == pytest.approx(working[spec.batch], rel=0.1)


def test_a_heading_names_the_network_that_trains():
    assert TABLES["you-table7"]("small").heading == "You et al., Table 7: resnet-tiny with LARS (small scale)"
    assert TABLES["goyal-table1"]("small").heading.endswith("(small scale, resnet-tiny)")
    assert PAPER["you-table7"].heading == "You et al., Table 7: ResNet-50 with LARS"
    assert "Table 7: resnet-101 with" in PAPER["you-table7"].edited("deeper", model="resnet-101").heading
