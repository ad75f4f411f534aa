"""Exchanging the gradients after the backward pass, for a model whose graph DDP cannot follow.

A reentrant checkpoint hides its parameters from DDP's search for unused ones, and may report one as ready twice.
"""

import torch
from torch import Tensor, nn


class LateExchange(nn.Module):
    """Wrapped in DDP, a forward and backward pass of it averages the gradients that `network` holds already."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self) -> Tensor:
        used = [weight for weight in self.network.parameters() if weight.grad is not None]
        return 0 * torch.stack([weight.sum() for weight in used]).sum()
