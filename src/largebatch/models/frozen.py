"""Frozen BN, folded into the convolution before it: no pass over the activations, and none kept for it."""

import itertools
from functools import cached_property

from torch import Tensor, nn
from torchvision.ops import FrozenBatchNorm2d

from largebatch.models.context import mix_in


class FoldedNorm(FrozenBatchNorm2d):  # type: ignore[misc]
    """It holds the buffers under torchvision's names. Its convolution does its work."""

    @cached_property
    def affine(self) -> tuple[Tensor, Tensor]:
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return scale[:, None, None, None], self.bias - self.running_mean * scale

    def forward(self, x: Tensor) -> Tensor:
        return x


class Folding(nn.Conv2d):
    norm: FoldedNorm

    def forward(self, input: Tensor) -> Tensor:
        scale, shift = self.norm.affine
        output: Tensor = self._conv_forward(input, self.weight * scale, shift)
        return output


def _forget_affine(norm: FoldedNorm, keys: object) -> None:
    norm.__dict__.pop("affine", None)


def freeze_norms(network: nn.Module) -> None:
    """For a network in which each BN layer follows a convolution without a bias."""
    for parent in list(network.modules()):
        for (_, convolution), (name, layer) in itertools.pairwise(list(parent.named_children())):
            if isinstance(layer, nn.BatchNorm2d):
                norm = FoldedNorm(layer.num_features, layer.eps)
                norm.register_load_state_dict_post_hook(_forget_affine)
                setattr(parent, name, norm)
                mix_in(convolution, Folding)
                vars(convolution).update(norm=norm)
