"""DDP's exchange of gradients in 16 bits, or by one of our algorithms."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor, distributed
from torch._C._distributed_c10d import GradBucket
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from largebatch.optim.optimizer import Optimizer
from largebatch.sync.allreduce import AllReduce
from largebatch.sync.combiner import Combiner, Turn
from largebatch.sync.world import World


def exchange_through(parallel: DistributedDataParallel, all_reduce: AllReduce | None, wire: torch.dtype | None) -> None:
    """The exchange overlaps the backward pass, but for our algorithms on a CPU. None is the backend's own."""

    def hook(_: None, bucket: GradBucket) -> Future[Tensor]:
        gradients = bucket.buffer().div_(distributed.get_world_size())
        if all_reduce is None:
            summing = distributed.all_reduce(gradients.to(wire or gradients.dtype), async_op=True).get_future()
            summed: Future[Tensor] = summing.then(lambda done: gradients.copy_(done.value()[0]))
            return summed
        summed = Future(devices=[gradients.device] if gradients.is_cuda else None)
        with _beside_backward(gradients.device):
            all_reduce(message := gradients.to(wire or gradients.dtype))
            summed.set_result(gradients.copy_(message))  # on a GPU it records an event, for which DDP waits at the end
        return summed

    parallel.register_comm_hook(None, hook)


@contextmanager
def _beside_backward(device: torch.device) -> Iterator[None]:
    """Waiting for an NCCL call holds up the current stream and not the host, so the exchange gets its own stream."""
    if device.type != "cuda":
        yield
        return
    stream = _exchange_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield


@cache
def _exchange_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Rounding(Combiner):
    """16-bit gradients on a single rank, which has no DDP."""

    def __init__(self, wire: torch.dtype, world: World, optimizer: Optimizer, all_reduce: AllReduce) -> None:
        super().__init__(world, optimizer, all_reduce)
        self.wire = wire

    def update(self, turn: Turn) -> None:
        for gradient in self.optimizer.gradients():
            gradient.copy_(gradient.to(self.wire))
        super().update(turn)
