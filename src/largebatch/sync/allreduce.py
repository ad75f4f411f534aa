"""All-reduce algorithms on point-to-point calls. Each sums a flat tensor in place, over `members`, and leaves
the same bits on all of them."""

import socket
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, distributed

from largebatch.measures import Algorithm
from largebatch.sync.world import World

AllReduce = Callable[[Tensor], object]


def _exchange(sends: Sequence[tuple[Tensor, int]] = (), receives: Sequence[tuple[Tensor, int]] = ()) -> None:
    """As one batch: under NCCL, two ranks that each began with a send would wait for ever."""
    operations = [
        distributed.P2POp(operation, tensor, peer)
        for operation, pairs in ((distributed.irecv, receives), (distributed.isend, sends))
        for tensor, peer in pairs
        if tensor.numel()
    ]
    for request in distributed.batch_isend_irecv(operations) if operations else ():
        request.wait()


def _add_from(peer: int, tensor: Tensor, sends: Sequence[tuple[Tensor, int]] = ()) -> None:
    incoming = torch.empty_like(tensor)
    _exchange(sends, [(incoming, peer)])
    tensor += incoming


def ring(tensor: Tensor, members: Sequence[int]) -> None:
    """2 (p - 1) steps, each of which passes on a p-th of the tensor."""
    count, place = len(members), members.index(distributed.get_rank())
    chunks = tensor.tensor_split(count)
    following, preceding = members[(place + 1) % count], members[place - 1]
    for step in range(count - 1):
        _add_from(preceding, chunks[(place - step - 1) % count], [(chunks[(place - step) % count], following)])
    for step in range(count - 1):
        _exchange([(chunks[(place + 1 - step) % count], following)], [(chunks[(place - step) % count], preceding)])


def halving_doubling(tensor: Tensor, members: Sequence[int]) -> None:
    """2 log2(p) steps: the message halves while the partner's distance doubles, and then back.

    Ranks beyond a power of two hand their tensor to a partner first and get the sum last, in two more steps.
    """
    place = members.index(distributed.get_rank())
    power = 1 << (len(members).bit_length() - 1)
    if place >= power:
        _exchange(sends=[(tensor, members[place - power])])
        _exchange(receives=[(tensor, members[place - power])])
        return
    extra = members[place + power : place + power + 1]
    for peer in extra:
        _add_from(peer, tensor)
    kept, halvings = tensor, []
    for bit in range(power.bit_length() - 1):
        halves = kept.tensor_split(2)
        kept, given = reversed(halves) if place >> bit & 1 else halves
        partner = members[place ^ 1 << bit]
        _add_from(partner, kept, [(given, partner)])
        halvings.append((kept, given, partner))
    for kept, given, partner in reversed(halvings):
        _exchange([(kept, partner)], [(given, partner)])
    _exchange(sends=[(tensor, peer) for peer in extra])


def hierarchical(tensor: Tensor, nodes: Sequence[Sequence[int]]) -> None:
    """Goyal et al., section 4.1: a sum inside each node, halving and doubling between nodes, a broadcast inside."""
    rank = distributed.get_rank()
    first, *others = next(node for node in nodes if rank in node)
    if rank != first:
        _exchange(sends=[(tensor, first)])
        _exchange(receives=[(tensor, first)])
        return
    for peer in others:
        _add_from(peer, tensor)
    halving_doubling(tensor, [node[0] for node in nodes])
    _exchange(sends=[(tensor, peer) for peer in others])


def all_reduce_by(algorithm: Algorithm, world: World) -> AllReduce:
    """Over all ranks, all of which must call this."""
    if algorithm == "backend" or not world.connected:
        return world.sum
    if algorithm == "hierarchical":
        hosts = world.gather(socket.gethostname())
        nodes = [[rank for rank, host in enumerate(hosts) if host == name] for name in dict.fromkeys(hosts)]
        return partial(hierarchical, nodes=nodes)
    return partial(ring if algorithm == "ring" else halving_doubling, members=range(world.size))
