"""From stored bytes to pixels: decoding, and the resizing that comes before the device's share."""

import io
import math

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import Image

from largebatch.spec import CAFFE_CANVAS, Transform

DECODER = f"pillow {PIL.__version__}"
MAX_PIXELS = 80_000_000
CROP_TRIES = 10
CROP_DRAWS = 2 * CROP_TRIES + 2
EVALUATION_CROP = 224 / 256
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")

Pixels = NDArray[np.uint8]  # height, width, channels


def decode(encoded: bytes | memoryview) -> Image.Image:
    """An 8-bit grey or RGB image. The format comes from the content; alpha and EXIF rotation are ignored."""
    image: Image.Image = Image.open(io.BytesIO(encoded), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("32-bit values have no defined range; save the image with 8 or 16 bits")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    image.load()
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def resized_crop_box(width: int, height: int, draws: NDArray[np.float64]) -> tuple[int, int, int, int]:
    """Szegedy's crop, as in torchvision: 8-100% of the area at an aspect of 3/4 to 4/3, in ten tries."""
    for area_draw, aspect_draw in draws[2:].reshape(CROP_TRIES, 2).tolist():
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


def canvas_side(transform: Transform) -> int:
    return CAFFE_CANVAS if transform.augmentation == "fixed-crop" else transform.image_size


def caffe_canvas(image: Image.Image, resampling: Image.Resampling = Image.Resampling.BILINEAR) -> Image.Image:
    return image.resize((CAFFE_CANVAS, CAFFE_CANVAS), resampling)


def to_canvas(image: Image.Image, transform: Transform, draws: NDArray[np.float64] | None) -> Image.Image:
    """The square that the device then crops, flips and normalises. No `draws` means evaluation."""
    side, resampling = transform.image_size, Image.Resampling[transform.interpolation.upper()]
    if transform.augmentation == "fixed-crop":
        return caffe_canvas(image, resampling)
    if transform.augmentation != "resized-crop":
        return _centre_crop(image, side, side, resampling)
    if draws is None:
        return _centre_crop(image, round(side / EVALUATION_CROP), side, resampling)
    return image.crop(resized_crop_box(*image.size, draws)).resize((side, side), resampling)


def _centre_crop(image: Image.Image, shorter: int, side: int, resampling: Image.Resampling) -> Image.Image:
    """Resize the shorter edge and crop the centre, computing only the pixels that are kept."""
    width, height = (shorter * edge // min(image.size) for edge in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + side) * image.width / width,
        (top + side) * image.height / height,
    )
    return image.resize((side, side), resampling, box)


def to_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)
