"""The device's share of a transform: pad, normalise, crop and flip a batch of uint8 canvases."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from largebatch.data.header import mean_image_path, read_header
from largebatch.data.images import canvas_side
from largebatch.spec import Transform

# The "affine" augmentation (Keskar et al. 2017, appendix E): its largest shift, as a share of the side, and turn.
AFFINE_SHIFT, AFFINE_TURN = 0.2, math.radians(10)
AFFINE_LEVELS = 1 << 16


def shift_range(transform: Transform) -> int:
    """How many offsets the crop can take along each axis."""
    if transform.augmentation == "affine":
        return AFFINE_LEVELS
    return canvas_side(transform) + 2 * transform.padding - transform.image_size + 1


class Finish(nn.Module):
    mean: Tensor
    inverse_std: Tensor

    def __init__(self, transform: Transform, pack: Path, channels: int, channels_last: bool) -> None:
        super().__init__()
        self.size, self.padding = transform.image_size, transform.padding
        self.augmentation, self.fill = transform.augmentation, transform.fill
        self.features = read_header(pack).features
        self.channels, self.channels_last = channels, channels_last
        mean = np.load(mean_image_path(pack)) if transform.mean is None else 255 * np.array(transform.mean)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("inverse_std", 1 / (255 * torch.tensor(transform.std, dtype=torch.float64)))

    def forward(self, canvases: Tensor, shifts: Tensor | None) -> Tensor:
        """From N x H x W x C to the network's input. `shifts` holds top, left, flip and turn; None evaluates."""
        if self.features:
            return canvases.view(torch.float32).to(self.mean.dtype).permute(0, 3, 1, 2)
        if shifts is not None and self.padding:
            canvases = nn.functional.pad(canvases, (0, 0, *[self.padding] * 4), value=self.fill)
        if self.mean.dim() > 1:  # a mean image is taken from the whole canvas
            images = self._cut(self._normalised(canvases), shifts)
        else:
            images = self._normalised(self._cut(canvases, shifts))
        images = images.expand(-1, -1, -1, self.channels).contiguous().permute(0, 3, 1, 2)
        return images if self.channels_last else images.clone(memory_format=torch.contiguous_format)

    def _normalised(self, pixels: Tensor) -> Tensor:
        """Whole rows of the constants, since broadcasting over three channels is several times slower."""
        row = (pixels.shape[2], max(pixels.shape[3], self.mean.shape[-1], len(self.inverse_std)))
        mean = self.mean if self.mean.dim() > 1 else self.mean.expand(row).contiguous()
        images = pixels.expand(-1, -1, *row).to(mean.dtype, memory_format=torch.contiguous_format)
        return images.sub_(mean).mul_(self.inverse_std.expand(row).contiguous())

    def _cut(self, images: Tensor, shifts: Tensor | None) -> Tensor:
        if shifts is None or self.augmentation == "none":
            start = (images.shape[1] - self.size) // 2
            return images[:, start : start + self.size, start : start + self.size]
        if self.augmentation == "affine":
            return _shift_and_turn(images, shifts, self.mean.dtype)
        if images.is_cpu and not torch.compiler.is_compiling():
            return crop_by_rows(images, shifts, self.size)
        if images.shape[1] == self.size:  # there is only the flip
            return torch.where(shifts[:, 2, None, None, None] == 1, images.flip(2), images)
        return crop_by_pixels(images, shifts, self.size)


def crop_by_pixels(images: Tensor, shifts: Tensor, size: int) -> Tensor:
    """Crop and flip, as one gather that never waits for the device."""
    offsets = torch.arange(size, device=images.device)
    rows = shifts[:, 0, None] + offsets
    columns = shifts[:, 1, None] + torch.where(shifts[:, 2, None] == 1, offsets.flip(0), offsets)
    samples = torch.arange(len(images), device=images.device)
    return images[samples[:, None, None], rows[:, :, None], columns[:, None, :]]


def crop_by_rows(images: Tensor, shifts: Tensor, size: int) -> Tensor:
    """The same for a CPU, which copies a row in the time that it takes to gather a few values."""
    count, height, width, channels = images.shape
    rows = (torch.arange(count) * height + shifts[:, 0])[:, None] + torch.arange(size)
    from_each_pixel = images.flatten().unfold(0, size * channels, channels)
    crops = from_each_pixel.index_select(0, (rows * width + shifts[:, 1, None]).flatten()).view(count, size, size, -1)
    flipped = shifts[:, 2].nonzero()[:, 0]
    return crops.index_copy_(0, flipped, crops.index_select(0, flipped).flip(2))


def _shift_and_turn(images: Tensor, shifts: Tensor, exact: torch.dtype) -> Tensor:
    """As Keras's ImageDataGenerator: the nearest pixel, with the edge repeated."""
    side = images.shape[1]
    down, right, _, turn = (shifts.to(exact) * (2 / (AFFINE_LEVELS - 1)) - 1)[:, :, None, None].unbind(1)
    offsets = torch.arange(side, dtype=exact, device=images.device) - (side - 1) / 2
    y = offsets[:, None] + down * (AFFINE_SHIFT * side)
    x = torch.where(shifts[:, 2, None, None] == 1, -offsets, offsets) + right * (AFFINE_SHIFT * side)
    cos, sin = (turn * AFFINE_TURN).cos(), (turn * AFFINE_TURN).sin()
    rows, columns = (
        (each + (side - 1) / 2).round().clamp(0, side - 1).long() for each in (cos * y - sin * x, sin * y + cos * x)
    )
    return images[torch.arange(len(images), device=images.device)[:, None, None], rows, columns]
