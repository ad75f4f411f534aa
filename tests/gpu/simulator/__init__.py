"""A CUDA device whose memory and arithmetic are the CPU's. docs/gpu-testing.md says what it can and cannot show.

Its tensors are ordinary CUDA tensors to torch. Only the kernels, the driver and NCCL are replaced.
"""

import importlib
import importlib.util
import os
import sys

from simulator import cards

# After a module is imported, the function on its right adapts it. So a process that needs no torch imports none.
ADAPTERS = {
    "torch": "simulator.driver:install",
    "torchvision": "simulator.kernels:take_over_torchvision",
    "triton.runtime.interpreter": "simulator.compilers:adapt_triton",
}


def active():
    return cards.CARD_VARIABLE in os.environ


class AdaptingFinder:
    def __init__(self):
        self.searching = set()

    def find_spec(self, name, path=None, target=None):
        if name not in ADAPTERS or name in self.searching:
            return None
        self.searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching.remove(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_adapt(module):
                execute(module)
                home, function = ADAPTERS[name].split(":")
                getattr(importlib.import_module(home), function)()

            spec.loader.exec_module = execute_and_adapt
        return spec


def install_on_import():
    if active():
        sys.meta_path.insert(0, AdaptingFinder())
