"""From specs to tasks: which runs they are, where each goes, and whether it can run at all."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import get_args

from largebatch.catalogue import Footprint
from largebatch.data import cocotools
from largebatch.data.decoded import require_fit
from largebatch.data.header import Header, read_header, require_training_images
from largebatch.errors import UserError, unknown
from largebatch.launch.hardware import setup_of
from largebatch.launch.origins import Origin
from largebatch.measures import Algorithm, Parallelism
from largebatch.papers.table import Table
from largebatch.placement import Placement, place, with_parallelism
from largebatch.profile import Profile
from largebatch.runfile import Request, missing_data
from largebatch.spec import RunSpec
from largebatch.store import AGAIN, DataRecord, Run, Setup, Store, data_fingerprint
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

    def __post_init__(self) -> None:
        for name, valid in (("all_reduce", get_args(Algorithm)), ("parallel", get_args(Parallelism))):
            if getattr(self, name) not in valid:
                raise UserError(unknown(name, getattr(self, name), valid))
        for name, least in (("loader_workers", 0), ("checkpoint_steps", 1), ("stop_after", 1)):
            if getattr(self, name) is not None and getattr(self, name) < least:
                raise UserError(f"{name} must be at least {least}, not {getattr(self, name)}")

    @property
    def choices(self) -> str:
        """Those that change a timing."""
        names = ("micro_batch", "compile", "loader_workers", "all_reduce", "parallel")
        given = (name for name in names if getattr(self, name) != getattr(Wishes, name))
        return ", ".join(f"{name} = {getattr(self, name)}" for name in given)


class EarlierRevision(Request):
    """Its own table, or its child, has a later revision of its model. So it stands for an earlier source."""


def mark_earlier(request: Request, latest: Mapping[str, int]) -> Request:
    """With its ancestors. `latest` holds the highest revision of each model in its table."""
    spec = request.spec
    highest = max(spec.revision, latest.get(spec.model, spec.revision))
    parents = tuple(mark_earlier(parent, {**latest, spec.model: highest}) for parent in request.parents)
    kind = EarlierRevision if spec.revision < highest else type(request)
    return replace(kind(**vars(request)), parents=parents)


@dataclass(frozen=True)
class PlannedRun:
    task: Task
    label: str
    data: DataRecord | None  # None while the pack is not at hand
    footprint: Footprint | None  # None for an outside model that has not been checked
    setup: Setup | None = None  # of a timing
    as_recorded: bool = False  # see `Request`, for `peers` too
    peers: tuple[Run, ...] = ()
    twins: tuple[Task, ...] = ()  # the same run, asked for from other folders, whose models may differ
    origins: tuple[Origin, ...] = ()
    current: tuple[Task, ...] = ()  # those of the task and its twins that are not asked for as an earlier revision

    @property
    def stem(self) -> str:
        """What its id starts with on any data that is not at hand, and in any set-up."""
        spec, run = self.task.spec, self.task.run
        if NO_DATA in run.id:
            return spec.hash
        return run.id.rpartition("-")[0] if self.setup else run.id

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
    tables: list[Table] = field(default_factory=list)  # whose definitions a launch stores


def make_plan(
    requests: Iterable[tuple[str, Request]],
    profile: Profile,
    store: Store,
    wishes: Wishes,
    origins: Mapping[str, Sequence[Origin]] | None = None,
) -> Plan:
    """Each request has a label, and `origins` says by label where it comes from."""
    runs: dict[str, PlannedRun] = {}
    obstacles: dict[str, None] = {}
    header_of, check_fit = cache(read_header), cache(require_fit)
    check_trainable = cache(require_training_images)
    setup_here = cache(lambda: setup_of(profile, wishes.choices))

    def data_of(request: Request) -> DataRecord | None:
        if request.pack is None:
            obstacles[missing_data(request.spec.data, profile.data)] = None
            return None
        check_trainable(request.pack)
        check_fit(request.pack, request.spec.transform)
        parents = [data for data in map(data_of, request.parents) if data]
        if request.spec.measure and len({data.fingerprint for data in parents}) > 1:
            raise UserError("other_parent: it saw other data than the parent")
        data = _data_record(request.spec, header_of(request.pack), parents)
        if request.pinned_data not in (None, data.fingerprint):
            wanted = f"{request.spec.hash}-{request.pinned_data}"
            obstacles[f"{request.pack} is not the data of run {wanted}; pass that with --data"] = None
            return None
        return parents[0] if request.spec.measure and parents else data

    def add(label: str, request: Request, asked_from: Sequence[Origin], for_weights: bool = False) -> PlannedRun:
        spec, data = request.spec, data_of(request)
        setup = setup_here() if spec.timing else None
        if setup and not setup.host:
            obstacles["cluster: a timing is stored under its cluster's name, and `scontrol show config` gave none."] = (
                None
            )
        fingerprint = data.fingerprint if data else request.pinned_data or NO_DATA
        run = store.run("-".join([request.superseded or spec.hash, fingerprint, *([setup.key] if setup else [])]))
        while for_weights and run.lacks_weights():  # its logs may be published, so they stay as they are
            run = store.run(run.id + AGAIN)
        parents = [add(f"parent of {label}", parent, asked_from, not run.result()) for parent in request.parents]
        if request.superseded and not run.result():
            obstacles[f"run {run.id} is superseded, since a fix changed its results. Submit its run file anew."] = None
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
                pack_fingerprint=header_of(request.pack).fingerprint if request.pack else None,
                model_files=request.model_files,
            )
            runs[run.id] = PlannedRun(task, label, data, spec.footprint, setup, request.as_recorded)
        runs[run.id] = _also_for(runs[run.id], request, asked_from)
        return runs[run.id]

    for label, request in requests:
        add(label, mark_earlier(request, {}), (origins or {}).get(label, ()))
    return Plan(share_cores(list(runs.values()), profile), profile, store, list(obstacles), choices=wishes.choices)


def _also_for(planned: PlannedRun, request: Request, asked_from: Sequence[Origin]) -> PlannedRun:
    """Several requests may lead to one run."""
    planned = replace(planned, origins=tuple(dict.fromkeys([*planned.origins, *asked_from])))
    if not request.spec.own_model:
        return planned
    twin = replace(planned.task, module_folders=request.module_folders, model_files=request.model_files)
    twins = planned.twins if twin in (planned.task, *planned.twins) else (*planned.twins, twin)
    if not isinstance(request, EarlierRevision) and twin not in planned.current:
        planned = replace(planned, current=(*planned.current, twin))
    return replace(planned, twins=twins, peers=tuple(dict.fromkeys([*planned.peers, *request.peers])))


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
    for parents_data in parents:
        if parents_data.classes != len(header.classes) and not spec.transfers:
            raise UserError(
                f"parent: its data has {parents_data.classes} classes, and this run's has {len(header.classes)}"
            )
    fingerprint = data_fingerprint(spec, header.fingerprint, [each.fingerprint for each in parents])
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
