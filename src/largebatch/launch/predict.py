"""How long a run would take on each number of ranks, and which number to ask for."""

from dataclasses import dataclass, replace

from largebatch.cost.model import Model, StepTime, Work, placed_on
from largebatch.errors import UserError
from largebatch.launch.plan import PlannedRun
from largebatch.placement import timed_rank_limit
from largebatch.profile import Profile
from largebatch.spec import RunSpec

MOST_RANKS = 16_384
MOST_TIMED_NODES = 4
TIMED_GROUPS = (1, 8)  # per rank: two shares tell a step's fixed time from its time per image


@dataclass(frozen=True)
class Forecast:
    ranks: int
    nodes: int
    step: StepTime
    train_s: float  # without validation, checkpoints and start-up
    efficiency: float  # against the fewest ranks, from 0 to 1
    available: bool  # the profile allows a run this many

    @property
    def gpu_hours(self) -> float:
        return self.train_s * self.ranks / 3600


@dataclass(frozen=True)
class Prediction:
    label: str
    spec: RunSpec
    forecasts: list[Forecast]
    basis: str

    def recommended(self, least_efficiency: float) -> Forecast:
        """The fastest that the site allows, among those that waste little."""
        fit = (each for each in self.forecasts if each.available and each.efficiency >= least_efficiency)
        return min(fit, key=lambda each: each.train_s, default=self.forecasts[0])


def _rank_limit(profile: Profile) -> int:
    return profile.cpus_per_node if profile.is_local_cpu else profile.rank_limit


def _rank_counts(spec: RunSpec, profile: Profile) -> list[int]:
    """Doublings within a node and then of nodes, and the most that the run and the site can use."""
    if spec.workers:
        return [spec.workers]
    most, per_node = min(spec.parallel_groups, MOST_RANKS), profile.slots_per_node
    doublings = [1 << power for power in range(most.bit_length())]
    counts = {*(count for count in doublings if count < per_node), *(per_node * count for count in doublings)}
    return sorted(count for count in counts | {most, _rank_limit(profile)} if count <= most)


def at_batch(planned: PlannedRun, batch: int) -> PlannedRun:
    spec = planned.task.spec
    counts = planned.data.counts if planned.data else spec.data_set.counts
    if counts and batch > (images := min(counts[0], spec.train_images or counts[0])):
        raise UserError(f"batch = {batch} is above the {images} training images")
    return replace(planned, task=replace(planned.task, spec=spec.replace(batch=batch, ghost_batch=spec.group)))


def predict(planned: PlannedRun, profile: Profile, model: Model, work: Work) -> Prediction:
    spec, steps = planned.task.spec, planned.total_steps
    assert steps
    forecasts: list[Forecast] = []
    for ranks in _rank_counts(spec, profile):
        placement = replace(placed_on(model.setup, ranks), all_reduce=planned.task.placement.all_reduce)
        step = model.step(spec, placement, work)
        fewest = forecasts[0].ranks * forecasts[0].step.total_s if forecasts else ranks * step.total_s
        efficiency, available = fewest / (ranks * step.total_s), ranks <= _rank_limit(profile)
        forecasts.append(Forecast(ranks, placement.nodes, step, steps * step.total_s, efficiency, available))
    return Prediction(planned.label.removesuffix(f", seed {spec.seed}"), spec, forecasts, model.basis(spec))


def timings_for(spec: RunSpec, profile: Profile, images: int) -> list[RunSpec]:
    """The few that fit every part of the model: one rank, one node, and some nodes."""
    limit, per_node = min(_rank_limit(profile), timed_rank_limit(profile)), profile.slots_per_node
    counts = {1, min(limit, MOST_TIMED_NODES * per_node), min(limit, per_node), min(limit, 2 * per_node)}
    shapes = {(ranks, TIMED_GROUPS[0]) for ranks in counts} | {(1, TIMED_GROUPS[1])}
    plain = spec.replace(sync=None, dense_batch=None, ghost_batch=spec.group, seed=0)
    return [
        plain.replace(batch=ranks * groups * spec.group).timed(ranks, steps=20)
        for ranks, groups in sorted(shapes)
        if ranks * groups * spec.group <= min(images, spec.train_images or images)
    ]
