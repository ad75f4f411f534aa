"""The smoke scale: a spec's real network, transforms and optimizer, cut down to two steps."""

from typing import Any

from largebatch.measures import Interpolation, Measure, Sharpness
from largebatch.recipe import Schedule
from largebatch.spec import RunSpec

DETECTOR_IMAGE_SIZE = 96
DETECTOR_ARGS = {"proposals": 64, "rois": 16, "test_proposals": 16, "detections": 4}


def smoke_spec(spec: RunSpec) -> RunSpec:
    """Two epochs of one step: the first at the warm-up's rate, if there is one, and the second at the peak."""
    if spec.measure:
        parent, *other = map(smoke_spec, spec.parents)
        return parent.measured(_shortened(spec.measure), parent.batch, *other)
    if timing := spec.timing:  # without the recipe's rates, which change no time, many cells share a run
        plain = smoke_spec(spec.replace(timing=None)).replace(optimizer={"lr": 0.01}, schedule=Schedule())
        return plain.replace(timing=timing.replace(ranks=min(2, timing.ranks), warmup_steps=1, steps=1, rounds=1))
    rates = spec.rates
    schedule: dict[str, Any] = {"decay": "poly", "power": rates.power} if rates.power else {}
    if rates.warmup != "none":
        schedule |= {"warmup": rates.warmup, "warmup_epochs": 1, "warmup_from": rates.warmup_from}
    batch = 8
    if spec.detects:
        batch = min(batch, spec.batch + spec.batch % 2)
        arguments = {name: value for name, value in spec.model_args.items() if name != "max_size"}
        spec = spec.replace(model_args={}).replace(
            image_size=min(spec.transform.image_size, DETECTOR_IMAGE_SIZE),
            model_args=arguments | DETECTOR_ARGS,
            optimizer={"clip_norm": 1.0},  # after two steps, a backbone's BN statistics do not fit its weights
        )
    return spec.replace(
        batch=batch,
        ghost_batch=2,
        sync=spec.sync.replace(workers=2) if spec.sync and spec.workers else spec.sync,
        dense_batch=4 if spec.dense_rates else None,
        epochs=2,
        train_images=batch,
        val_images=16,
        optimizer={"lr": (spec.dense_rates or rates).peak},  # the dense layers cannot take the others' higher rate
        schedule=Schedule.parse(schedule),
        parent=spec.parent and smoke_spec(spec.parent),
    )


def _shortened(measure: Measure) -> Measure:
    if isinstance(measure, Sharpness):  # in the full space of a large network, L-BFGS-B takes minutes to start
        return measure.replace(iterations=2, dimensions=4)
    return measure.replace(points=4) if isinstance(measure, Interpolation) else measure
