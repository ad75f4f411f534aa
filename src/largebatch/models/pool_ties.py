"""Max-pooling that gives a tie to the first position, as exact arithmetic would.

On a flat background, several positions of a window hold the same value but for rounding, which depends on the image's
place in the pass. The weights' gradient is the same whichever wins. The image's gradient, which adversarial training
follows, is not: it lands on other pixels.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

POOLS = {f"{prefix}max_pool{axes}d": axes for prefix in ("", "adaptive_") for axes in (1, 2, 3)}
HANDICAP = 2e-13  # for each later position, as a share of the image's largest value: well above float64's rounding


class FirstWinsTies(TorchFunctionMode):
    """For float64. In other types the margin above rounding would be too wide."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        axes = POOLS.get(getattr(func, "__name__", ""))
        if not axes or not args:
            return func(*args, **kwargs)
        inputs, *settings = args
        values: Tensor = inputs.detach()
        sides = values.shape[-axes:]
        positions = torch.arange(sides.numel(), dtype=values.dtype, device=values.device).view(sides)
        largest = values.abs().nan_to_num(posinf=0).amax(tuple(range(1, values.dim())), keepdim=True)
        chosen, exact = (
            func(inputs - HANDICAP * largest * positions, *settings, **kwargs),
            func(values, *settings, **kwargs),
        )
        if isinstance(exact, tuple):  # with the indices
            return chosen[0] + (exact[0] - chosen[0].detach()), chosen[1]
        return chosen + (exact - chosen.detach())
