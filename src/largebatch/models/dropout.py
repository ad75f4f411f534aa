"""Dropout and stochastic depth whose masks depend on the image's key and the layer, and on nothing else."""

import torch
from torch import Tensor, nn

from largebatch.models.context import PassContext, mix_in

_WORD = 0xFFFFFFFF
# How many leading dimensions of the input have their own draw. None: all of them.
_DRAWN_DIMENSIONS = {
    "torch.nn.modules.dropout.Dropout.forward": None,
    "torch.nn.modules.dropout.Dropout1d.forward": 2,
    "torch.nn.modules.dropout.Dropout2d.forward": 2,
    "torch.nn.modules.dropout.Dropout3d.forward": 2,
    "torchvision.ops.stochastic_depth.StochasticDepth.forward": 1,
}


def _scramble(words: Tensor) -> Tensor:
    """A bijection of 32-bit words, held in int64 so that no product overflows on any device."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        words = ((words ^ (words >> 15)) * multiplier) & _WORD
    return words ^ (words >> 15)


def keep_mask(keys: Tensor, draw: int, per_image: int, drop: float) -> Tensor:
    """Images x `per_image` booleans, each true with probability 1 - `drop`."""
    elements = _scramble(torch.arange(per_image, device=keys.device))
    layer_keys = _scramble((keys + (draw + 1) * 0x9E3779B9) & _WORD)
    return _scramble(layer_keys[:, None] ^ elements) >= round(drop * (_WORD + 1))


class Keyed(nn.Module):
    context: PassContext
    drawn_dimensions: int | None
    p: float

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        keys = self.context.keys
        assert keys is not None
        drawn = input.shape[: self.drawn_dimensions]
        mask = keep_mask(keys, self.context.masks_drawn, drawn.numel() // len(keys), self.p)
        self.context.masks_drawn += 1
        return input * mask.view(*drawn, *[1] * (input.dim() - len(drawn))) * (1 / (1 - self.p) if self.p < 1 else 0.0)


def use_keyed_dropout(model: nn.Module, context: PassContext) -> None:
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):  # its forward is compiled, and cannot be replaced
            continue
        forward = type(module).forward
        name = f"{forward.__module__}.{forward.__qualname__}"
        if name in _DRAWN_DIMENSIONS and getattr(module, "mode", "row") == "row":
            mix_in(module, Keyed)
            vars(module).update(context=context, drawn_dimensions=_DRAWN_DIMENSIONS[name])
