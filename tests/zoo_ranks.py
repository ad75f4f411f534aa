"""A program for test_zoo: two ranks train every model of the zoo, and rank 0 saves the weights."""

import os
import sys
from pathlib import Path

import torch
from support import make_trainer
from test_zoo import CASES, trained, zoo_spec

from largebatch.sync.world import LOOPBACK, World, connect, meet

if __name__ == "__main__":
    pack, folder = map(Path, sys.argv[1:])
    torch.set_num_threads(1)
    child = os.fork()  # so that torch is imported once
    world = World(0 if child else 1, 2)
    connect(world, meet(world, folder / "address", LOOPBACK))
    weights = {}
    for case in CASES:
        spec = zoo_spec(*case)
        weights[case] = trained(lambda spec=spec: make_trainer(spec, pack, world=world))
    if not child:
        os._exit(0)
    torch.save(weights, folder / "weights.pt")
    os.wait()
