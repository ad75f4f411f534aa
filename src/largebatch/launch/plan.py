"""From specs to tasks: which runs they are, where each goes, and whether it can run at all."""

import hashlib
import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from largebatch.catalogue import Footprint
from largebatch.data import cocotools
from largebatch.data.decoded import require_fit
from largebatch.data.header import Header, read_header
from largebatch.errors import UserError
from largebatch.launch.hardware import setup_of
from largebatch.measures import Algorithm, Parallelism
from largebatch.placement import Placement, place, with_parallelism
from largebatch.profile import Profile
from largebatch.runfile import Request, missing_data
from largebatch.spec import RunSpec
from largebatch.store import AGAIN, DataRecord, Setup, Store
from largebatch.task import Task

NO_DATA = "DATA"  # stands for the fingerprint in the id of a run whose pack is not at hand
HOST_OVERHEAD_BYTES = 1 << 29


@dataclass(frozen=True)
class Wishes:
    """What the command line may fix that the launcher would otherwise choose."""

    ranks: int | None = None
    micro_batch: int | None = None
    compile: bool | None = None
    loader_workers: int | None = None
    checkpoint_steps: int | None = None
    stop_after: int | None = None
    all_reduce: Algorithm = "backend"
    parallel: Parallelism = "data"

    @property
    def choices(self) -> str:
        """Those that change a timing."""
        names = ("micro_batch", "compile", "loader_workers", "all_reduce", "parallel")
        given = (name for name in names if getattr(self, name) != getattr(Wishes, name))
        return ", ".join(f"{name} = {getattr(self, name)}" for name in given)


@dataclass(frozen=True)
class PlannedRun:
    task: Task
    label: str
    data: DataRecord | None  # None while the pack is not at hand
    footprint: Footprint | None  # None for an outside model that has not been checked
    setup: Setup | None = None  # of a timing

    @property
    def stem(self) -> str:
        """What its id starts with on any data that is not at hand, and in any set-up."""
        spec, run = self.task.spec, self.task.run
        return spec.hash if not self.data else run.id.rpartition("-")[0] if self.setup else run.id

    @property
    def steps_per_epoch(self) -> int | None:
        spec = self.task.spec
        published = spec.data_set.counts
        images = self.data.train_images if self.data else published and published[0]
        return max(1, min(images, spec.train_images or images) // spec.batch) if images else None

    @property
    def total_steps(self) -> int | None:
        """For a measure, the training steps that would take about as long."""
        spec = self.task.spec
        if spec.timing:
            return spec.timing.steps_of_work
        epochs = spec.measure.epochs_of_work if spec.measure else spec.epochs
        return self.steps_per_epoch and math.ceil(self.steps_per_epoch * epochs)


@dataclass(frozen=True)
class Plan:
    """Parents come before their children, and every first seed before any second one."""

    runs: list[PlannedRun]
    profile: Profile
    store: Store
    obstacles: list[str] = field(default_factory=list)  # what must be supplied before a launch
    notes: list[str] = field(default_factory=list)
    choices: str = ""  # the wishes that change a run's speed


def make_plan(requests: Iterable[tuple[str, Request]], profile: Profile, store: Store, wishes: Wishes) -> Plan:
    runs: dict[str, PlannedRun] = {}
    obstacles: dict[str, None] = {}
    header_of, check_fit = cache(read_header), cache(require_fit)
    setup_here = cache(lambda: setup_of(profile, wishes.choices))

    def data_of(request: Request) -> DataRecord | None:
        if request.pack is None:
            obstacles[missing_data(request.spec.data, profile.data)] = None
            return None
        check_fit(request.pack, request.spec.transform)
        parents = [data for data in map(data_of, request.parents) if data]
        if request.spec.measure and len({data.fingerprint for data in parents}) > 1:
            raise UserError("other_parent: it saw other data than the parent")
        data = _data_record(request.spec, header_of(request.pack), parents)
        return parents[0] if request.spec.measure and parents else data

    def add(label: str, request: Request, for_weights: bool = False) -> PlannedRun:
        spec, data = request.spec, data_of(request)
        setup = setup_here() if spec.timing else None
        if setup and not setup.host:
            obstacles["cluster: a timing is stored under its cluster's name, and `scontrol show config` gave none."] = (
                None
            )
        run = store.run("-".join([spec.hash, data.fingerprint if data else NO_DATA, *([setup.key] if setup else [])]))
        while for_weights and run.lacks_weights():  # its logs may be published, so they stay as they are
            run = store.run(run.id + AGAIN)
        parents = [add(f"parent of {label}", parent, not run.result()) for parent in request.parents]
        if spec.detects and not run.result():
            if not cocotools.installed():
                obstacles[cocotools.MISSING] = None
            if spec.backbone and not request.backbone:
                obstacles["backbone: the file of these weights is not at hand. Name it in a run file."] = None
        if run.id not in runs:
            try:
                placement = _placement(spec, profile, wishes)
            except UserError:
                if not run.result():  # a finished run need not fit this site
                    raise
                placement = Placement()
            task = Task(
                spec,
                run,
                request.pack or Path(),
                placement,
                request.module_folders if spec.own_model else (),
                tuple(parent.task.run for parent in parents),
                None if spec.timing else wishes.stop_after,
                wishes.checkpoint_steps,
                profile.site,
                backbone=request.backbone,
            )
            footprint = spec.network.footprint(spec.transform.image_size) if spec.network else None
            runs[run.id] = PlannedRun(task, label, data, footprint, setup)
        return runs[run.id]

    for label, request in requests:
        add(label, request)
    return Plan(share_cores(list(runs.values()), profile), profile, store, list(obstacles), choices=wishes.choices)


def _placement(spec: RunSpec, profile: Profile, wishes: Wishes) -> Placement:
    """What a timing names for itself stands, and the wishes fill in the rest."""
    timing = spec.timing
    parallel = timing.parallel if timing and timing.parallel != "data" else wishes.parallel
    all_reduce = timing.all_reduce if timing and timing.all_reduce != "backend" else wishes.all_reduce
    placement = with_parallelism(place(spec, profile, wishes.ranks, wishes.micro_batch), spec, parallel)
    compiled = wishes.compile
    if timing and compiled is None and placement.device == "cuda":
        compiled = parallel == "data"  # alike on any number of ranks, and split layers cannot be compiled
    return replace(placement, compile=compiled, loader_workers=wishes.loader_workers, all_reduce=all_reduce)


def _data_record(spec: RunSpec, header: Header, parents: list[DataRecord]) -> DataRecord:
    images = min(header.counts["train"], spec.train_images or header.counts["train"])
    if spec.batch > images and not spec.measure:
        valid = images // spec.group * spec.group or images
        raise UserError(
            f"batch = {spec.batch} is above the {images} training images; the nearest valid choice is {valid}"
        )
    fingerprint = header.fingerprint
    for parents_data in parents:
        if parents_data.fingerprint == header.fingerprint:
            continue
        if parents_data.classes != len(header.classes) and not spec.transfers:
            raise UserError(
                f"parent: its data has {parents_data.classes} classes, and this run's has {len(header.classes)}"
            )
        fingerprint = hashlib.sha256(f"{parents_data.fingerprint} {fingerprint}".encode()).hexdigest()[:12]
    return DataRecord(fingerprint, header.counts["train"], header.counts["val"], len(header.classes))


def share_cores(runs: list[PlannedRun], profile: Profile) -> list[PlannedRun]:
    """On a CPU, several runs on a core each finish sooner than one after another on all cores.

    Finished runs count too: the number of threads changes the rounding, so a resumed grid must keep it.
    """
    sharing = [run for run in runs if not run.task.spec.timing]
    if not profile.is_local_cpu or not sharing:
        return runs
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    largest = max(run.footprint.bytes_needed(run.task.spec.group, 4) if run.footprint else 4 << 30 for run in sharing)
    ranks = sum(run.task.placement.ranks for run in sharing)
    at_once = max(1, min(ranks, memory // 2 // (largest + HOST_OVERHEAD_BYTES)))
    cores = max(1, profile.cpus_per_node // max(at_once, *(run.task.placement.ranks for run in sharing)))
    return [
        replace(run, task=replace(run.task, placement=replace(run.task.placement, cores_per_rank=cores)))
        if not run.task.spec.timing
        else run
        for run in runs
    ]
