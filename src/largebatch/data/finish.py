"""The device's share of a transform: pad, normalise, crop and flip a batch of uint8 canvases."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from largebatch.data.header import mean_image_path
from largebatch.data.images import canvas_side
from largebatch.spec import Transform


def shift_range(transform: Transform) -> int:
    """How many offsets the crop can take along each axis."""
    return canvas_side(transform) + 2 * transform.padding - transform.image_size + 1


class Finish(nn.Module):
    mean: Tensor
    inverse_std: Tensor

    def __init__(self, transform: Transform, pack: Path, channels: int, channels_last: bool) -> None:
        super().__init__()
        self.size, self.padding = transform.image_size, transform.padding
        self.augments = transform.augmentation != "none"
        self.channels, self.channels_last = channels, channels_last
        mean = np.load(mean_image_path(pack)) if transform.mean is None else 255 * np.array(transform.mean)
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float64))
        self.register_buffer("inverse_std", 1 / (255 * torch.tensor(transform.std, dtype=torch.float64)))

    def forward(self, canvases: Tensor, shifts: Tensor | None) -> Tensor:
        """From N x H x W x C to the network's input. `shifts` holds top, left and flip; None evaluates."""
        if shifts is not None and self.padding:
            canvases = nn.functional.pad(canvases, (0, 0, *[self.padding] * 4))
        images = (canvases.to(self.mean.dtype) - self.mean) * self.inverse_std
        if shifts is None or not self.augments:
            start = (images.shape[1] - self.size) // 2
            images = images[:, start : start + self.size, start : start + self.size]
        elif images.shape[1] == self.size:
            images = torch.where(shifts[:, 2, None, None, None] == 1, images.flip(2), images)
        else:
            offsets = torch.arange(self.size, device=images.device)
            rows = shifts[:, 0, None] + offsets
            columns = shifts[:, 1, None] + torch.where(shifts[:, 2, None] == 1, offsets.flip(0), offsets)
            samples = torch.arange(len(images), device=images.device)
            images = images[samples[:, None, None], rows[:, :, None], columns[:, None, :]]
        images = images.expand(-1, -1, -1, self.channels).contiguous().permute(0, 3, 1, 2)
        return images if self.channels_last else images.clone(memory_format=torch.contiguous_format)
