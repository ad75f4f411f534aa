"""A run's CSV logs."""

import csv
import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from largebatch.files import write_text
from largebatch.store import read_rows

STEP_COLUMNS = ["step", "lr", "loss", "skipped"]
SAMPLE_COLUMNS = {
    "layers": ["step", "tensor", "weight_norm", "grad_norm", "weight_to_grad_ratio", "trust_ratio"],
    "updates": ["step", "worker", "update", "staleness"],
    "noise": ["step", "signal", "noise"],
}
MAX_STEP_ROWS = 2000


def metric_columns(*scores: str) -> list[str]:
    """Those of metrics.csv, for a task with these scores."""
    speed = ("images_per_s", "data_wait_s", "train_s", "ranks", "skipped_steps")
    return ["epoch", "step", "lr", "train_loss", *scores, "val_count", "distance", *speed]


METRIC_COLUMNS = metric_columns("train_top1_error", "val_loss", "val_top1_error", "val_top5_error")


def logs_step(step: int, total_steps: int) -> bool:
    """Long runs log their first steps, where large batches fail, and then evenly spaced ones."""
    half = MAX_STEP_ROWS // 2
    return total_steps <= MAX_STEP_ROWS or step <= half or step % -(-total_steps // half) == 0 or step == total_steps


class CsvLog:
    def __init__(self, path: Path, columns: list[str], steps_done: int) -> None:
        """Drops the rows after `steps_done`, which a killed attempt wrote and this one will write again."""
        self.path, self.columns = path, columns
        self._waiting: list[Mapping[str, object]] = []
        kept = [row for row in read_rows(path) if (row["step"] or "").isdigit() and int(row["step"]) <= steps_done]
        write_text(path, self._lines([dict(zip(columns, columns, strict=True)), *kept]))

    def _lines(self, rows: Iterable[Mapping[str, object]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self.columns, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def add(self, row: Mapping[str, object]) -> None:
        self._waiting.append(row)

    def flush(self, durable: bool = False) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(self._lines(self._waiting))
            if durable:
                file.flush()
                os.fsync(file.fileno())
        self._waiting.clear()
