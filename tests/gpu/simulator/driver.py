"""Stands in for the CUDA driver below torch.cuda, and installs the other parts."""

import warnings
from types import SimpleNamespace

import torch

from simulator import cards, compilers, graphs, kernels, native, nccl, state, streams

library = native.library


def properties(index):
    card = cards.chosen()
    return SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        gcnArchName=f"{card.amd}:sramecc+:xnack-" if card.amd else card.name,
        uuid=cards.uuid(cards.visible()[index]),
        total_memory=card.memory_gib << 30,
        multi_processor_count=card.multiprocessors,
        warp_size=64 if card.amd else 32,
        # The rest are an H100's, for Inductor's choices.
        L2_cache_size=50 << 20,
        regs_per_multiprocessor=65536,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        shared_memory_per_block=49152,
        shared_memory_per_block_optin=232448,
        shared_memory_per_multiprocessor=233472,
    )


def count_devices():
    """As on a real machine, even asking spoils CUDA for the processes that are forked afterwards."""
    count = len(cards.visible())
    if count and not state.inherited():
        state.use_driver()
    return count


def initialise():
    if not cards.visible():
        raise RuntimeError("No CUDA GPUs are available")
    state.use_driver()
    library.set_device_count(len(cards.visible()))


def set_device(index):
    torch.cuda._lazy_init()
    if index >= len(cards.visible()):
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.set_device(index)


def exchange_device(index):
    previous = library.get_device()
    if index < 0:
        return -1
    set_device(index)
    return previous


def memory_info(device=None):
    total = torch.cuda.get_device_properties(device).total_memory
    return total - (1 << 30), total


def new_storage(cls, *args, device=None, **kwargs):
    """deepcopy and torch.load make storages, for which torch would call CUDA's allocator."""
    if device is not None and torch.device(device).type == "cuda":
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()
    return torch._C.StorageBase.__new__(cls, *args, **kwargs, **({} if device is None else {"device": device}))


def _replace(module, **replacements):
    for name, value in replacements.items():
        setattr(module, name, value)


def _replace_bindings():
    """Dynamo keys its rules by these objects, so each must be a Python function of its own."""
    card = cards.chosen()
    _replace(
        torch._C,
        _cuda_init=initialise,
        _cuda_getDeviceCount=count_devices,
        _cuda_getDevice=lambda: library.get_device(),
        _cuda_setDevice=set_device,
        _cuda_getCurrentStream=lambda index: (library.get_stream(), index, streams.CUDA),
        _cuda_getDefaultStream=lambda index: (0, index, streams.CUDA),
        _cuda_setStream=lambda stream_id, **_: library.set_stream(stream_id),
        _cuda_synchronize=lambda: state.host_waits("torch.cuda.synchronize"),
        _cuda_set_sync_debug_mode=lambda mode: setattr(state, "sync_debug_mode", mode),
        _cuda_get_sync_debug_mode=lambda: state.sync_debug_mode,
        _cuda_emptyCache=lambda: None,
        _cuda_resetPeakMemoryStats=lambda index: None,
        _cuda_memoryStats=lambda index: {},
        _ensureCUDADeviceGuardSet=lambda: None,  # it would put back a guard that knows no device
    )
    _replace(
        torch.cuda,
        _is_in_bad_fork=state.inherited,
        _get_device_properties=properties,
        _exchange_device=exchange_device,
        _maybe_exchange_device=lambda index: exchange_device(index),
        device_count=lambda: len(cards.visible()),
        mem_get_info=memory_info,
        default_generators=(kernels.generator,) * cards.installed(),
        Stream=streams.Stream,
        Event=streams.Event,
        CUDAGraph=graphs.CUDAGraph,
        graph=graphs.graph,
        graph_pool_handle=lambda: (0, library.new_stream()),
        is_current_stream_capturing=lambda: bool(state.capture and library.get_stream()),
    )
    torch.cuda._queued_calls.clear()  # checks of the real hardware
    torch.UntypedStorage.__new__ = staticmethod(new_storage)
    if card.amd:
        _replace(torch.version, cuda=None, hip="7.0.0")
        _replace(torch._C, _cuda_getArchFlags=lambda: f"gfx90a {card.amd}")


def install():
    library.install()
    library.set_device_count(len(cards.visible()))
    _replace_bindings()
    compilers.run_graphs_uncompiled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that kernels are overridden
        kernels.take_over_aten()
        nccl.install()
