"""One small archive from which a reviewer can rebuild tables. It holds only the files and fields named here."""

import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path

import largebatch
from largebatch.errors import UserError
from largebatch.files import atomic_write, read_json
from largebatch.report import definitions, tables
from largebatch.report.scores import Scores
from largebatch.spec import PARENT_FIELDS, RunSpec
from largebatch.store import Run, Store

RUN_FILES = (
    "spec.json",
    "result.json",
    "model.json",
    "metrics.csv",
    "steps.csv",
    "measure.csv",
    "layers.csv",
    "noise.csv",
    "updates.csv",
    "timing.csv",
    "allreduce.csv",
)
ATTEMPT_FIELDS = (
    *("started", "seen", "ended", "outcome", "first_step", "last_step", "version", "commit", "code_digest"),
    *("packages", "devices", "nodes", "ranks", "threads", "micro_batch", "number_type", "compiled", "decoder"),
    *("shares", "all_reduce", "parallel", "transport"),
)
README = """\
The logs behind these tables, exported by largebatch {version}. With largebatch installed, in this folder:

{commands}

They need no data, weights or GPU. tables/ holds the tables as they were at the export, and `table` writes them anew.
"""


def _with_ancestors(runs: list[Run], store: Store) -> list[Run]:
    found, waiting = set(), list(runs)
    while waiting:
        if (run := waiting.pop()) not in found and (run.path / "spec.json").exists():
            found.add(run)
            waiting += [store.run(name) for name in map(run.record().get, PARENT_FIELDS) if name]
    return sorted(found, key=lambda run: run.id)


def _contents(all_scores: list[Scores], runs: list[Run]) -> Iterator[tuple[str, bytes | str]]:
    paths = " ".join(f"definitions/{scores.table.file_stem}.json" for scores in all_scores)
    commands = "\n".join(f"    largebatch {command} {paths} --results ." for command in ("table", "plot", "report"))
    yield "README.txt", README.format(version=largebatch.__version__, commands=commands)
    for scores in all_scores:
        stem = scores.table.file_stem
        yield f"definitions/{stem}.json", json.dumps(definitions.as_record(scores.table), indent=2)
        yield from ((f"tables/{stem}.{suffix}", text) for suffix, text in tables.texts(scores).items())
    for run in runs:
        for name in RUN_FILES:
            if (run.path / name).exists():
                yield f"runs/{run.id}/{name}", (run.path / name).read_bytes()
        for path in run.attempt_paths():
            attempt = {name: value for name, value in read_json(path).items() if name in ATTEMPT_FIELDS}
            yield f"runs/{run.id}/attempts/{path.name}", json.dumps(attempt, indent=2)


def _refuse_paths(specs: list[RunSpec]) -> None:
    """A model's arguments are hashed, so they cannot be left out."""
    for spec in specs:
        if found := re.search(r'[^"]*(?<![\w.])[/~][^"]*/[^"]*', json.dumps(spec.model_args)):
            raise UserError(
                f"model_args holds {found[0]!r}, which may name an account. To export it, add --with-paths."
            )
        _refuse_paths(spec.parents)


def write_archive(all_scores: list[Scores], store: Store, path: Path, with_paths: bool) -> Path:
    """A zip file, since a tar file would record its owner. Its entries all have the same date."""
    if path.suffix.lower() != ".zip":
        raise UserError(f"{path}: the archive is a zip file, so its name should end in .zip")
    distinct = list({scores.table.file_stem: scores for scores in all_scores}.values())
    scored = [logs.run for scores in distinct for score in scores.cells for logs in score.runs + score.training_runs]
    if not scored:
        raise UserError(f"{store.root} holds no run of {distinct[0].table.name} at {distinct[0].table.scale} scale")
    if not with_paths:
        _refuse_paths([cell.spec for scores in distinct for cell in scores.table.cells])
    with atomic_write(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, content in _contents(distinct, _with_ancestors(scored, store)):
            entry = zipfile.ZipInfo(f"{distinct[0].table.file_stem}/{name}")
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return path
