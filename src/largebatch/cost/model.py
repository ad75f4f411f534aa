"""A step's time: compute + loading + the communication that the backward pass does not hide."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from largebatch.catalogue import Footprint
from largebatch.cost import traffic
from largebatch.cost.buckets import Bucket, even_buckets, exposed_s
from largebatch.cost.traffic import Exchange
from largebatch.placement import Placement, deal
from largebatch.spec import RunSpec
from largebatch.store import Setup

# Dense 16-bit TFLOP/s from NVIDIA's data sheets; float32 for cards without tensor cores.
PEAK_TFLOPS = {
    "h200": 989,
    "h100": 989,
    "l40s": 362,
    "a100": 312,
    "a40": 150,
    "v100": 125,
    "2080": 54,
    "p100": 10,
    "1080": 11,
}
DEFAULT_GPU = "v100"
# NVIDIA's PyTorch example trains ResNet-50 at 2,470 images/s on an A100, which is this share of its peak.
UTILISATION = 0.19
CORE_FLOPS = 5e10
CORE_IMAGES_PER_S = 600  # decoding photographs
MIN_STEP_S = {"cuda": 0.005, "cpu": 0.002}
BACKWARD_SHARE = 2 / 3


@dataclass(frozen=True)
class Link:
    latency_s: float  # alpha
    byte_s: float  # beta
    fitted: bool = False
    cpu_byte_s: float = 0.0  # which a rank that computes on its CPU takes from its backward pass

    @classmethod
    def of_gbit(cls, gbit: float, latency_s: float = 0.0) -> Self:
        return cls(latency_s, 8 / (gbit * 1e9))


@dataclass(frozen=True)
class Work:
    """What one rank takes for a kind of run, with no other rank to wait for."""

    footprint: Footprint
    fixed_s: float
    image_s: float
    loading_s: float  # per image, beyond what computing hides
    micro_batch: float = math.inf
    buckets: Sequence[Bucket] = ()
    least_s: float = 0.0  # for a step, however few its images


@dataclass(frozen=True)
class StepTime:
    compute_s: float
    communication_s: float
    loading_s: float

    @property
    def total_s(self) -> float:
        return self.compute_s + self.communication_s + self.loading_s

    def columns(self, spec: RunSpec, ranks: int, steps_per_epoch: int) -> dict[str, float]:
        """Those of timing.csv, measured or predicted."""
        return vars(self) | {
            "step_s": self.total_s,
            "images_per_s": spec.batch / self.total_s,
            "preloaded_images_per_s": spec.batch / (self.compute_s + self.communication_s),
            "images_per_rank_s": spec.batch / ranks / self.total_s,
            "epoch_s": steps_per_epoch * self.total_s,
            "train_s": spec.epochs * steps_per_epoch * self.total_s,
        }


def kind_of(spec: RunSpec) -> Hashable:
    """Runs of one kind compute the same for each image."""
    arithmetic = (spec.precision, spec.group, spec.optimizer.name, spec.conservative, bool(spec.adversarial))
    return spec.model, spec.revision, str(spec.arguments), spec.data, spec.transform, arithmetic


def largest_share(spec: RunSpec, placement: Placement) -> int:
    if not placement.shares:
        return -(-spec.groups // placement.ranks) * spec.group
    return max(map(len, deal(range(spec.groups), placement.ranks, placement.shares))) * spec.group


def placed_on(setup: Setup, ranks: int) -> Placement:
    """However many the site really has."""
    return Placement(setup.device, -(-ranks // (setup.ranks_per_node or ranks)), ranks, setup.cores_per_rank)


@dataclass(frozen=True)
class Model:
    setup: Setup
    inside: Link
    between: Link
    overlap: float = 1.0  # the share of what the backward pass could hide that it does hide
    handling_byte_s: float = 0.0  # per byte of gradients, for copies and for waiting on the slowest rank
    works: Mapping[Hashable, Work] = field(default_factory=dict)  # of the kinds that were timed

    @classmethod
    def assumed(cls, setup: Setup) -> Self:
        """Round figures for PCIe or loopback inside a node, and for InfiniBand or Ethernet between nodes."""
        inside = Link.of_gbit(200, 1e-5) if setup.device == "cuda" else Link.of_gbit(10, 1e-4)
        gbit, latency_s = (100, 1e-5) if setup.infiniband else (10, 1e-4)
        return cls(setup, inside, Link.of_gbit(setup.network_gbit or gbit, latency_s))

    def work(self, spec: RunSpec, footprint: Footprint | None) -> Work | None:
        """There is none for an outside model that has been neither timed nor checked."""
        if timed := self.works.get(kind_of(spec)):
            return timed
        if footprint is None:
            return None
        cuda, cores = self.setup.device == "cuda", self.setup.cores_per_rank
        passes = (spec.conservative.updates if spec.conservative else 1) * (3 if spec.adversarial else 1)
        image_s = passes * max(1, footprint.flops) / (UTILISATION * self._peak_flops() if cuda else cores * CORE_FLOPS)
        decoding_s = (spec.transform.augmentation in ("resized-crop", "fixed-crop", "flip")) / (
            cores * CORE_IMAGES_PER_S
        )
        loading_s = max(0.0, decoding_s - image_s) if cuda else decoding_s
        return Work(footprint, 0.0, image_s, loading_s, least_s=MIN_STEP_S[self.setup.device])

    def _peak_flops(self) -> float:
        words = re.split(r"[^a-z0-9]|ti\b|rtx|gtx", (self.setup.gpu_model or "").lower())
        return 1e12 * next((PEAK_TFLOPS[word] for word in words if word in PEAK_TFLOPS), PEAK_TFLOPS[DEFAULT_GPU])

    def seconds(self, exchange: Exchange) -> float:
        pairs = zip(exchange, (self.inside, self.between), strict=True)
        return sum(part.rounds * link.latency_s + part.bytes * link.byte_s for part, link in pairs)

    def communication(self, spec: RunSpec, placement: Placement, work: Work) -> tuple[float, float]:
        """The time on the links, and how much of it the last backward pass could hide."""
        parameters, share = work.footprint.parameters, largest_share(spec, placement)
        exchange = traffic.of_step(spec, placement, parameters)
        on_links = self.seconds(exchange)
        if not spec.sums_gradients or (placement.all_reduce != "backend" and placement.device == "cpu"):
            return on_links, 0.0
        buckets = work.buckets or even_buckets(traffic.gradient_bytes(spec, parameters))
        backward_s = BACKWARD_SHARE * (work.fixed_s + work.image_s * min(share, work.micro_batch))
        cpu_s = exchange.inside.bytes * self.inside.cpu_byte_s + exchange.between.bytes * self.between.cpu_byte_s
        idle = 1 - min(1.0, cpu_s / on_links) if cpu_s and placement.device == "cpu" else 1
        return on_links, idle * (on_links - exposed_s(buckets, on_links, backward_s))

    def step(self, spec: RunSpec, placement: Placement, work: Work) -> StepTime:
        if placement.device == "cpu":
            work = replace(work, image_s=work.image_s * self.setup.cores_per_rank / placement.cores_per_rank)
        share, added_s = largest_share(spec, placement), 0.0
        if placement.ranks > 1:
            on_links, hideable = self.communication(spec, placement, work)
            handling_s = self.handling_byte_s * traffic.gradient_bytes(spec, work.footprint.parameters)
            added_s = on_links - self.overlap * hideable + handling_s
        return StepTime(max(work.least_s, work.fixed_s + share * work.image_s), added_s, share * work.loading_s)

    def basis(self, spec: RunSpec) -> str:
        """Which parts are fitted to timings and which are assumed, with their values."""
        parts = [f"compute and loading {'fitted' if kind_of(spec) in self.works else 'assumed'}"]
        links = {"inside a node": self.inside} | ({"between nodes": self.between} if self.setup.ranks_per_node else {})
        for name, link in links.items():
            values = f"{8e-9 / link.byte_s:.3g} Gbit/s and {1e6 * link.latency_s:.0f} µs"
            parts.append(f"{name} {values}, {'fitted' if link.fitted else 'assumed'}")
        return "; ".join([*parts, f"overlap {self.overlap:.0%}"])


def totals(spec: RunSpec, placement: Placement, footprint: Footprint, steps_per_epoch: int) -> dict[str, float]:
    """What a whole run comes to on any hardware."""
    steps = steps_per_epoch * spec.epochs
    parts = traffic.of_step(spec, placement, footprint.parameters)
    return {
        "iterations": steps,
        "operations": steps * spec.batch * footprint.flops,
        "gradient_bytes": steps * traffic.gradient_bytes(spec, footprint.parameters),
        "rounds": steps * sum(part.rounds for part in parts),
    }
