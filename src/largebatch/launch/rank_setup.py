"""What a rank does before it can compute: its environment, its device, and joining the others.

torch is imported inside the functions, so that the environment is set first and a failure to import is reported.
"""

import getpass
import os
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING

from largebatch.errors import UserError
from largebatch.launch.seat import Seat
from largebatch.placement import Placement
from largebatch.profile import Site

if TYPE_CHECKING:
    import torch

    from largebatch.sync.world import World


def own_scratch(site: Site) -> Path | None:
    """This user's folder on the node's scratch."""
    return (
        Path(os.path.expandvars(site.local_scratch)) / f"largebatch-{getpass.getuser()}" if site.local_scratch else None
    )


def set_environment(site: Site) -> None:
    os.environ.update({name: str(value) for name, value in site.environment.items()})
    if scratch := own_scratch(site):
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(scratch / "compiled"))


def join_ranks(world: "World", seat: Seat, folder: Path, site: Site) -> dict[str, object]:
    """Connect, and prove the network. Returns what the attempt records of it."""
    from torch.distributed.rendezvous import rendezvous

    from largebatch.sync import network
    from largebatch.sync.world import LOOPBACK, connect, meet

    if seat.nodes == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    nccl_log = network.start_log(folder, seat.rank)
    address = folder / f"address-{seat.launch_id}.json"
    if seat.launch_id is None:
        store = next(rendezvous("env://"))[0]
    else:
        host = LOOPBACK if seat.nodes == 1 else socket.gethostname()
        store = meet(world, address, host)
    connect(world, store)
    found = network.verify(world, seat.nodes, nccl_log, site.require_infiniband)
    world.gather(None)
    if world.leader:
        address.unlink(missing_ok=True)
    return found


def device_for(placement: Placement, seat: Seat) -> "torch.device":
    import torch

    if placement.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(  # it may be this node alone, so it is worth a retry
            f"torch {torch.__version__} finds no usable GPU here. Install a build that suits the driver "
            "(docs/install.md), or set CUDA_VISIBLE_DEVICES= to train locally on the CPU."
        )
    # With one GPU per task, SLURM shows each rank only its own.
    device = torch.device("cuda", seat.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # NVIDIA's architectures are named like sm_90a. AMD's, like gfx90a, say nothing of their order.
    built_for = [int(number) for number in re.findall(r"\bsm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < min(built_for, default=0):
        raise UserError(
            f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. Install a "
            "build for an older CUDA (docs/install.md)."
        )
    return device
