"""Which fast paths a run takes. Rank 0 decides, from the site's setting, a stored trial or a new one."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from largebatch.cost.traffic import gradient_bytes
from largebatch.fast_paths import CUDA_GRAPHS, FastPath
from largebatch.files import write_text
from largebatch.locks import Busy
from largebatch.pulse import Phase, Pulse, Stopped
from largebatch.store import Store, digest
from largebatch.sync.world import World
from largebatch.task import Task
from largebatch.trial.graphs_on_ranks import Clearance, cluster_key
from largebatch.trial.isolation import POLL_S, CandidateFailed, Tick
from largebatch.trial.run import repays_trial, run_trial
from largebatch.trial.subject import Subject, ranks_are_alike
from largebatch.trial.turns import SharedGpu, lock_folder, turn
from largebatch.trial.verdicts import Trial, find_trial, trial_path

RANKS_DIFFER = "the ranks differ in GPU model or versions"  # so what holds for rank 0 may not hold for the others


@dataclass(frozen=True)
class Choice:
    paths: tuple[FastPath, ...] = ()
    unused: tuple[str, ...] = ()  # each names paths, and says why they are left out
    trial_file: str | None = None  # the name of the file that holds the verdicts

    @property
    def note(self) -> str | None:
        return f"Fast paths not used: {'; '.join(self.unused)}" if self.unused else None


@contextmanager
def fast_paths_chosen(task: Task, world: World, pulse: Pulse) -> Iterator[tuple[Task, Choice]]:
    """The task with its placement's fast paths filled in. The run trains inside this context.

    All ranks must enter it, and all raise `Stopped` if one is asked to stop while they wait for a trial.
    """
    link = _Link(world, pulse)
    gpu = None
    if task.site.runs_per_gpu > 1 and world.size == 1:
        gpu = SharedGpu(_store_of(task), str(torch.cuda.get_device_properties(world.device).uuid))
    with ExitStack() as training:
        with ExitStack() as entrance:
            if gpu:
                entrance.enter_context(turn(gpu.entrance, link.tick))
            chosen = _choose(task, world, link, gpu)
            if gpu:
                training.enter_context(gpu.training())
        yield chosen


def _store_of(task: Task) -> Store:
    return Store(task.run.path.parents[1])


class _Link:
    """Keeps the ranks in touch while rank 0 decides: their watchdogs see life, and all learn of a request to stop."""

    def __init__(self, world: World, pulse: Pulse) -> None:
        self.world, self.pulse = world, pulse
        self._all_stop = False

    def tick(self) -> None:
        self._exchange(None)

    def announce(self, choose: Callable[[], Choice]) -> Choice:
        try:
            choice = choose()
        except Stopped:
            if not self._all_stop:  # the signal reached only a candidate's process
                self.pulse.request_stop()
                self.tick()
            raise
        self._exchange(choice)
        return choice

    def wait_for_choice(self) -> Choice:
        """Rank 0 sets the pace. So it never waits in a collective, whose kernel would slow the GPU that it times."""
        choice = None
        while choice is None:
            choice = self._exchange(None)
        return choice

    def _exchange(self, choice: Choice | None) -> Choice | None:
        self.pulse.beat(Phase.STARTING)
        reports = self.world.gather((choice, self.pulse.stop_requested))
        leaders_choice = reports[0][0]
        if leaders_choice is None and any(stop for _, stop in reports):
            self._all_stop = True
            raise Stopped
        return leaders_choice


def _choose(task: Task, world: World, link: _Link, gpu: SharedGpu | None) -> tuple[Task, Choice]:
    placement = task.placement
    if placement.fast_paths is not None or task.spec.measure:
        return task, Choice(tuple(placement.fast_paths or ()))
    if task.site.fast_paths == ():
        choice = Choice(unused=("all (the fast_paths setting asks for the stock path)",))
    else:
        subject = Subject.of(task, world)
        chooser = _Chooser(subject, ranks_are_alike(world), link.tick, gpu)
        choice = link.announce(chooser.choose) if world.leader else link.wait_for_choice()
        if choice.paths:  # the verdicts hold for this pass, whatever memory is free by now
            placement = replace(placement, micro_batch=subject.compute.micro_batch, compile=subject.compute.compile)
    return replace(task, placement=replace(placement, fast_paths=choice.paths)), choice


class _NoTrial(Exception):
    """Why there are no verdicts."""


class _Chooser:
    def __init__(self, subject: Subject, alike: bool, tick: Tick, gpu: SharedGpu | None) -> None:
        self.subject, self.alike, self.tick, self.gpu = subject, alike, tick, gpu
        self.site, self.placement, self.store = subject.task.site, subject.task.placement, _store_of(subject.task)

    def choose(self) -> Choice:
        named = self.site.fast_paths
        paths = tuple(path for path in self.subject.applicable_paths() if named is None or path in named)
        if CUDA_GRAPHS not in paths or self.placement.ranks == 1:
            return self._among(paths)

        if not self.alike:
            return self._without_graphs(paths, RANKS_DIFFER)
        all_reduce_s = self._all_reduce_s()
        if all_reduce_s is None:
            return self._without_graphs(paths, "with several ranks, `largebatch doctor` must first pass them here")
        choice = self._among(paths)
        if named is None and CUDA_GRAPHS in choice.paths and (saved_s := self._graphs_save_s(paths)) <= all_reduce_s:
            times = f"they save {1e3 * saved_s:.3g} ms a step, and expose an all-reduce of {1e3 * all_reduce_s:.3g} ms"
            return self._without_graphs(paths, times)
        return choice

    def _all_reduce_s(self) -> float | None:
        """At the bandwidth that `doctor` measured. None unless it has passed graphs on such ranks."""
        clearance = Clearance.find(self.store, cluster_key(self.site, self.subject.device))
        size = gradient_bytes(self.subject.task.spec, self.subject.traits.footprint.parameters)
        return clearance.all_reduce_s(size, self.placement.ranks, self.placement.nodes) if clearance else None

    def _graphs_save_s(self, paths: tuple[FastPath, ...]) -> float:
        verdict = next(verdict for verdict in self._trial(paths).verdicts if verdict.path == CUDA_GRAPHS)
        assert verdict.pass_s is not None
        return (verdict.before_s - verdict.pass_s) * len(self.subject.pass_sizes)

    def _without_graphs(self, paths: tuple[FastPath, ...], reason: str) -> Choice:
        """The other paths have a trial of their own, since what they gain depends on the launch overhead."""
        choice = self._among(tuple(path for path in paths if path != CUDA_GRAPHS))
        return replace(choice, unused=(f"{CUDA_GRAPHS} ({reason})", *choice.unused))

    def _among(self, paths: tuple[FastPath, ...]) -> Choice:
        if not paths or self.site.fast_paths is not None:
            return Choice(paths)
        try:
            trial = self._trial(paths)
        except _NoTrial as reason:
            return Choice(unused=(f"{', '.join(paths)} ({reason})",))
        unused = tuple(str(verdict) for verdict in trial.verdicts if verdict.outcome != "kept")
        return Choice(trial.kept, unused, trial_path(self.store, trial.key).name)

    def _trial(self, paths: tuple[FastPath, ...]) -> Trial:
        """The stored trial, or else a new one."""
        if not self.alike:
            raise _NoTrial(RANKS_DIFFER)
        if trial := find_trial(self.store, self.subject.key(paths)):
            return trial
        if not repays_trial(self.subject, paths):
            raise _NoTrial("the run is too short to repay a trial")
        # A job that is shorter than the trial would otherwise never come to train.
        interrupted = self.subject.task.run.launch_folder / "trial-interrupted"
        if interrupted.exists():
            interrupted.unlink()
            raise _NoTrial("the last start was stopped during its trial, so this one trains first")
        try:
            return self._new_trial(paths)
        except Stopped:
            write_text(interrupted, "")
            raise

    def _new_trial(self, paths: tuple[FastPath, ...]) -> Trial:
        """Of the runs that need the same trial, one makes it and the others wait."""
        key = self.subject.key(paths)
        while self.gpu and self.gpu.is_busy():
            time.sleep(POLL_S)
            self.tick()
            if trial := find_trial(self.store, key):
                return trial
        try:
            with turn(lock_folder(self.store) / digest(key), self.tick, self.site.startup_timeout_s):
                trial = find_trial(self.store, key)
                if trial is None:
                    print(f"Trying the fast paths: {', '.join(paths)}")
                    trial = run_trial(self.subject, paths, self.tick)
                    trial.write(self.store)
                return trial
        except Busy:
            raise _NoTrial("another run's trial did not end in time") from None
        except CandidateFailed as failure:  # not stored: the cause may pass, as a lack of memory does
            raise _NoTrial(f"in the trial, the stock path {failure}") from None
