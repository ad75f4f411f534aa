"""NCCL, played by gloo. Like NCCL, a group has a backend for CUDA tensors and none for the CPU's."""

import torch
from torch import distributed
from torch._C._distributed_c10d import ProcessGroup, Work, _create_work_from_future
from torch.distributed import distributed_c10d

from simulator import kernels, state

POINT_TO_POINT = {"c10d::send", "c10d::recv_", "c10d::recv_any_source_"}
GLOO_ON_CUDA = "cuda:gloo"


def _for_cpu_tensors(group):
    """A group that sends CPU tensors through the same connections."""
    twin = ProcessGroup(distributed.HashStore(), group.rank(), group.size())
    backend = group._get_backend(torch.device("cuda"))
    twin._register_backend(torch.device("cpu"), ProcessGroup.BackendType.GLOO, backend)
    return twin


def _is_a(value, kind):
    return isinstance(value, torch.ScriptObject) and value._type().name() == kind


def communicate(qualified, /, *args, **kwargs):
    state.refuse_in_capture(qualified)
    tensors = kernels.tensors_in(args)
    if not all(tensor.is_cuda for tensor in tensors):
        raise RuntimeError(f"Tensors must be CUDA and dense ({state.caller()})")
    if not all(map(torch._prims_common.is_non_overlapping_and_dense_or_false, tensors)):
        raise ValueError(f"Tensors must be contiguous ({state.caller()})")
    state.launched(qualified)
    views = {id(tensor): kernels.host_view(tensor) for tensor in tensors}
    host_args = kernels.map_tensors(lambda tensor: views[id(tensor)], args)
    host_args = [
        _for_cpu_tensors(ProcessGroup.unbox(each)).boxed() if _is_a(each, "ProcessGroup") else each
        for each in host_args
    ]
    results = kernels.operator_named(qualified)(*host_args, **kwargs)
    if qualified in POINT_TO_POINT:  # the peer may send before it receives, so waiting here could block both
        return results
    # Later kernels may read the result at once, since a stream would keep them in order.
    Work.unbox(results[-1] if isinstance(results, tuple) else results).wait()
    done = torch.futures.Future()
    done.set_result(kernels.tensors_in(args[0]))
    work = _create_work_from_future(done).boxed()
    return (args[0], work) if isinstance(results, tuple) else work


def install():
    kernels.replace_kernels("c10d", kernels.cuda_operators("c10d"), communicate)
    init_process_group, get_backend = distributed.init_process_group, distributed.get_backend

    def init_with_gloo(backend=None, *args, device_id=None, **options):
        if backend in (None, "nccl"):
            state.use_driver()
            backend = GLOO_ON_CUDA
        init_process_group(backend, *args, **options)

    def named_backend(group=None):
        backend = get_backend(group)
        return distributed.Backend.NCCL if backend == GLOO_ON_CUDA else backend

    distributed.init_process_group = distributed_c10d.init_process_group = init_with_gloo
    distributed.get_backend = named_backend
