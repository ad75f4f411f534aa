"""Trying a profile with a tiny job, and saying what to mend."""

import re
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

from largebatch.errors import UserError
from largebatch.files import write_text
from largebatch.launch import code, slurm
from largebatch.launch.batch import PREFIX
from largebatch.launch.doctor_checks import BIND_HINT, fast_path_findings
from largebatch.launch.doctor_records import Finding, RankRecord, Visit, read_records
from largebatch.launch.partitions import exceeded_limit
from largebatch.launch.sbatch import Script, enter_command, resources, srun_flags
from largebatch.locks import locked
from largebatch.placement import Placement
from largebatch.profile import Profile
from largebatch.store import Store

RANK_MODULE = "largebatch.launch.doctor_rank"
JOB_MINUTES = 15
POLL_S = (0.5, 15.0)
LOG_LINES = 8
SETUP_FAILED, SETUP_ENDED = "doctor: setup failed:", "doctor: setup ended"
# Commands inside a sourced file may fail harmlessly, so only the profile's own lines are reported.
WATCH_SETUP = f"""trap '[ "${{#BASH_SOURCE[@]}}" -gt 1 ] || echo "{SETUP_FAILED} $BASH_COMMAND"' ERR"""
# The reasons for which a job waits until someone changes it or the cluster.
HOPELESS = re.compile(r"Partition(Config|Inactive|NodeLimit|TimeLimit)|BadConstraints|Invalid|PerJob|NotAllowed")
HOPELESS_S = 10  # for such a reason to clear, if it is only passing
SBATCH_REMEDY = (
    "Compare partition, account, qos, constraint, gpu_flag, memory_flag, time limit and sizes with what "
    "`largebatch doctor --init` drafts."
)


def examine(
    profile: Profile, store: Store, timeout_s: float, queue_s: float, say: Callable[[str], None]
) -> list[Finding]:
    """`timeout_s` bounds each check, and `queue_s` the wait for the job to start."""
    on_slurm = profile.scheduler == "slurm"
    if on_slurm and not slurm.available():
        raise UserError("the profile is for SLURM, and squeue is not on PATH. Run doctor on the login node.")
    folder = store.launch_folder / f"{PREFIX}doctor-{uuid.uuid4().hex[:8]}"
    visit = Visit(folder, profile, _shape(profile, 2 * profile.slots_per_node), _requirements(), timeout_s)
    visit.write()
    say(f"Logs: {folder}")
    with locked(visit.lock, 0, f"{folder} is in use"):
        if not on_slurm:
            _run_here(visit)
            return rank_findings(visit) + fast_path_findings(profile, store)
        if failure := _run_job(visit, store, queue_s, say):
            return [failure]
    return [_largest_job(visit), *job_findings(visit), *fast_path_findings(profile, store)]


def _shape(profile: Profile, ranks: int) -> Placement:
    ranks, slots = min(ranks, profile.rank_limit), profile.slots_per_node
    return Placement(
        "cuda" if profile.gpus_per_node else "cpu", -(-ranks // slots), ranks, profile.cpus_per_node // slots
    )


def _requirements() -> list[str]:
    with suppress(metadata.PackageNotFoundError):
        return metadata.requires("largebatch") or []
    return []


def _run_here(visit: Visit) -> None:
    command = [sys.executable, "-P", "-u", "-m", RANK_MODULE, str(visit.folder)]
    with visit.log.open("a") as log:
        ranks = [
            subprocess.Popen([*command, str(rank)], stdout=log, stderr=log) for rank in range(visit.placement.ranks)
        ]
    try:
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.05)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


def _parameters(visit: Visit, profile: Profile, placement: Placement, requeue: bool) -> dict[str, Any]:
    parameters = resources(profile, placement)
    parameters["job_name"] = visit.folder.name
    parameters["additional_parameters"] |= {"output": str(visit.log), "requeue" if requeue else "no-requeue": True}
    return parameters


def _script(visit: Visit, store: Store) -> Script:
    profile = visit.profile.replace(
        time_limit_minutes=min(visit.profile.time_limit_minutes, max(JOB_MINUTES, round(visit.timeout_s / 15))),
        setup=(WATCH_SETUP, *visit.profile.setup, "trap - ERR", f"echo '{SETUP_ENDED}'"),
    )
    srun = ["srun", "--label", *srun_flags(profile, visit.placement)]
    commands = [
        'unset "${!SLURM_CPU_BIND@}" "${!SRUN_@}"',
        shlex.join([*srun, *enter_command(profile, store), RANK_MODULE, str(visit.folder)]),
    ]
    return Script(visit.folder, commands, _parameters(visit, profile, visit.placement, requeue=False))


def _run_job(visit: Visit, store: Store, queue_s: float, say: Callable[[str], None]) -> Finding | None:
    """Returns why the job did not run, if it did not."""
    job = _script(visit, store)
    code.freeze(store)
    try:
        job_id = job.send()
    except UserError as error:
        reasons = re.findall(r"^sbatch: (?:error: )?(.*)", str(error).replace("sbatch: ", "\nsbatch: "), re.MULTILINE)
        detail = f"sbatch refused the job: {'; '.join(reasons)}" if reasons else str(error)
        return Finding("submission", "failed", detail, SBATCH_REMEDY)
    deadline, pause, said = time.monotonic() + queue_s, POLL_S[0], ""
    query = ["squeue", "--noheader", "--all", f"--name={visit.folder.name}", "--format=%T|%r"]
    query.append("--states=PENDING,CONFIGURING,RUNNING,SUSPENDED")  # a node can take long to complete a job
    listing = "queued"
    try:
        while listing := slurm.call(*query).strip():
            state, _, reason = listing.partition("|")
            if listing != said:
                say(f"Job {job_id}: {state.lower()}" + ("" if reason == "None" else f" ({reason})"))
                said, pause, since = listing, POLL_S[0], time.monotonic()
            if state == "PENDING" and HOPELESS.search(reason) and time.monotonic() > since + HOPELESS_S:
                return Finding("submission", "failed", f"SLURM would never start the job: {reason}", SBATCH_REMEDY)
            if state == "PENDING" and time.monotonic() > deadline:
                remedy = "Raise --queue-minutes, or try when `sinfo` shows idle nodes."
                return Finding("submission", "failed", f"the job did not start in time: {reason}", remedy)
            time.sleep(pause)
            pause = min(pause * 1.1, POLL_S[1])
    finally:
        if listing:  # also on Ctrl-C
            slurm.call("scancel", job_id)
    return None


def _largest_job(visit: Visit) -> Finding:
    """The doctor's job is small and short. This asks about the largest that the profile allows, and queues nothing."""
    profile, path = visit.profile, visit.folder / "largest.sbatch"
    placement = _shape(profile, profile.rank_limit)
    write_text(path, Script(visit.folder, ["true"], _parameters(visit, profile, placement, profile.requeue)).text)
    size = f"{placement.ranks} ranks for {profile.time_limit_minutes} minutes"
    remedy = "Lower max_ranks or time_limit_minutes; where the site forbids requeueing, set requeue = false."
    try:
        slurm.call("sbatch", "--test-only", str(path))
        # By default sbatch accepts a job above its partition's limits, which then waits for ever.
        excess = exceeded_limit(profile.partition, placement.nodes, profile.time_limit_minutes)
    except UserError as error:
        return Finding("submission", "failed", f"a job of {size} would not run: {' '.join(str(error).split())}", remedy)
    if excess:  # a QOS may lift it
        return Finding(
            "submission", "warning" if profile.qos else "failed", f"a job of {size} is above {excess}", remedy
        )
    return Finding("submission", "ok", f"SLURM accepts jobs of up to {size}")


def _log_end(visit: Visit) -> str:
    lines = visit.log.read_text(errors="replace").splitlines()
    telling = [
        line for line in lines if not re.match(r"doctor: |srun: .*(Terminat|Killed|aborted)|.*\*\*\* STEP", line)
    ]
    return "".join(f"\n{line}" for line in telling[-LOG_LINES:])


def job_findings(visit: Visit) -> list[Finding]:
    if visit.log not in visit.folder.iterdir():
        detail = "the job left no log: it was cancelled, or its node cannot write to the results folder"
        return [Finding("results folder", "failed", detail, "Pass --results with a folder that all nodes share.")]
    log = visit.log.read_text(errors="replace")
    remedy = "Correct the profile's setup lines. They run in bash, and not in a login shell."
    if SETUP_ENDED not in log:
        return [Finding("setup", "failed", f"the job ended within its setup lines{_log_end(visit)}", remedy)]
    failed = re.findall(f"{SETUP_FAILED} (.*)", log)
    setup = [Finding("setup", "failed", f"this command failed: {command}", remedy) for command in failed]
    return (setup or [Finding("setup", "ok", "no line failed")]) + rank_findings(visit)


def rank_findings(visit: Visit) -> list[Finding]:
    records, ranks = read_records(visit.folder), visit.placement.ranks
    if len(records) < ranks:
        detail = f"{ranks - len(records)} of {ranks} ranks did not start{_log_end(visit)}"
        remedy = (
            "Set python (and setup) to a Python 3.11 or later with largebatch's dependencies. Every node must be "
            f"able to write to the results folder. {BIND_HINT}"
        )
        return [Finding("python", "failed", detail, remedy)]
    hosts = ", ".join(dict.fromkeys(record.host for record in records))
    started = Finding("python", "ok", f"{ranks} rank{'s' * (ranks > 1)} started on {hosts}")
    return [started, *_merged(records)]


def _merged(records: list[RankRecord]) -> list[Finding]:
    """Each finding once, with its hosts unless all share it."""
    hosts: dict[Finding, dict[str, None]] = {}
    for record in records:
        for finding in record.findings:
            hosts.setdefault(finding, {})[record.host] = None
    # When one rank stops, all are ended. Those furthest behind are the cause, unless a rank gave its own.
    if stuck := [record for record in records if record.unfinished]:
        last = min(stuck, key=lambda record: record.checks_begun)
        assert last.unfinished
        if not any(each.check == last.unfinished.check and each.verdict == last.unfinished.verdict for each in hosts):
            hosts[last.unfinished] = {record.host: None for record in stuck if record.unfinished == last.unfinished}
    everywhere = {record.host for record in records}
    order = list(dict.fromkeys(finding.check for finding in hosts))
    return [
        finding if set(on) == everywhere else replace(finding, detail=f"on {', '.join(on)}: {finding.detail}")
        for finding, on in sorted(hosts.items(), key=lambda item: order.index(item[0].check))
    ]
