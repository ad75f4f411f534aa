"""Replaces each CUDA kernel of torch by the CPU's, run on the same memory."""

from functools import cache, partial

import torch
from torch import Tensor

from simulator import native, rules, state
from simulator.stand_ins import STAND_INS

CPU = torch.device("cpu")
# These only change a tensor's shape or storage, so CUDA's own code serves.
METADATA_ONLY = {"as_strided", "view", "view_as_real", "view_as_complex", "_reshape_alias", "unfold", "set_"}
# These have one kernel for all devices, which calls CUDA without going through the dispatcher.
DIRECT_CALLERS = ["aten::copy_", "aten::convolution", "aten::convolution_backward"]
NO_LAUNCH = {"empty", "empty_strided", "resize_", "record_stream"}
NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}

generator = torch.Generator()  # the device's own random numbers
_libraries = []  # a registration lasts as long as its library


def map_tensors(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, each) for each in value)
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    return value


def tensors_in(value):
    found = []
    map_tensors(found.append, value)
    return found


def host_view(tensor):
    return native.on_host(tensor) if tensor.is_cuda else tensor


@cache
def operator_named(qualified):
    namespace, _, rest = qualified.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def cuda_operators(namespace):
    names = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    return [name for name in names if name.startswith(f"{namespace}::")]


def replace_kernels(namespace, names, kernel):
    """CUDA tensors now go to `kernel(name, *args, **kwargs)`."""
    library = torch._C._dispatch_library("IMPL", namespace, "")
    for name in names:
        library.impl(name, "CUDA", partial(kernel, name), False)
    _libraries.append(library)


def take_over_aten():
    names = [name for name in cuda_operators("aten") if _short(name) not in METADATA_ONLY]
    replace_kernels("aten", [*names, *DIRECT_CALLERS], run)


def take_over_torchvision():
    replace_kernels("torchvision", cuda_operators("torchvision"), run)


def _short(qualified):
    return qualified.partition("::")[2].partition(".")[0]


def _drawing_from_the_device(function):
    def draw(*args, **kwargs):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(generator.get_state())
            results = function(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return results

    return draw


@cache
def _cpu_function(qualified):
    operator = operator_named(qualified)
    function = STAND_INS.get(qualified, operator)
    return _drawing_from_the_device(function) if torch.Tag.nondeterministic_seeded in operator.tags else function


def _with_numbers_wrapped(operator, args):
    """In `tensor & 1`, torch wraps the number as a tensor, and unwraps it on the way here."""
    args = list(args)
    for position in _tensor_positions(operator):
        if position < len(args) and (dtype := NUMBER_TYPES.get(type(args[position]))):
            args[position] = torch.tensor(args[position], dtype=dtype, device=CPU)
            native.mark_as_number(args[position])
    return args


@cache
def _tensor_positions(operator):
    return [position for position, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"]


def _device_index(tensors, named):
    if named is None:
        return next((tensor.device.index for tensor in tensors if tensor.is_cuda), native.library.get_device())
    return native.library.get_device() if named.index is None else named.index


def run(qualified, /, *args, **kwargs):
    state.use_driver()
    operator, name, function = operator_named(qualified), _short(qualified), _cpu_function(qualified)
    tensors = tensors_in((args, kwargs))
    rules.check(operator, name, args, kwargs, tensors)
    index = _device_index(tensors, kwargs.get("device"))

    views = {id(tensor): host_view(tensor) for tensor in tensors}
    if state.capture and name != "copy_":  # a graph keeps the value that a number on the CPU had
        views |= {id(tensor): tensor.clone() for tensor in tensors if not tensor.is_cuda}
    host_args, host_kwargs = map_tensors(lambda tensor: views[id(tensor)], (args, kwargs))
    host_args = _with_numbers_wrapped(operator, host_args)
    if kwargs.get("device"):
        host_kwargs["device"] = CPU
    if name not in NO_LAUNCH:
        state.launched(name)
        if state.capture:
            state.capture.before_launch(tensors)
    results = function(*host_args, **host_kwargs)
    if state.capture:
        state.capture.allocated(results, views.values())
        if name not in NO_LAUNCH:
            state.capture.record(function, host_args, host_kwargs, results)

    given = {}
    if operator._schema.is_mutable:
        for tensor in tensors:
            view = views[id(tensor)]
            given[id(view)] = tensor
            if (view.shape, view.stride()) != (tensor.shape, tensor.stride()):
                native.follow(tensor, view)
    return map_tensors(lambda host: given[id(host)] if id(host) in given else native.on_device(host, index), results)
