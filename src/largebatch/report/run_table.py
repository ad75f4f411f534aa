"""A table made on the spot from run files and run ids, with a row for each."""

import re
from collections.abc import Sequence

from largebatch.measures import Interpolation, Sharpness
from largebatch.papers import mask_rcnn, metrics
from largebatch.papers.metrics import Metric
from largebatch.papers.plots import Curves, Plot, Points
from largebatch.papers.table import NAMED_RUNS, Cell, Table
from largebatch.spec import RunSpec
from largebatch.store import digest

LONGEST_NAME = 60


def _metric_of(spec: RunSpec) -> Metric:
    if spec.timing:
        return metrics.STEP_TIME
    if isinstance(spec.measure, Sharpness):
        return metrics.SHARPNESS
    if isinstance(spec.measure, Interpolation):
        return metrics.LOSS_AT_PATH_END
    if spec.measure:
        return metrics.TEST_ACCURACY
    return mask_rcnn.METRICS["box"] if spec.detects else metrics.FINAL_ERROR


def cell_of(label: str, spec: RunSpec, fingerprint: str | None) -> Cell:
    metric = _metric_of(spec)
    return Cell(label, metric.label, spec, metric=metric, x=label, fingerprint=fingerprint)


def table_of(cells: Sequence[Cell]) -> Table:
    """Its name ends in a digest of its runs, so that its files replace no other table's."""
    labels = [cell.row for cell in cells]
    words = re.sub(r"[^\w.+-]", "-", "-".join(label.removesuffix(".toml") for label in labels))
    runs = digest([(cell.spec.hash, cell.fingerprint) for cell in cells])
    trained = [cell.spec.trained for cell in cells if not cell.spec.timing]
    plots: list[Plot] = [Points(x_label="run")]
    if trained:
        plots.append(mask_rcnn.CURVES if all(spec.detects for spec in trained) else Curves())
    name = f"runs-{words[:LONGEST_NAME]}-{runs}"
    return Table(name, ", ".join(labels), list(cells), plots=tuple(plots), source=NAMED_RUNS)
