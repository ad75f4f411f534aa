"""From a spec's `sync` and a placement to what carries it out."""

import warnings

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from largebatch import methods
from largebatch.measures import Algorithm
from largebatch.optim.optimizer import Optimizer
from largebatch.placement import Placement
from largebatch.sync.allreduce import all_reduce_by
from largebatch.sync.averaging import Averaging, BlockFiltering
from largebatch.sync.combiner import Combiner
from largebatch.sync.hooks import Rounding, exchange_through
from largebatch.sync.model_parallel import ModelParallel
from largebatch.sync.one_bit import OneBitExchange
from largebatch.sync.server import Asynchronous, SynchronousServer
from largebatch.sync.world import World


def combiner_for(
    method: methods.Method | None, placement: Placement, network: nn.Module, optimizers: list[Optimizer], world: World
) -> Combiner:
    all_reduce = all_reduce_by(placement.all_reduce, world)
    if placement.parallel != "data":
        return ModelParallel(network, placement.parallel == "towers", optimizers, world, all_reduce)
    shared = (world, optimizers[0], all_reduce)
    match method:
        case methods.OneBit():
            return OneBitExchange(method, *shared)
        case methods.ParameterAveraging():
            return Averaging(1, *shared)
        case methods.ModelAveraging():
            return Averaging(method.every, *shared)
        case methods.BlockMomentum():
            return BlockFiltering(method, *shared)
        case methods.Server():
            return SynchronousServer(*shared)
        case methods.AsynchronousServer():
            return Asynchronous(method, *shared)
        case methods.Compression() if not world.connected:
            return Rounding(getattr(torch, method.type), *shared)
    return Combiner(*shared)


class _DataParallel(DistributedDataParallel):
    def _passing_sync_batchnorm_handle(self, module: nn.Module) -> None:
        """DDP would refuse SyncBatchNorm on a CPU, although here no such layer communicates."""


def data_parallel(
    objective: nn.Module, method: methods.Method | None, combiner: Combiner, algorithm: Algorithm, search_unused: bool
) -> DistributedDataParallel:
    with warnings.catch_warnings():
        # Its successor, forward_sync_buffers, exists only from torch 2.13.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        parallel = _DataParallel(
            objective,
            broadcast_buffers=False,  # each rank's BN buffers hold its share of the statistics
            gradient_as_bucket_view=True,
            find_unused_parameters=search_unused,
        )
    warnings.filterwarnings("ignore", "Grad strides do not match")  # for 1x1 filters, where the layouts are the same
    wire = getattr(torch, method.type) if isinstance(method, methods.Compression) else None
    if wire or algorithm != "backend":
        exchange_through(parallel, None if algorithm == "backend" else combiner.all_reduce, wire)
    return parallel
