"""Counts the kernels and bytes of a forward and backward pass on the simulated GPU, without running it.

docs/gpu-testing.md gives the method.
"""

import math
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from simulator import compilers
from simulator.kernels import tensors_in
from torch._inductor import ir, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import make_backend
from triton.runtime.jit import KernelInterface

NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
# These take only the shape or the address of their first argument.
FIRST_IS_NOT_READ = {"copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like"}
FIRST_IS_NOT_READ |= {"new_zeros", "new_ones", "new_full"}


@dataclass
class Count:
    """Both by the kind of kernel."""

    kernels: Counter = field(default_factory=Counter)
    moved: Counter = field(default_factory=Counter)  # bytes

    def add(self, kind, moved):
        self.kernels[kind] += 1
        self.moved[kind] += int(moved)


def bytes_in(*values):
    """A dimension that is only broadcast takes no memory."""
    total = 0
    for tensor in tensors_in(values):
        sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        total += tensor.element_size() * math.prod(sizes)
    return total


class Counting(TorchDispatchMode):
    """Counts each operator on fake tensors, and opens our own to count the kernels that they launch."""

    def __init__(self, count):
        super().__init__()
        self.count = count

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if operator.namespace == "largebatch":
            with self, mock.patch.object(KernelInterface, "__getitem__", lambda kernel, grid: self._launcher(kernel)):
                return OPDEFS[operator._schema.name]._init_fn(*args, **kwargs)
        results = operator(*args, **kwargs)
        writes = operator._schema.is_mutable or tensors_in(results)
        if writes and not (operator.is_view or torch.Tag.inplace_view in operator.tags or name in NO_KERNEL):
            read = bytes_in(args[1:] if name in FIRST_IS_NOT_READ else args, kwargs)
            reads = 2 if "batch_norm" in name else 1  # once for the sums, and once to apply them
            self.count.add(name, reads * read + bytes_in(results))
        return results

    def _launcher(self, kernel):
        return lambda *args, **kwargs: self.count.add(f"our {kernel.fn.__name__}", bytes_in(args, kwargs))


def count_uncompiled(objective, batch):
    count, fakes = Count(), FakeTensorMode(allow_non_fake_inputs=True)
    state = dict([*objective.named_parameters(), *objective.named_buffers()])
    state = {name: fakes.from_tensor(tensor) for name, tensor in state.items()}
    batch = tuple(map(fakes.from_tensor, batch))
    with fakes, Counting(count), torch.autograd.set_multithreading_enabled(False):
        torch.func.functional_call(objective, state, batch)[0].backward()
    return count


def _count_node(node, count):
    """One entry of Inductor's schedule: a kernel that it wrote, or a call of a library or of our operators."""
    if isinstance(node, scheduler.NopKernelSchedulerNode) or isinstance(node.node, ir.MultiOutput):
        return
    if not node.is_extern():
        kind = "Inductor reduction" if node.is_reduction() else "Inductor pointwise"
        count.add(kind, node.get_read_write_buffers_sizes())
        return
    call = node.node
    operator = call.op_overload
    if getattr(operator, "namespace", None) == "largebatch":
        args, kwargs = torch.fx.node.map_arg((call.fx_node.args, call.fx_node.kwargs), lambda each: each.meta["val"])
        with V.fake_mode, Counting(count):
            operator(*args, **kwargs)
        return
    buffers = [*call.inputs, *(getattr(call, "outputs", None) or [call])]
    tensors = [each for each in buffers if isinstance(each, ir.IRNode) and each.has_tensor_output()]
    moved = sum(int(each.get_numel()) * each.get_dtype().itemsize for each in tensors)
    count.add(operator.overloadpacket.__name__ if operator else type(call).__name__, moved)


class Written(BaseException):
    """Both passes' code has been written, and is about to be run."""


def count_compiled(objective, batch):
    """Inductor writes the code that it would for an H100. A graph break is an error."""
    count = Count()

    def stop(arguments):
        raise Written

    def write_and_count(graph):
        graph.codegen()
        for node in graph.scheduler.nodes:
            _count_node(node, count)
        return SimpleNamespace(call=stop, key="counted", __file__="counted", runner=None)

    backend = make_backend(GPUTarget("cuda", 90, 32))
    patches = [
        mock.patch.object(torch._TorchCompileInductorWrapper, "__call__", compilers.inductor),
        mock.patch.object(GraphLowering, "compile_to_module", write_and_count),
        # These would ask the driver, or time kernels.
        mock.patch("torch.utils._triton.triton_backend", lambda: backend),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "counted"),
        mock.patch.object(scheduler.BaseSchedulerNode, "get_estimated_runtime", lambda node: 0),
        torch._inductor.config.patch(shape_padding=False, fx_graph_cache=False, compile_threads=1),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False),
    ]
    torch._dynamo.reset()
    with ExitStack() as stack, suppress(Written):
        for patch in patches:
            stack.enter_context(patch)
        torch.compile(objective, dynamic=False, fullgraph=True)(*batch)
    return count
