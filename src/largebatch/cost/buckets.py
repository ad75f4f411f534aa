"""DDP sends gradients in buckets while the backward pass goes on. This works out what is left to wait for."""

from collections.abc import Sequence

FIRST_BUCKET_BYTES, BUCKET_BYTES = 1 << 20, 25 << 20  # DDP's defaults. A bucket closes once it holds this much.

# Its share of the bytes, and the share of the backward pass that is still to come when it is ready.
Bucket = tuple[float, float]


def buckets_of(layers: Sequence[tuple[float, float]]) -> list[Bucket]:
    """From each layer's bytes and operations, in the order of the forward pass."""
    size, operations = (sum(column) or 1 for column in zip(*layers, strict=True))
    buckets: list[Bucket] = []
    held, left = 0.0, operations
    for number, (layer_bytes, layer_operations) in enumerate(reversed(layers), 1):
        held, left = held + layer_bytes, left - layer_operations
        if held >= (BUCKET_BYTES if buckets else FIRST_BUCKET_BYTES) or number == len(layers):
            buckets.append((held / size, max(0.0, left / operations)))
            held = 0.0
    return buckets


def even_buckets(size: int) -> list[Bucket]:
    """For a network whose layers are unknown: weights and work are taken to be spread alike."""
    whole, rest = divmod(size, FIRST_BUCKET_BYTES)
    return buckets_of([(rest, rest), *[(FIRST_BUCKET_BYTES, FIRST_BUCKET_BYTES)] * whole])


def exposed_s(buckets: Sequence[Bucket], on_links_s: float, backward_s: float) -> float:
    """Each bucket leaves when it is ready and the one before has gone."""
    clock = -backward_s
    for share, left in buckets:
        clock = max(clock, -left * backward_s) + share * on_links_s
    return max(0.0, clock)
