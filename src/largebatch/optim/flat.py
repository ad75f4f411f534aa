"""Many tensors in one buffer, so that one kernel or one all-reduce serves them all."""

from collections.abc import Sequence

from torch import Tensor

BLOCK = 256  # values. Each tensor starts a new block.


class FlatBuffer:
    """`views` have the shapes and layouts of the given tensors, which must be dense and of one type."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        self.block_counts = [-(-tensor.numel() // BLOCK) for tensor in like]
        self.blocks = like[0].new_zeros(sum(self.block_counts), BLOCK)
        spans = self.blocks.split(self.block_counts)
        self.views = [span.as_strided(tensor.shape, tensor.stride()) for span, tensor in zip(spans, like, strict=True)]
