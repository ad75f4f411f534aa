"""Code that would be compiled for the GPU: torch.compile's graphs, and Triton's kernels."""

import torch

from simulator import kernels, state

inductor = torch._TorchCompileInductorWrapper.__call__


def run_graphs_uncompiled():
    """torch.compile traces, splits and differentiates as usual. Its graphs then run an operator at a time."""

    def without_inductor(self, graph, inputs, **_):
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._TorchCompileInductorWrapper.__call__ = without_inductor


def _with_bfloat16(interpret):
    """The interpreter has no arithmetic in bf16. It gets such memory in float32, which is rounded afterwards."""

    def run(*args, **kwargs):
        copies = {}

        def widened(tensor):
            if tensor.dtype != torch.bfloat16:
                return tensor
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in copies:
                whole = tensor.new_empty(0).set_(storage)
                copies[storage.data_ptr()] = whole, whole.float()
            return copies[storage.data_ptr()][1].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

        args, kwargs = kernels.map_tensors(widened, (args, kwargs))
        interpret(*args, **kwargs)
        for whole, copy in copies.values():
            whole.copy_(copy)

    return run


def _mend_loop_bounds(interpreter):
    """Triton 3.6 takes int() of an array of one value, which later NumPy refuses."""
    stock = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        stock(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch


def adapt_triton():
    """Triton's interpreter works on the device's memory in place, and graphs record its launches."""
    from triton.runtime import interpreter

    _mend_loop_bounds(interpreter)
    stock = interpreter.GridExecutor.__call__
    interpret = _with_bfloat16(stock)

    def launch(self, *args, **kwargs):
        tensors = kernels.tensors_in((args, kwargs))
        if not any(tensor.is_cuda for tensor in tensors):
            return stock(self, *args, **kwargs)
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError(f"Pointer argument cannot be accessed from Triton (cpu tensor?) ({state.caller()})")
        state.launched(f"triton {self.fn.__name__}")
        host_args, host_kwargs = kernels.map_tensors(kernels.host_view, ((self, *args), kwargs))
        if state.capture:
            state.capture.before_launch(tensors)
            state.capture.record(interpret, host_args, host_kwargs, None)
        return interpret(*host_args, **host_kwargs)

    interpreter.GridExecutor.__call__ = launch
