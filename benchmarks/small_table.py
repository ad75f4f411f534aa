"""A whole small table on the CPU, from the command to its end, against its runs as plain scripts, one by one."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from largebatch.catalogue import DATA_SETS
from largebatch.data.header import SPLITS
from largebatch.data.pack import Split
from largebatch.papers import goyal
from largebatch.store import Run

TABLE = goyal.table1


def _run(*arguments: object) -> tuple[float, str]:
    started, environment = time.perf_counter(), os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - started, done.stdout


def small_table(folder: Path, tiny: bool) -> dict[str, Any]:
    """The final errors show that both sides did the same work. Their shuffles differ."""
    only, table = "gradual" if tiny else "", TABLE("small").with_seeds(1) if tiny else TABLE("small")
    specs = [spec for _, _, spec in table.runs(only)]
    arrays = {}
    for name in SPLITS:
        split = Split(DATA_SETS[specs[0].data].embedded, name)
        arrays |= {name: np.stack([split.pixels(index) for index in range(len(split))]), f"{name}_labels": split.labels}
    np.savez(folder / "images.npz", **arrays)

    options = ["--only", only, "--seeds", 1] if tiny else []
    ours_s, _ = _run("-m", "largebatch", "reproduce", TABLE.name, "--scale", "small", "--results", folder, *options)
    results = [Run(path).result() for path in folder.glob("runs/*")]
    scripts = [_run(Path(__file__).with_name("plain_script.py"), json.dumps(spec.as_given()), folder) for spec in specs]
    plain_s, plain_errors = sum(seconds for seconds, _ in scripts), [float(text.split()[-1]) for _, text in scripts]
    errors = [result.get("val_top1_error", np.nan) for result in results], plain_errors
    ours, plain = (statistics.median(np.nan_to_num(each, nan=100)) for each in errors)
    lines = [
        f"{table.file_stem}, {len(specs)} runs on the CPU",
        f"  largebatch, with its table and figures {ours_s:6.1f} s, median error {ours:.1f}%",
        f"  plain scripts, one by one              {plain_s:6.1f} s, median error {plain:.1f}%",
        f"  largebatch is {plain_s / ours_s:.2f}x the plain scripts",
    ]
    return {"lines": lines, "seconds": {"largebatch": ours_s, "plain scripts": plain_s}}
