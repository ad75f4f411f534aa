"""The outside models of a plan: each is checked once, and no run or table gets a second version of its model."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from largebatch.errors import UserError
from largebatch.launch import own_model
from largebatch.launch.own_model import CheckedModel, Source
from largebatch.launch.plan import Plan, PlannedRun
from largebatch.pins.frozen import FrozenCopy
from largebatch.placement import GIB, check_group_fits
from largebatch.store import AGAIN, Run, Store
from largebatch.task import Task


def is_bound(run: Run, queued: Container[str]) -> bool:
    """Whether the run has trained with its model, or is about to. Until then it is free to follow an edit."""
    return bool(run.id in queued or run.result() or run.checkpoints() or run.has_writer())


def _check_key(task: Task) -> str:
    """Runs with equal keys need only one check."""
    spec = task.spec
    needs = (spec.group == 1, bool(spec.noise_every or spec.adversarial))
    model = (spec.model, spec.arguments, spec.backbone, task.module_folders, task.model_files)
    return str((*model, spec.data, spec.transform, needs, task.pack))


@dataclass(frozen=True)
class Models:
    plan: Plan  # with the sizes of its outside models
    sources: Mapping[str, list[Source]]  # by run id: one for each file or table that asks for the run

    def _pairs(self) -> Iterator[tuple[Run, Source]]:
        """Each source, with each run that must be of that model."""
        seen = set()
        for planned in self.plan.runs:
            for source in self.sources.get(planned.task.run.id, ()):
                for run in _runs_sharing_model(planned, self.plan.store):
                    if (run, source.copy.root) not in seen:
                        seen.add((run, source.copy.root))
                        yield run, source

    def require_same(self, queued: Container[str]) -> None:
        for run_id, sources in self.sources.items():
            if any(one.pin.differences(other.pin) for one, other in combinations(sources, 2)):
                folders = " and in ".join(f"/{source.copy.folders[0]}" for source in sources)
                raise UserError(
                    f"the models in {folders} differ, but their runs have the same settings, and so the same id, "
                    f"{run_id}. Give the modules different names, or the runs different values of `revision`."
                )
        for run, source in self._pairs():
            if is_bound(run, queued) and (changed := own_model.differences(run, source)):
                waits = run.id in queued and not (run.result() or run.checkpoints())
                raise UserError(
                    f"the model's source has changed since run {run.id} was {'submitted' if waits else 'trained'}: "
                    f"{', '.join(changed[:5])}. If the edit changes the experiment, raise `revision` in the run file "
                    f"or table{', or cancel the run first' if waits else ''}. If it changes nothing, repeat the "
                    "command with --same-model."
                )

    def pin(self, starting: Container[str], queued: Container[str]) -> None:
        """Record the sources, and give a frozen copy to each run that is `starting`."""
        for planned in self.plan.runs:
            run = planned.task.run
            if run.id not in self.sources:
                continue
            source = self.sources[run.id][0]
            if is_bound(run, queued) and run.source_digests():
                own_model.accept_source(run, source)
            elif run.id in starting:
                own_model.pin_source(run, source)
            # A copy whose linked files have changed, to a version that is now accepted, would be refused.
            outdated = run.frozen_model.exists() and FrozenCopy.of_run(run).changed_files() and not run.has_writer()
            if run.id in starting or (outdated and own_model.is_version_of(run, source)):
                source.copy.install(run)
        for run, source in self._pairs():
            if own_model.differences(run, source) and (run.id in starting or is_bound(run, queued)):
                own_model.accept_source(run, source)


def _runs_sharing_model(planned: PlannedRun, store: Store) -> list[Run]:
    run = planned.task.run
    return [run, store.run(run.id.replace(AGAIN, "")), *planned.peers]


def check_models(plan: Plan, workspace: Path) -> Models:
    checked: dict[str, CheckedModel] = {}

    def model_of(task: Task) -> CheckedModel:
        if (key := _check_key(task)) not in checked:
            checked[key] = own_model.check_model(task, workspace)
        return checked[key]

    runs, sources = [], {}
    for planned in plan.runs:
        task, spec = planned.task, planned.task.spec
        if spec.own_model:
            to_check = planned.current if task.run.result() else (task, *planned.twins)
        else:
            to_check = (task,) if not task.settled and (spec.backbone or not spec.network) else ()
        if models := [model_of(each) for each in to_check]:
            if spec.own_model:
                sources[task.run.id] = [model.source for model in models if model.source]
            if plan.profile.gpus_per_node and plan.profile.gpu_memory_gb:
                check_group_fits(spec, models[0].footprint, int(plan.profile.gpu_memory_gb * GIB))
            planned = replace(planned, footprint=models[0].footprint)
        runs.append(planned)
    return Models(replace(plan, runs=runs), sources)
