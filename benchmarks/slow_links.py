"""On the test cluster with its links limited: 1-bit SGD against the all-reduce, and the cost model against timings.

tests/slurm/with-cluster.sh python benchmarks/slow_links.py [one-bit | model]
"""

import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from largebatch import api, methods
from largebatch.cli.display import columns
from largebatch.cost.fit import Observation, fit
from largebatch.launch.plan import make_plan
from largebatch.papers import sync_methods
from largebatch.profile import Profile
from largebatch.runfile import known_packs, request_for
from largebatch.store import Run, Store, read_rows

CLUSTER = Path(__file__).parents[1] / "tests" / "slurm" / "cluster.sh"
SITE = Profile(partition="main", gpus_per_node=0, cpus_per_node=1, max_ranks=2, sbatch={"nodelist": "n1,n2"})
RUN = sync_methods.recipe("small")
ONE_BIT_MBIT = 400
NETWORKS = {
    "F1": RUN,
    "wide ResNet block": RUN.replace(model="resnet-tiny", model_args={"width": 128}, batch=64),
    "F1, four times the batch": RUN.replace(batch=1024),
    "C1": RUN.replace(model="keskar-c1", batch=64),
    "ResNet-18": RUN.replace(model="resnet18", batch=64),
    "WRN-16-4": RUN.replace(model="wrn-16-4", batch=8, ghost_batch=4),
    "F2": RUN.replace(model="keskar-f2", batch=512),
}
FITTED_MBIT, FITTED_NETWORKS = (200, 2000), 2
PREDICTED = {100: (1, 2), 500: (3, 4, 5), 1000: (0, 3, 6), 4000: (2, 4, 5)}  # by rate, the indices of networks


def cluster(action: str, *arguments: str) -> str:
    command = [CLUSTER, action, os.environ["LARGEBATCH_TEST_CLUSTER"], *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def run_all(specs: list[api.RunSpec], mbit: int, store: Store) -> list[Run]:
    cluster("rate", f"{mbit}mbit")
    site = SITE.replace(network_gbit=mbit / 1000)
    if specs[0].timing and specs[0].timing.ranks == 1:
        site = site.replace(sbatch={})
    requests = [(spec.model, request_for(spec, known_packs({}))) for spec in specs]
    grid = make_plan(requests, site, store, api.Wishes(ranks=2))
    api.run(grid, api.Guards())
    return [planned.task.run for planned in grid.runs]


def sent_bytes() -> int:
    """By both nodes' interfaces, with all headers."""
    listings = (cluster("exec", node, "cat", "/proc/net/dev") for node in ("n1", "n2"))
    return sum(int(listing.partition("eth0:")[2].split()[8]) for listing in listings)


def one_bit(store: Store) -> None:
    lines = [["", "sent (MB)", "submission to end (s)", "training (s)", "accuracy (%)"]]
    for name, spec in (("all-reduce", RUN), ("1-bit", RUN.replace(sync=methods.OneBit(workers=2)))):
        before, started = sent_bytes(), time.monotonic()
        (run,) = run_all([spec], ONE_BIT_MBIT, store)
        seconds, epochs = time.monotonic() - started, read_rows(run.metrics_csv)
        training, accuracy = sum(float(row["train_s"]) for row in epochs), 100 - float(epochs[-1]["val_top1_error"])
        values = ((sent_bytes() - before) / 1e6, seconds, training, accuracy)
        lines.append([name, *(f"{value:.2f}" for value in values)])
    print(f"Two nodes at {ONE_BIT_MBIT} Mbit/s\n{columns(lines)}")


def model(store: Store) -> None:
    """Every network is timed on one rank. Only the first two are timed on two for the fit, at two rates."""
    names, specs = list(NETWORKS), list(NETWORKS.values())

    def observe(chosen: list[api.RunSpec], ranks: int, mbit: int) -> list[Observation]:
        timings = [
            spec.replace(batch=spec.batch * ranks // 2).timed(ranks, warmup_steps=3, steps=2, rounds=5)
            for spec in chosen
        ]
        found = list(filter(None, map(Observation.of, run_all(timings, mbit, store))))
        assert len(found) == len(chosen), "a timing failed, or its ranks shared cores"
        return found

    seen = observe(specs, 1, FITTED_MBIT[0])
    seen += [each for mbit in FITTED_MBIT for each in observe(specs[:FITTED_NETWORKS], 2, mbit)]
    lines = [["network", "gradients (MB)", "Mbit/s", "predicted (ms)", "measured (ms)", "error"]]
    for mbit, indices in PREDICTED.items():
        fitted = fit(replace(seen[0].setup, network_gbit=mbit / 1000), seen)
        for index, each in zip(indices, observe([specs[index] for index in indices], 2, mbit), strict=True):
            work = fitted.work(each.spec, None)
            assert work
            predicted, measured = fitted.step(each.spec, each.placement, work).total_s, each.step.total_s
            times = (f"{1e3 * predicted:.0f}", f"{1e3 * measured:.0f}", f"{predicted / measured - 1:+.1%}")
            lines.append([names[index], f"{4e-6 * each.footprint.parameters:.1f}", str(mbit), *times])
    print(f"{columns(lines)}\nAt {mbit} Mbit/s: {fitted.basis(RUN)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or ["one-bit", "model"]:
            {"one-bit": one_bit, "model": model}[part](Store(Path(folder)))
