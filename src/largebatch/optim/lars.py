"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017)."""

import torch
from torch import Tensor

from largebatch.optim.flat import FlatBuffer
from largebatch.recipe import LarsRule


def norms(weights: list[Tensor], gradients: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.stack(torch._foreach_norm(weights + gradients)).chunk(2)


def trust_ratios(rule: LarsRule, weight_norms: Tensor, gradient_norms: Tensor, lr: float, decay: float) -> Tensor:
    """trust |w| / (|g| + decay |w|), or 1 at a zero norm."""
    denominators = gradient_norms + rule.eps + (decay * weight_norms if rule.decay_in_denominator else 0.0)
    ratios = rule.trust * weight_norms / denominators
    if rule.clip:  # the tensor's own rate, lr * ratio, becomes min(ratio, lr)
        ratios = (ratios / lr).clamp(max=1.0) if lr else torch.ones_like(ratios)
    return torch.where((weight_norms > 0) & (gradient_norms > 0), ratios, 1.0)


class Factors:
    """Turns a number for each of some tensors into the factors that `torch._foreach_mul` takes fastest.

    On a GPU it would launch a kernel for each tensor unless the factor has that tensor's shape.
    """

    def __init__(self, like: list[Tensor]) -> None:
        self._buffer = FlatBuffer(like) if like[0].is_cuda else None
        if self._buffer:
            owners = torch.arange(len(like)).repeat_interleave(torch.tensor(self._buffer.block_counts))
            self._owners = owners.to(like[0].device, non_blocking=True)

    def of(self, numbers: Tensor) -> list[Tensor]:
        """The next call overwrites them."""
        if not self._buffer:
            return list(numbers.unbind())
        self._buffer.blocks.copy_(numbers.index_select(0, self._owners)[:, None])
        return self._buffer.views


def adapt(
    rule: LarsRule, weights: list[Tensor], gradients: list[Tensor], lr: float, decay: float, factors: Factors
) -> None:
    """Turn each g into its trust ratio times (g + decay w)."""
    weight_norms, gradient_norms = norms(weights, gradients)
    ratios = trust_ratios(rule, weight_norms, gradient_norms, lr, decay)
    if decay and rule.zero_norm_loses_decay:
        nonzero = (weight_norms > 0) & (gradient_norms > 0)
        torch._foreach_addcmul_(gradients, weights, factors.of(nonzero.to(ratios.dtype)), decay)
    elif decay:
        torch._foreach_add_(gradients, weights, alpha=decay)
    torch._foreach_mul_(gradients, factors.of(ratios))
