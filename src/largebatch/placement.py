"""Where a run executes. Nothing here changes its result, beyond rounding."""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from largebatch.catalogue import Footprint
from largebatch.errors import UserError
from largebatch.fast_paths import FastPath
from largebatch.measures import Algorithm, Parallelism, Sharpness
from largebatch.profile import Profile
from largebatch.recipe import LARS
from largebatch.spec import RunSpec

ALGORITHMS: tuple[Algorithm, ...] = get_args(Algorithm)
GIB = 1 << 30
# Below this many activations per rank and step, a further GPU adds more waiting than it saves.
MIN_GPU_WORK = 20_000_000
MIN_TIMED_RANKS = 4  # a machine with fewer cores times this many too, and the ranks are marked as sharing them


@dataclass(frozen=True)
class Placement:
    device: Literal["cpu", "cuda"] = "cpu"
    nodes: int = 1
    ranks: int = 1
    cores_per_rank: int = 1
    shares: tuple[float, ...] = ()  # of each batch, by rank; equal if there are none
    all_reduce: Algorithm = "backend"
    parallel: Parallelism = "data"
    # The worker chooses these where they are None.
    micro_batch: int | None = None
    compile: bool | None = None
    loader_workers: int | None = None
    fast_paths: tuple[FastPath, ...] | None = None

    @property
    def ranks_per_node(self) -> int:
        return -(-self.ranks // self.nodes)


def place(spec: RunSpec, profile: Profile, ranks: int | None = None, micro_batch: int | None = None) -> Placement:
    """As many ranks as the profile allows and the run can use, unless `ranks` says how many."""
    footprint = spec.footprint
    if footprint and profile.gpus_per_node and profile.gpu_memory_gb:
        check_group_fits(spec, footprint, int(profile.gpu_memory_gb * GIB))
    if micro_batch is not None and spec.measure:
        micro_batch = max(1, micro_batch // spec.group) * spec.group  # it was chosen for the parents' groups
    if micro_batch is not None and (micro_batch < 1 or micro_batch % spec.group):
        raise UserError(
            f"--micro-batch {micro_batch} would split a BN group of ghost_batch = {spec.group}; the nearest "
            f"valid choice is {max(1, round(micro_batch / spec.group)) * spec.group}"
        )
    if spec.timing:
        ranks = spec.timing.ranks
        if ranks > (limit := timed_rank_limit(profile)):
            raise UserError(f"timing.ranks = {ranks}: at most {limit} are available to one run here")
    elif spec.workers:
        ranks = spec.workers  # they are part of the experiment, so --ranks does not apply
        if ranks > profile.rank_limit and (profile.gpus_per_node or profile.scheduler == "slurm"):
            raise UserError(
                f"sync: workers = {ranks} needs as many ranks, and one run gets at most {profile.rank_limit} here"
            )
    elif ranks is None or spec.measure:  # a measure takes one rank, whatever its parents take
        ranks = _default_ranks(spec, profile, footprint)
    elif not 1 <= ranks <= (groups := spec.parallel_groups):
        holder = f"dense_batch = {spec.dense_batch}" if spec.dense_batch else f"batch = {spec.batch}"
        raise UserError(
            f"--ranks {ranks}: each rank needs a BN group, and {holder} holds {groups} of "
            f"ghost_batch = {spec.group}; use 1 to {groups} ranks"
        )
    elif ranks > profile.rank_limit and (profile.gpus_per_node or profile.scheduler == "slurm"):
        raise UserError(f"--ranks {ranks}: at most {profile.rank_limit} are available to one run here")
    local = profile.scheduler == "local"
    cores = max(1, profile.cpus_per_node // max(profile.slots_per_node, ranks if local else 1))
    shares = (spec.timing and spec.timing.shares) or profile.shares
    return Placement(
        device="cuda" if profile.gpus_per_node else "cpu",
        nodes=1 if local else -(-ranks // profile.slots_per_node),
        ranks=ranks,
        cores_per_rank=timed_cores(profile) if spec.timing else cores,
        shares=() if spec.workers else tuple(itertools.islice(itertools.cycle(shares), ranks)),
        micro_batch=micro_batch,
    )


def timed_rank_limit(profile: Profile) -> int:
    return max(MIN_TIMED_RANKS, profile.cpus_per_node) if profile.is_local_cpu else profile.rank_limit


def timed_cores(profile: Profile) -> int:
    """A timed rank has the same cores however many ranks there are."""
    return 1 if profile.is_local_cpu else profile.cpus_per_node // profile.slots_per_node


def with_parallelism(placement: Placement, spec: RunSpec, parallel: Parallelism) -> Placement:
    """The hybrid on one rank has nothing to split."""
    if parallel == "data" or spec.measure or (parallel, placement.ranks) == ("hybrid", 1):
        return placement
    unfit = {
        "a model that is not built in": not spec.network,
        "a detector": spec.detects,
        "LARS or clip_norm, which need whole gradients": isinstance(spec.optimizer, LARS) or spec.optimizer.clip_norm,
        "sync or noise_every": spec.sync or spec.noise_every,
    }
    for what in filter(unfit.get, unfit):
        raise UserError(f"--parallel {parallel} cannot train a run with {what}")
    if parallel == "towers" and (spec.model, placement.ranks) != ("alexnet-two-tower", 2):
        raise UserError('--parallel towers needs model = "alexnet-two-tower" and --ranks 2')
    if spec.parallel_groups % placement.ranks:
        raise UserError(
            f"--parallel {parallel} needs equal shares: --ranks must divide the {spec.parallel_groups} groups of "
            f"ghost_batch = {spec.group}, and is {placement.ranks}"
        )
    return replace(placement, parallel=parallel, shares=())


def _default_ranks(spec: RunSpec, profile: Profile, footprint: Footprint | None) -> int:
    ranks = min(spec.parallel_groups, profile.rank_limit)
    if profile.gpus_per_node:
        # An outside model is taken to be as heavy as ResNet-18.
        activations = footprint.activations if footprint else 100 * spec.transform.image_size**2
        ranks = min(ranks, max(1, spec.batch * activations // MIN_GPU_WORK))
    return ranks if ranks < profile.slots_per_node else ranks - ranks % profile.slots_per_node


def check_group_fits(spec: RunSpec, footprint: Footprint, memory: int, activation_bytes: int | None = None) -> None:
    """Without `activation_bytes`, mixed precision is taken to be 16-bit."""
    width = activation_bytes or {"mixed": 2, "float32": 4, "float64": 8}[spec.precision]
    if spec.measure and not isinstance(spec.measure, Sharpness):
        footprint = footprint.forward_only()
    needed = footprint.bytes_needed(spec.group, width)
    if needed > memory:
        raise UserError(
            f"one BN group (ghost_batch = {spec.group}) of {spec.model} needs about {needed / GIB:.1f} GiB, and "
            f"the device has {memory / GIB:.1f} GiB. A group is never split: use a larger device, or a smaller "
            "ghost_batch, which is another experiment."
        )


def split_evenly(items: range, parts: int) -> list[range]:
    """Consecutive parts whose lengths differ by at most one, the longer ones first."""
    size, longer = divmod(len(items), parts)
    edges = [part * size + min(part, longer) for part in range(parts + 1)]
    return [items[start:stop] for start, stop in itertools.pairwise(edges)]


def deal(groups: range, ranks: int, shares: Sequence[float] = ()) -> list[range]:
    """Each rank gets a group, and each further one goes to the rank that would finish it first."""
    if not shares:
        return split_evenly(groups, ranks)
    counts, turns = [1] * ranks, [(2 / share, rank) for rank, share in enumerate(shares)]
    heapq.heapify(turns)
    for _ in range(len(groups) - ranks):
        counts[rank := turns[0][1]] += 1
        heapq.heapreplace(turns, ((counts[rank] + 1) / shares[rank], rank))
    return [groups[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])]


def equal_micro_batch(spec: RunSpec, placement: Placement, rank: int, limit: int) -> int:
    """The largest micro-batch up to `limit` that gives `rank` passes of one size, and so one compilation.

    If that is under half the limit, as with a prime number of groups, the limit stands: small passes would cost
    more than a second compilation.
    """
    own_groups = len(deal(range(spec.parallel_groups), placement.ranks, placement.shares)[rank])
    most = limit // spec.group
    if own_groups <= most:
        return limit
    divisor = next(groups for groups in range(most, 0, -1) if own_groups % groups == 0)
    return divisor * spec.group if 2 * divisor >= most else limit


def passes(spec: RunSpec, rank: int, ranks: int, micro_batch: int, shares: Sequence[float] = ()) -> list[range]:
    """The positions within a step's batch that `rank` takes, one range per forward pass."""
    rounds = split_evenly(range(spec.groups), spec.groups // spec.parallel_groups)  # several with a dense_batch
    own = [deal(groups, ranks, shares)[rank] for groups in rounds]
    count = -(-len(own[0]) // (micro_batch // spec.group))
    parts = [part for share in own for part in split_evenly(share, count)]
    return [range(part.start * spec.group, part.stop * spec.group) for part in parts]
