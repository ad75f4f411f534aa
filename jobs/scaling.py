"""Weak and strong scaling of one run. Copy this file, and put your own run and rank counts in it.

python jobs/scaling.py reproduce --cluster jobs/clusters/infiniband.toml
"""

from largebatch import cli
from largebatch.api import Scale, Table
from largebatch.papers import goyal, scaling


def tables(scale: Scale) -> list[Table]:
    run, ranks = goyal.recipe(scale), [1, 2, 4, 8, 16, 32, 64]
    if scale == "small":
        run, ranks = run.replace(model_args={"width": 64}), ranks[:4]
    whole = run.replace(batch=ranks[-1] * run.group)
    return [
        scaling.study("weak-scaling", "Weak scaling: one BN group a rank", scaling.weak(run, ranks, steps=20), scale),
        scaling.study("strong-scaling", "Strong scaling: one batch", scaling.strong(whole, ranks, steps=10), scale),
    ]


if __name__ == "__main__":
    cli.script(__file__, "submit")
