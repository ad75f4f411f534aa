"""The limit on locked memory. RDMA pins its buffers, and fails when the limit is low."""

import resource

ENOUGH_BYTES = 1 << 30
REMEDY = (
    "Jobs inherit the limit from the shell that submits them: run `ulimit -l unlimited` there, or ask the "
    "administrators for LimitMEMLOCK=infinity on slurmd and PropagateResourceLimitsExcept=MEMLOCK in slurm.conf."
)


def lift() -> None:
    """As far as a process may by itself."""
    _, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (hard, hard))


def limit() -> int | None:
    """In bytes, or None if there is none."""
    soft, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    return None if soft == resource.RLIM_INFINITY else soft


def shortage(limit_bytes: int | None) -> str | None:
    if limit_bytes is None or limit_bytes >= ENOUGH_BYTES:
        return None
    return f"locked memory is limited to {limit_bytes // 1024:,} KiB"
