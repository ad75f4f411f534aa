"""A 1x1 convolution that widens, with its ghost BN, residual add and ReLU, never storing the convolution's output.

That output, x = a Wᵀ, is linear in the narrow input a. So a group's statistics follow from the mean μ and the
covariance C of a, and one product can go from a to the block's output:
    mean = W μ        variance = diag(W C Wᵀ)
With g the gradient before ReLU, BN's own backward pass is dx = scale (g - level - slope (x - mean)), where level and
slope are the line fitted to g. Putting x = a Wᵀ into dW = dxᵀ a and da = dx W leaves only products of g and a:
    dW = scale (gᵀ(a - μ) - slope rows W C)        da = (g - level) U - (a - μ) Wᵀ slope U,  with U = scale W
The wide tensors cross the memory 7 times, where separate kernels take 14.
"""

from typing import Any

import torch
from torch import Tensor

from largebatch.models.kernels.norm import Normalised, given, gradients_of_twins
from largebatch.models.kernels.products import sum_over_channels, sum_over_rows
from largebatch.models.kernels.tiles import grouped, ungrouped

TYPES = (torch.bfloat16, torch.float16)  # in which Triton's products are fast
NARROW_CHANNELS = (16, 32, 64, 128, 256)  # a power of two that tensor cores take, and whose covariance stays small
MIN_ROWS_PER_CHANNEL = 16  # in a group, so that its matrices are small beside its activations
MIN_VALUES = 1 << 24  # of the output. A smaller one stays in the cache, and the further launches cost more.


def repays(pixels: int, groups: int, narrow: int, wide: int) -> bool:
    """For a convolution from `narrow` to `wide` channels, with `pixels` outputs in the pass."""
    fits = narrow in NARROW_CHANNELS and wide in (2 * narrow, 4 * narrow)
    return fits and pixels // groups >= MIN_ROWS_PER_CHANNEL * narrow and pixels * wide >= MIN_VALUES


class _Expansion(torch.autograd.Function):
    """On groups x rows x channels. In the terms above, `matrix` is W, `centre` is μ and `projected` is W C."""

    @staticmethod
    def forward(
        ctx: Any, narrow: Tensor, shortcut: Tensor | None, filters: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        rows, rounded = narrow.shape[1], filters.to(narrow.dtype)
        matrix = rounded.to(filters.dtype)
        products, sums, _ = sum_over_rows(narrow, None, None, narrow)
        centre = sums.sum(1, keepdim=True) / rows
        covariance = products.sum(1) / rows - centre.mT * centre
        with torch.autocast(narrow.device.type, enabled=False):
            projected = torch.bmm(matrix.expand(len(narrow), -1, -1), covariance)
        mean, variance = (matrix * centre).sum(2), (projected * matrix).sum(2).abs()
        inverse = torch.rsqrt(variance + eps)
        scale = inverse * weight
        outputs, masks = sum_over_channels(
            narrow, rounded.T.contiguous(), None, None, scale, bias - mean * scale, shortcut
        )

        statistics = torch.stack([mean, variance * (rows / (rows - 1))], 1)
        ctx.save_for_backward(narrow, rounded, centre, projected, inverse, scale, masks)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return outputs, outputs.view_as(outputs), statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        narrow, rounded, centre, projected, inverse, scale, masks = ctx.saved_tensors
        rows, matrix = narrow.shape[1], rounded.to(centre.dtype)
        inverse, scale = inverse[:, :, None], scale[:, :, None]
        upstream, second = gradients_of_twins(*gradients[:2])
        products, sums, joined = sum_over_rows(upstream, second, given(masks), narrow)
        gradient = joined if joined.numel() else upstream

        of_bias = sums.sum(1)[:, :, None]
        centred_products = products.sum(1) - of_bias * centre
        of_weight = (centred_products * matrix).sum(2, keepdim=True) * inverse
        level, slope = of_bias / rows, of_weight * inverse / rows
        of_filters = (scale * (centred_products - slope * rows * projected)).sum(0)

        scaled = (scale * matrix).to(narrow.dtype)
        with torch.autocast(narrow.device.type, enabled=False):
            square = torch.bmm(rounded.T.expand(len(narrow), -1, -1), (-slope * scale * matrix).to(narrow.dtype))
        shift = -(level * scaled).sum(1) - (centre.mT * square).sum(1)
        of_narrow, _ = sum_over_channels(gradient, scaled, narrow, square, None, shift, None)
        of_shortcut = gradient if ctx.needs_input_grad[1] else None
        of_affine = torch.stack([of_weight, of_bias]).sum((1, 3))
        return of_narrow, of_shortcut, of_filters, of_affine[0], of_affine[1], None


@torch.compiler.allow_in_graph  # Dynamo refuses a function whose outputs share memory
def _apply(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    results: tuple[Tensor, Tensor, Tensor] = _Expansion.apply(*arguments)
    return results


def expand(
    images: Tensor, groups: int, filters: Tensor, weight: Tensor, bias: Tensor, eps: float, shortcut: Tensor | None
) -> Normalised:
    """BN of the convolution with `filters`. With a `shortcut`, ReLU of their sum."""

    def by_group(values: Tensor) -> Tensor:
        return grouped(values.to(images.dtype), groups).flatten(1, -2)

    added = None if shortcut is None else by_group(shortcut)
    outputs, twin, statistics = _apply(by_group(images), added, filters.flatten(1), weight, bias, eps)
    shape = (groups, -1, *images.shape[2:], len(filters))
    return Normalised(ungrouped(outputs.view(shape)), ungrouped(twin.view(shape)), statistics)
