"""A forward and backward pass as one CUDA graph, for steps so small that launching their kernels takes longest."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from largebatch.data.loader import Batch

Pass = Callable[[Batch], tuple[Tensor, Tensor]]


class GraphedPass:
    """The first call runs as usual, and so compiles and chooses kernels. The second is recorded, and from then on
    the recording is replayed. Every call must do the same work, and start with no gradients."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.weights = list(weights)
        self._stream = torch.cuda.Stream()  # the default one cannot be recorded
        self._batch: Batch | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Pass, batch: Batch) -> tuple[Tensor, Tensor]:
        """The next call overwrites the results and the gradients."""
        if self._batch is None:
            self._batch = Batch(*(each.clone() for each in batch))
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                results = work(self._batch)
            torch.cuda.current_stream().wait_stream(self._stream)
            return results
        for recorded, given in zip(self._batch, batch, strict=True):
            recorded.copy_(given)
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            # The loader's thread may pin memory meanwhile, which the default mode forbids.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._results = work(self._batch)
            self._gradients = [weight.grad for weight in self.weights]
        self._graph.replay()
        for weight, gradient in zip(self.weights, self._gradients, strict=True):
            weight.grad = gradient
        return self._results
