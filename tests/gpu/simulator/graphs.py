"""CUDA graphs: a capture records kernels and leaves memory as it was, and a replay runs them on the same memory."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from simulator import native, state
from simulator.kernels import generator, host_view, tensors_in

GARBAGE = 0xFF  # bytes of it make NaN, or -1


class CUDAGraph:
    """Kernels do run in the capture, since the shapes of their results are needed. Its end undoes what they did."""

    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        self._launches = []
        self._own = {}  # the storages allocated in the capture, by address
        self._borrowed = {}  # the others, with their contents before it
        self._owners = []  # weak references to the CUDA storages that keep those allocated
        self._captured = False

    def pool(self):
        return (0, id(self))

    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        state.refuse_in_capture("another capture")
        if not native.library.get_stream():
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._captured:
            raise RuntimeError("This CUDAGraph instance already owns a captured graph.")
        self._random_state = generator.get_state()
        state.capture = self

    def capture_end(self):
        state.capture, self._captured = None, True
        generator.set_state(self._random_state)
        for storage, contents in self._borrowed.values():
            storage.copy_(contents)
        self._borrowed.clear()
        for storage in self._own.values():
            storage.fill_(GARBAGE)

    def before_launch(self, tensors):
        if not native.library.get_stream():
            state.refuse_in_capture("a kernel on the default stream")
        for tensor in tensors:
            storage = host_view(tensor).untyped_storage()
            if storage._cdata not in self._own and storage._cdata not in self._borrowed:
                self._borrowed[storage._cdata] = storage, storage.clone()
                if tensor.is_cuda:
                    self._owners.append((StorageWeakRef(tensor.untyped_storage()), state.caller()))

    def allocated(self, results, arguments):
        given = {tensor.untyped_storage()._cdata for tensor in arguments}
        for storage in (tensor.untyped_storage() for tensor in tensors_in(results)):
            if storage._cdata not in given:
                self._own[storage._cdata] = storage

    def record(self, function, args, kwargs, results):
        self._launches.append((function, args, kwargs, tensors_in(results)))

    def replay(self):
        state.use_driver()
        state.refuse_in_capture("a replay")
        if not self._captured:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        for owner, place in self._owners:
            if owner.expired():
                raise RuntimeError(f"the graph uses memory that was freed after its capture ({place})")
        state.launched("graph")
        with torch.no_grad():
            for function, args, kwargs, recorded in self._launches:
                for destination, result in zip(recorded, tensors_in(function(*args, **kwargs)), strict=True):
                    if result is not destination:
                        destination.copy_(result)


class graph:
    """The context manager `torch.cuda.graph`."""

    def __init__(self, cuda_graph, pool=None, stream=None, capture_error_mode="global"):
        self.graph, self.on_stream = cuda_graph, torch.cuda.stream(stream or torch.cuda.Stream())

    def __enter__(self):
        torch.cuda.synchronize()
        self.on_stream.__enter__()
        self.graph.capture_begin()

    def __exit__(self, *error):
        self.graph.capture_end()
        self.on_stream.__exit__(*error)
