"""Other forms of the built-in networks' convolutions, for the shapes at which the stock kernels are slow.

Each is the same function, up to rounding. The choice rests on sizes and on the kind of processor, never on a timing.
"""

import itertools
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from largebatch.models.winograd import TILE, Winograd, in_chunks

WIDE = 64  # channels, from which a matrix product repays rearranging the pixels
WIDE_PRODUCT = 256 * 512  # the weights from which it beats a 1x1 convolution
MANY_PIXELS = 1024  # in a pass, to repay transforming the filters
TENSOR_CORE_CHANNELS = 8


@cache
def products_are_fast() -> bool:
    """On AMD's processors MKL may leave AVX-512 unused, where the stock convolutions use it."""
    on_a_par = torch.backends.cpu.get_cpu_capability() == "AVX2" or "GenuineIntel" in Path("/proc/cpuinfo").read_text()
    return torch.backends.mkl.is_available() and on_a_par


def _patches(images: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """From N x H x W x C to what each output pixel sees, in the order of a channels-last filter."""
    padded = functional.pad(images, (0, 0, *[padding] * 4))
    return padded.unfold(1, kernel, stride).unfold(2, kernel, stride).movedim(3, -1).flatten(3)


def by_product(images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """For 1x1 filters. Pooling takes the stride, since its gradient is one pass where that of slicing is two."""
    rows = (functional.avg_pool2d(images, 1, stride) if stride > 1 else images).movedim(1, -1)
    return functional.linear(rows, weight.flatten(1), bias).movedim(-1, 1)


def by_winograd(images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    outputs: Tensor = Winograd.apply(images.movedim(1, -1), weight)
    return (outputs if bias is None else outputs + bias).movedim(-1, 1)


class _Strided(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, images: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        context.save_for_backward(images, weight)
        context.geometry = stride, padding
        return functional.conv2d(images, weight, None, stride, padding)

    @staticmethod
    @once_differentiable
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (images, weight), (stride, padding) = context.saved_tensors, context.geometry
        of_images = torch.ops.aten.convolution_backward(
            gradients[0], images, weight, None, [stride], [padding], [1], False, [0], 1, [True, False, False]
        )[0]
        of_weight = weight.new_zeros(weight.movedim(1, -1).shape)
        for upstream, chunk in in_chunks(gradients[0].movedim(1, -1), images.movedim(1, -1)):
            patches = _patches(chunk, weight.shape[2], stride, padding)
            of_weight.flatten(1).addmm_(upstream.flatten(0, 2).T, patches.flatten(0, 2))
        return of_images, of_weight.movedim(-1, 1), None, None


def with_product_gradient(images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """The stock kernels, but for the filters' gradient, which with a stride they take at half the speed."""
    outputs: Tensor = _Strided.apply(images, weight, stride, padding)
    return outputs if bias is None else outputs + bias[:, None, None]


def by_space_to_depth(images: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> Tensor:
    """For a strided stem, whose three channels would leave tensor cores idle. Squares of `stride` become channels."""
    kernel = weight.shape[2]
    blocks = -(-kernel // stride)
    channels = next(
        count for count in itertools.count(weight.shape[1]) if count * stride**2 % TENSOR_CORE_CHANNELS == 0
    )

    def folded(values: Tensor, before: int, rows: int, columns: int) -> Tensor:
        """Four dimensions are always N x C x H x W here, since Inductor transposes any others."""
        height, width = values.shape[2:]
        edges = (before, columns * stride - width - before, before, rows * stride - height - before)
        padded = functional.pad(values, (*edges, 0, channels - values.shape[1]))
        squares = padded.unflatten(3, (columns, stride)).unflatten(2, (rows, stride)).permute(0, 2, 4, 3, 5, 1)
        return torch.unflatten(squares.reshape(len(values), rows * columns, -1).mT, 2, (rows, columns))

    rows, columns = ((side + 2 * padding - kernel) // stride + blocks for side in images.shape[2:])
    return functional.conv2d(folded(images, padding, rows, columns), folded(weight, 0, blocks, blocks), bias)


class Convolution(nn.Conv2d):
    """For square, undilated filters."""

    space_to_depth = False

    def forward(self, input: Tensor) -> Tensor:
        return self.convolve(input, self.bias)

    def convolve(self, images: Tensor, bias: Tensor | None) -> Tensor:
        device, stride, padding = images.device.type, self.stride[0], int(self.padding[0])
        if torch.is_autocast_enabled(device):
            if self.space_to_depth:
                images = images.to(torch.get_autocast_dtype(device))
                return by_space_to_depth(images, self.weight, bias, stride, padding)
        elif device == "cpu" and not torch.compiler.is_compiling() and (form := self._form_for_cpu(images)):
            return form(images, self.weight, bias, stride, padding)
        outputs: Tensor = self._conv_forward(images, self.weight, bias)
        return outputs

    def _form_for_cpu(self, images: Tensor) -> Callable[..., Tensor] | None:
        kernel, stride = self.kernel_size[0], self.stride[0]
        small = self.in_channels < WIDE or images.numel() < MANY_PIXELS * self.in_channels
        if small or self.groups > 1 or not products_are_fast():
            return None
        if (kernel, self.padding[0]) == (1, 0):
            return by_product if stride > 1 or self.weight.numel() >= WIDE_PRODUCT else None
        if stride > 1:
            return with_product_gradient
        return by_winograd if (kernel, self.padding[0]) == (3, 1) and images.shape[2] >= TILE else None


def strided_stems(network: nn.Module) -> list[Convolution]:
    """The convolutions that space-to-depth applies to."""
    convolutions = [module for module in network.modules() if isinstance(module, Convolution)]
    return [layer for layer in convolutions if layer.in_channels < TENSOR_CORE_CHANNELS and layer.stride[0] > 1]
