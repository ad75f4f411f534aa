"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg 2017)."""

import torch
from torch import Tensor

from largebatch.recipe import LarsRule


def adapt(rule: LarsRule, weights: list[Tensor], gradients: list[Tensor], lr: float, decay: float) -> None:
    """Turn each g into ratio * (g + decay w), with ratio = trust |w| / (|g| + decay |w|), or 1 at a zero norm."""
    weight_norms, gradient_norms = torch.stack(torch._foreach_norm(weights + gradients)).chunk(2)
    denominators = gradient_norms + rule.eps + (decay * weight_norms if rule.decay_in_denominator else 0.0)
    ratios = rule.trust * weight_norms / denominators
    if rule.clip:  # the tensor's own rate, lr * ratio, becomes min(ratio, lr)
        ratios = (ratios / lr).clamp(max=1.0) if lr else torch.ones_like(ratios)
    nonzero = (weight_norms > 0) & (gradient_norms > 0)
    if decay and rule.zero_norm_loses_decay:
        torch._foreach_add_(gradients, torch._foreach_mul(weights, (nonzero.to(ratios.dtype) * decay).unbind()))
    elif decay:
        torch._foreach_add_(gradients, weights, alpha=decay)
    torch._foreach_mul_(gradients, torch.where(nonzero, ratios, 1.0).unbind())
