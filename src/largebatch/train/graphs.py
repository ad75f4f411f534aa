"""Forward and backward passes as CUDA graphs, for steps whose kernels take longer to launch than to run.

The graphs gather the gradients in one buffer. All that involves other ranks stays outside them.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from largebatch.optim.flat import FlatBuffer

Tensors = tuple[Tensor, ...]


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    results: Tensors


class GraphedPasses:
    """The first step runs as usual, and so compiles and chooses kernels. Later passes replay a recording.

    Passes of one size must do the same work, but for a step's first, which is recorded apart.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._weights = [weight for weight in weights if weight.requires_grad]
        self._gradients = FlatBuffer(self._weights)
        self._stream = torch.cuda.Stream()  # the default one cannot be recorded
        self._pool = torch.cuda.graph_pool_handle()  # the recordings never run at once, and share their memory
        self._warm = False
        self._inputs: dict[int, Tensors] = {}  # by the size of the pass
        self._recordings: dict[tuple[int, bool], _Recording] = {}

    def run(self, work: Callable[..., Tensors], inputs: Tensors, first: bool) -> Tensors:
        """`work(*inputs)` is a forward and a backward pass. The next call overwrites its results."""
        size = len(inputs[0])
        if size not in self._inputs:
            self._inputs[size] = copy.deepcopy(inputs)  # which keeps the strides that compiled code is made for
        for recorded, given in zip(self._inputs[size], inputs, strict=True):
            recorded.copy_(given)
        if not self._warm:  # a recording keeps its memory, beside which a usual pass might not fit
            return self._warm_up(work, self._inputs[size], first)
        if (size, first) not in self._recordings:
            self._recordings[size, first] = self._record(work, self._inputs[size], first)
        recording = self._recordings[size, first]
        recording.graph.replay()
        return recording.results

    def hand_over(self, all_reduce: Callable[[Tensor], object], ranks: int) -> None:
        """After a step's last pass: give the weights the mean of the ranks' gradients."""
        self._warm = True
        flat = self._gradients.blocks.view(-1)
        all_reduce(flat)
        if ranks > 1:
            flat.div_(ranks)
        for weight, gradient in zip(self._weights, self._gradients.views, strict=True):
            weight.grad = gradient

    def _warm_up(self, work: Callable[..., Tensors], inputs: Tensors, first: bool) -> Tensors:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            results = self._gather(work, inputs, first)
        torch.cuda.current_stream().wait_stream(self._stream)
        return results

    def _record(self, work: Callable[..., Tensors], inputs: Tensors, first: bool) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        # The loader's thread and NCCL's watchdog may call CUDA meanwhile, which the default mode forbids.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            results = self._gather(work, inputs, first)
        return _Recording(graph, results)

    def _gather(self, work: Callable[..., Tensors], inputs: Tensors, first: bool) -> Tensors:
        results = work(*inputs)
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        (torch._foreach_copy_ if first else torch._foreach_add_)(self._gradients.views, gradients)
        for weight in self._weights:
            weight.grad = None
        return results
