"""Dynamic loss scaling for fp16 (Micikevicius et al. 2018), decided on the device."""

import torch
from torch import Tensor

INITIAL_SCALE = 2.0**16
GROWTH_STEPS = 2000


class LossScale:
    def __init__(self, device: torch.device) -> None:
        self.state = torch.tensor([INITIAL_SCALE, 0.0], device=device)  # the scale; steps since it changed

    @property
    def scale(self) -> Tensor:
        return self.state[0]

    def unscale(self, gradients: list[Tensor]) -> Tensor:
        """Restore the gradients and adjust the scale. Returns 1 if they overflowed, else 0."""
        torch._foreach_div_(gradients, self.scale)
        overflow = ~torch.stack(torch._foreach_norm(gradients)).isfinite().all()
        calm = self.state[1] + 1
        grow = calm >= GROWTH_STEPS
        factor = torch.where(overflow, 0.5, torch.where(grow, 2.0, 1.0))
        self.state.copy_(torch.stack([self.scale * factor, calm * ~(overflow | grow)]))  # a CUDA graph reads it here
        return overflow.float()
