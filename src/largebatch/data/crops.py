"""The random resized crop: choosing the box, decoding only that, and resizing it with antialiasing."""

import math
from collections.abc import Sequence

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


def of_files(files: Sequence[bytes | memoryview], draws: NDArray[np.float64]) -> list[images.Pixels]:
    """For each file and row of `draws`, the same pixels as `of_image(images.decode(file), row)`."""
    frames, crops = [jpeg.inspect(file) for file in files], []
    for file, frame, row in zip(files, frames, draws, strict=True):
        region = None
        if frame and frame.width * frame.height <= images.MAX_PIXELS:
            region = jpeg.decode_region(file, frame, choose_box(frame.width, frame.height, row))
        crops.append(of_image(images.decode(file), row) if region is None else region)
    return crops


def resize(pixels: images.Pixels, side: int, interpolation: str) -> images.Pixels:
    """Pillow's filters in torch's SIMD kernels, which hold the weights in 16 bits."""
    # The kernels need channels-last strides without gaps, and torch wants an array that it may write to.
    dense = pixels if pixels.flags.c_contiguous and pixels.flags.writeable else pixels.copy()
    planes = torch.from_numpy(dense.reshape(1, *dense.shape).transpose(0, 3, 1, 2))
    # The order of the two passes shows where bicubic overshoots and is clipped. This is Pillow 13's choice.
    height, width = pixels.shape[:2]
    if height - side > max(0, 2 * (width - side)):
        planes = nn.functional.interpolate(planes, (side, width), mode=interpolation, antialias=True)
    resized = nn.functional.interpolate(planes, (side, side), mode=interpolation, antialias=True)
    canvas: images.Pixels = resized.numpy()[0].transpose(1, 2, 0)
    return canvas
