"""The random resized crop: choosing the box, decoding only that, and resizing it with antialiasing."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import nn

from largebatch.data import images, jpeg

TRIES = 10
DRAWS = 2 * TRIES + 2


def choose_box(width: int, height: int, draws: NDArray[np.float64]) -> jpeg.Box:
    """Szegedy's crop, as in torchvision: 8-100% of the area at an aspect of 3/4 to 4/3, in ten tries."""
    for area_draw, aspect_draw in draws[2:].reshape(TRIES, 2).tolist():
        area = width * height * (0.08 + 0.92 * area_draw)
        aspect = (4 / 3) ** (2 * aspect_draw - 1)
        box_width, box_height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < box_width <= width and 0 < box_height <= height:
            left, top = int(draws[0] * (width - box_width + 1)), int(draws[1] * (height - box_height + 1))
            break
    else:
        box_width, box_height = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        left, top = (width - box_width) // 2, (height - box_height) // 2
    return left, top, left + box_width, top + box_height


def of_image(image: Image.Image, draws: NDArray[np.float64]) -> images.Pixels:
    return images.to_pixels(image.crop(choose_box(*image.size, draws)))


def of_file(encoded: bytes | memoryview, draws: NDArray[np.float64]) -> images.Pixels:
    """The same pixels as `of_image(images.decode(encoded), draws)`."""
    frame = jpeg.inspect(encoded)
    if frame and frame.width * frame.height <= images.MAX_PIXELS:
        region = jpeg.decode_region(encoded, frame, choose_box(frame.width, frame.height, draws))
        if region is not None:
            return region
    return of_image(images.decode(encoded), draws)


def resize(pixels: images.Pixels, side: int, interpolation: str) -> images.Pixels:
    """Pillow's filters in torch's SIMD kernels, which hold the weights in 16 bits."""
    # The kernels need rows without gaps, and torch wants an array that it may write to.
    planes = torch.from_numpy(np.require(pixels, requirements="CW"))[None].permute(0, 3, 1, 2)
    resized: images.Pixels = nn.functional.interpolate(planes, (side, side), mode=interpolation, antialias=True).numpy()
    return resized[0].transpose(1, 2, 0)
