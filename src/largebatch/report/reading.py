"""Runs' logs, each read once, and the metrics that they give."""

import csv
import io
import math
import statistics
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any

from largebatch.papers.metrics import Metric
from largebatch.pins.record import Pin
from largebatch.store import DataRecord, Run, Setup

TIMED_COLUMNS = ("images_per_s", "data_wait_s", "train_s", "seconds", "gpu_hours")  # a simulated run has none

Columns = dict[str, tuple[str, ...]]


class Damaged(Exception):
    """A finished run's log lacks what the run wrote."""


class Logs:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._tables: dict[str, Columns] = {}

    @cached_property
    def record(self) -> dict[str, Any]:
        return self.run.record()  # refuses a later format

    @cached_property
    def data(self) -> DataRecord:
        return DataRecord(**self.record["data"])

    @cached_property
    def result(self) -> dict[str, Any] | None:
        return self.run.result()

    @cached_property
    def pin(self) -> Pin | None:
        return Pin.of_run(self.run)

    @cached_property
    def setup(self) -> Setup | None:
        return self.run.setup() if "setup" in self.record else None

    @cached_property
    def simulated(self) -> bool:
        return self.run.was_simulated()

    def _table(self, log: str) -> Columns:
        if log not in self._tables:
            path = self.run.log(log)
            text = path.read_text(encoding="utf-8") if path.exists() else ""
            header, *rows = list(csv.reader(io.StringIO(text[: text.rfind("\n") + 1]))) or [[]]
            whole = [row for row in rows if len(row) == len(header)]
            self._tables[log] = dict(zip(header, zip(*whole, strict=True), strict=False))
        return self._tables[log]

    def rows(self, log: str) -> int:
        return len(next(iter(self._table(log).values()), ()))

    def column(self, log: str, name: str, tensor: str | None = None) -> list[float]:
        """Empty if there is none. `seconds` and `gpu_hours` are those of training, up to each epoch's end."""
        if name in TIMED_COLUMNS and self.simulated:
            return []
        if name == "seconds":
            return list(accumulate(self.column(log, "train_s")))
        if name == "gpu_hours":
            spent = zip(self.column(log, "train_s"), self.column(log, "ranks"), strict=True)
            return list(accumulate(seconds * ranks / 3600 for seconds, ranks in spent))
        if name == "noise_scale":
            pairs = zip(self.column(log, "noise"), self.column(log, "signal"), strict=True)
            return [noise / signal if signal > 0 else math.nan for noise, signal in pairs]
        table = self._table(log)
        texts = table.get(name, ())
        if tensor is not None:
            texts = tuple(text for text, owner in zip(texts, table.get("tensor", ()), strict=False) if owner == tensor)
        try:
            return [float(text or "nan") for text in texts]
        except ValueError:
            raise Damaged from None

    def log_fit(self, column: str) -> tuple[list[float], float, float, float] | None:
        """A straight line against ln(step) through the epochs at the first rate: their steps, its slope, its
        intercept and R^2. It needs two epochs."""
        rates = self.column("metrics", "lr")
        count = len(list(takewhile(lambda rate: rate == rates[0], rates)))
        steps, values = (self.column("metrics", name)[:count] for name in ("step", column))
        if len(set(values)) < 2:
            return None
        logarithms = list(map(math.log, steps))
        line = statistics.linear_regression(logarithms, values)
        return steps, line.slope, line.intercept, statistics.correlation(logarithms, values) ** 2

    def value(self, metric: Metric) -> float | None:
        """None if the run gives none, as when it stays short of a target."""
        values = self.column(metric.log, metric.column, metric.tensor)
        if not values:
            return None
        match metric.reduction:
            case "at_target":
                reached = (
                    100 - error >= (metric.target or 0) - 1e-9 for error in self.column("metrics", "val_top1_error")
                )
                return next((value for value, there in zip(values, reached, strict=True) if there), None)
            case "log_slope" | "log_fit":
                fit = self.log_fit(metric.column)
                return fit and (fit[1] if metric.reduction == "log_slope" else fit[3])
            case "first" | "last":
                value = values[0 if metric.reduction == "first" else -1]
            case "min":
                value = min(values)
            case "median":
                value = statistics.median(values)
            case "median5":
                value = statistics.median(values[-5:])
            case "mean5":
                value = statistics.fmean(values[-5:])
        return (100 - value if metric.is_accuracy else value) if math.isfinite(value) else None
