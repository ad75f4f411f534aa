"""What a large batch does to accuracy, and how the papers' remedies repair it, in a minute on a laptop."""

from largebatch.papers.table import Cell, Scale, Table
from largebatch.recipe import LARS, SGD, Schedule
from largebatch.spec import RunSpec

BATCHES = (64, 256, 1024)


def table(scale: Scale) -> Table:
    """It is small already, so `paper` and `small` are the same runs."""
    unscaled = RunSpec(
        model="resnet-tiny",
        data="fashion-sample",
        batch=BATCHES[0],
        epochs=6,
        optimizer=SGD(lr=0.025, nesterov=True, weight_decay=1e-4, no_decay=("norm",)),
        schedule=Schedule(decay="poly", power=1),
    )
    linear = unscaled.replace(schedule={"scaling": "linear", "base_batch": BATCHES[0]})
    warmed = linear.replace(schedule={"warmup": "gradual", "warmup_epochs": 2})
    lars = warmed.replace(optimizer=LARS(lr=2, weight_decay=1e-4, variant="mlperf"), schedule={"scaling": "sqrt"})
    methods = {"unscaled": unscaled, "linear scaling": linear, "linear + warm-up": warmed, "LARS + warm-up": lars}
    cells = [
        # At the base batch there is no rate to warm up to.
        Cell(
            f"batch {batch}",
            method,
            spec.replace(batch=batch, schedule={} if batch > BATCHES[0] else {"warmup": "none"}),
            seeds=2,
        )
        for batch in BATCHES
        for method, spec in methods.items()
    ]
    demo = Table("demo", "Large batches on a Fashion-MNIST sample", cells, scale)
    return demo.smoke() if scale == "smoke" else demo
