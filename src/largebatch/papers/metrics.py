"""What a cell reads from a run's logs. A metric is plain data, so a table can be stored with its results."""

from dataclasses import dataclass, replace
from typing import Literal

Log = Literal["metrics", "measure", "layers", "noise", "timing", "calculated"]  # the last needs no run
Reduction = Literal[
    "first",
    "last",
    "min",
    "median",
    "median5",  # of the last five rows
    "mean5",
    "at_target",  # in the first epoch whose validation accuracy reaches `target`
    "log_slope",  # of a straight line against ln(step), through the epochs at the first rate
    "log_fit",  # that line's R^2
]


@dataclass(frozen=True)
class Metric:
    name: str
    label: str  # for an axis, with its unit
    description: str
    column: str
    reduction: Reduction = "last"
    log: Log = "metrics"
    is_accuracy: bool = False  # 100 less the column, which holds an error
    decimals: int | None = 2  # None: three significant digits
    tensor: str | None = None  # whose rows of layers.csv to read
    target: float | None = None
    relative: bool = False  # divided by the same column of the cell that `Cell.relative_to` names
    factor: float = 1.0  # to its unit
    offset: float = 0.0

    @property
    def counts_errors(self) -> bool:
        return self.column.endswith("_error")


def _error(name: str, reduction: Reduction, when: str) -> Metric:
    label = "top-1 validation error (%)"
    return Metric(name, label, f"{label}{when}", "val_top1_error", reduction)


def _accuracy(name: str, reduction: Reduction, when: str) -> Metric:
    label = "top-1 validation accuracy (%)"
    return Metric(name, label, f"{label}{when}", "val_top1_error", reduction, is_accuracy=True)


FINAL_ERROR = _error("top1_error", "last", " after the last epoch")
MEDIAN_ERROR = _error("median5_top1_error", "median5", ", the median of the last five epochs")
FINAL_ACCURACY = _accuracy("top1_accuracy", "last", " after the last epoch")
PEAK_ACCURACY = _accuracy("peak_top1_accuracy", "min", " at the best epoch")
MEAN_ACCURACY = _accuracy("mean5_top1_accuracy", "mean5", ", the mean of the last five epochs")
MEDIAN_ACCURACY = _accuracy("median5_top1_accuracy", "median5", ", the median of the last five epochs")
FINAL_LOSS = Metric(
    "val_loss", "validation loss (nats)", "validation loss after the last epoch", "val_loss", decimals=3
)
TRAINING_LOSS = Metric(
    "train_loss", "training loss (nats)", "training loss in the last epoch", "train_loss", decimals=3
)
EPOCHS = Metric("epochs", "epochs", "epochs spent", "epoch", decimals=0)
STEPS = Metric("steps", "steps", "steps taken", "step", decimals=0)

DISTANCE = Metric("distance", "distance from the start", "the final weights' L2 distance from the first", "distance")
DISTANCE_SLOPE = Metric(
    "distance_log_slope",
    "slope against ln(step)",
    "the slope of a straight line through the weights' distance from the start against ln(step), at the first rate",
    "distance",
    "log_slope",
)
DISTANCE_FIT = Metric("distance_log_r2", "R² of the fit", "that line's R²", "distance", "log_fit", decimals=3)

# Of runs that measure their parents.
TEST_ACCURACY = Metric(
    "test_accuracy",
    "test accuracy (%)",
    "test accuracy (%) of the final weights, with BN on batch statistics",
    "val_top1_error",
    log="measure",
    is_accuracy=True,
)
TRAINING_ACCURACY = replace(
    TEST_ACCURACY,
    name="train_accuracy",
    label="training accuracy (%)",
    description="training accuracy (%) of the final weights, with BN on batch statistics",
    column="train_top1_error",
)
SHARPNESS = Metric("sharpness", "sharpness", "sharpness (Keskar et al., metric 2.1)", "sharpness", log="measure")
LOSS_AT_MINIMUM = Metric(
    "base_loss", "training loss (nats)", "loss on the training split", "base_loss", log="measure", decimals=None
)
LOSS_AT_PATH_END = Metric(
    "path_end_loss", "training loss (nats)", "training loss at α = 2", "train_loss", log="measure", decimals=None
)
LOSS_AT_PATH_START = replace(
    LOSS_AT_PATH_END, name="path_start_loss", description="training loss at α = -1", reduction="first"
)


def of_tensor(column: str, label: str, tensor: str, reduction: Literal["first", "last"] = "first") -> Metric:
    """A column of layers.csv, which LARS runs write."""
    when = "at the first step" if reduction == "first" else "at the last sampled step"
    return Metric(column, label, f"{label} {when}", column, reduction, "layers", decimals=None, tensor=tensor)


def _timed(name: str, label: str, description: str, column: str | None = None, factor: float = 1.0) -> Metric:
    return Metric(name, label, description, column or name, "median", "timing", decimals=None, factor=factor)


STEP_TIME = _timed("step_ms", "time per step (ms)", "a step's time, after warm-up", "step_s", 1e3)
COMPUTE_TIME = _timed("compute_ms", "part of a step (ms)", "its time with each rank alone", "compute_s", 1e3)
COMMUNICATION_TIME = _timed(
    "communication_ms", "part of a step (ms)", "what combining the ranks adds to it", "communication_s", 1e3
)
LOADING_TIME = _timed("loading_ms", "part of a step (ms)", "what loading adds to it", "loading_s", 1e3)
EPOCH_TIME = _timed("epoch_s", "time per epoch (s)", "an epoch's time at that pace, without validation")
TRAINING_SECONDS = _timed("train_s", "time to train (s)", "all epochs' time at the timed pace, without validation")
TRAINING_HOURS = replace(TRAINING_SECONDS, name="train_h", label="time to train (h)", factor=1 / 3600)
THROUGHPUT = _timed("images_per_s", "throughput (images/s)", "images a second, after warm-up")
PRELOADED_THROUGHPUT = _timed("preloaded_images_per_s", "throughput (images/s)", "the same with batches at hand")
SENT = _timed("sent_mb", "sent per step and worker (MB)", "bytes that a worker sends in a step", "sent_bytes", 1e-6)
SPEED_UP = replace(_timed("speed_up", "speed-up", "the ratio of throughputs", "images_per_s"), relative=True)
EFFICIENCY = replace(
    _timed(
        "efficiency", "efficiency (%)", "throughput per rank against the row that has 100", "images_per_rank_s", 100
    ),
    relative=True,
    decimals=1,
)
STEP_TIME_RISE = replace(
    _timed("step_rise", "rise in time per step (%)", "its rise over the row that has 0", "step_s", 100),
    relative=True,
    offset=-100,
    decimals=1,
)


def _calculated(column: str, label: str, description: str, factor: float = 1.0) -> Metric:
    return Metric(
        column, label, description, column, log="calculated", decimals=0 if factor == 1 else None, factor=factor
    )


ITERATIONS = _calculated("iterations", "iterations", "the run's steps")
OPERATIONS = _calculated("operations", "operations (PFLOP)", "its floating-point operations", 1e-15)
GRADIENT_VOLUME = _calculated("gradient_bytes", "gradients (GB)", "its steps times the size of the weights", 1e-9)
MESSAGE_ROUNDS = _calculated("rounds", "rounds of messages", "its rounds of messages under halving and doubling")

COSTS = {"epoch": "epochs", "step": "steps", "seconds": "training seconds", "gpu_hours": "GPU-hours"}


def to_target(column: str, accuracy: float) -> Metric:
    label = f"{COSTS[column]} to {accuracy:.2f}%"
    note = " (on a CPU, hours per rank)" if column == "gpu_hours" else ""
    decimals = {"step": 0, "epoch": 1}.get(column)
    return Metric(f"{column}_to_target", label, label + note, column, "at_target", decimals=decimals, target=accuracy)
