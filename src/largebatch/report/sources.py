"""Which runs of a table are of one version of the user's model."""

from collections import defaultdict
from collections.abc import Iterable

from largebatch.pins.record import conflicts
from largebatch.report.reading import Logs


def of_another_source(runs: Iterable[Logs]) -> set[Logs]:
    """For each model and revision, the runs that disagree with the version that has most results."""
    by_model = defaultdict(list)
    for run in dict.fromkeys(runs):
        if run.pin:
            by_model[run.record["resolved"]["model"], run.record["resolved"]["revision"]].append(run)
    return {run for same_name in by_model.values() for run in _minority(same_name)}


def _minority(runs: list[Logs]) -> list[Logs]:
    by_version = defaultdict(list)
    entries = {}
    for run in runs:
        assert run.pin
        by_version[repr(run.pin)].append(run)
        entries[repr(run.pin)] = run.pin.entries

    def results_that_agree(version: str) -> int:
        agreeing = (other for other in by_version if not conflicts(entries[version], entries[other]))
        return sum(bool(run.result) for other in agreeing for run in by_version[other])

    accepted: dict[str, set[str]] = {}
    left_out = []
    for version in sorted(by_version, key=results_that_agree, reverse=True):
        if conflicts(accepted, entries[version]):
            left_out += by_version[version]
        else:
            accepted |= {name: accepted.get(name, set()) | digests for name, digests in entries[version].items()}
    return left_out
