"""What a model holds outside its averaged buffers: parameters, Python attributes, and its modules' globals.

No checkpoint of a step can reconcile these between ranks, so they must not depend on the passes that a rank has made.
"""

import itertools
import logging
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import CellType, FunctionType, ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from largebatch.models.buffers import Buffers

DEPTH = 3  # of containers and objects inside one another
MAX_ITEMS = 256  # looked at in each container
OF_EVERY_MODULE = frozenset(vars(nn.Module()))

Values = dict[str, object]


def attributes_of(network: nn.Module) -> Values:
    """Copies of the numbers, texts and tensors, by name."""
    averaged = {buffer.name for buffer in Buffers(network).members}
    roots: Values = {name: tensor for name, tensor in network.named_buffers() if name not in averaged}
    roots |= dict(network.named_parameters())
    for path, module in network.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in OF_EVERY_MODULE}
        roots |= {f"{path}.{name}".lstrip("."): value for name, value in own.items()}
    for kind in {base for module in network.modules() for base in type(module).__mro__}:
        if kind.__module__.partition(".")[0] not in ("torch", "largebatch", *sys.stdlib_module_names):
            roots[kind.__name__] = dict(vars(kind))
            roots[kind.__module__] = getattr(sys.modules.get(kind.__module__), "__dict__", None)
    return dict(leaf for name, value in roots.items() for leaf in _leaves(name, value, DEPTH))


def _leaves(name: str, value: object, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, Tensor):
        yield name, value.detach().clone()
    elif isinstance(value, np.ndarray):
        yield name, value.tobytes()
    elif isinstance(value, int | float | str | np.number | itertools.count | None):
        yield name, repr(value)
    elif depth:
        if isinstance(value, list | set | deque):
            yield name, len(value)
        for key, inner in itertools.islice(_contents(value).items(), MAX_ITEMS):
            if not str(key).startswith("__"):
                yield from _leaves(f"{name}.{key}", inner, depth - 1)


def _contents(value: object) -> Mapping[object, object]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells if cell != CellType()}  # unless it is empty
    if isinstance(value, nn.Module | ModuleType | type | logging.Logger):
        return {}
    return getattr(value, "__dict__", {})


def differing(one: Values, other: Values) -> set[str]:
    """The names whose values differ by more than rounding."""
    return {name for name in one.keys() | other.keys() if not _same(one.get(name), other.get(name))}


def _same(one: object, other: object) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return type(one) is type(other) and one == other
    if (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    return torch.allclose(one.to_dense(), other.to_dense(), rtol=1e-6, atol=1e-8, equal_nan=True)
