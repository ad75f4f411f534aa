"""From stored bytes to pixels: decoding, and the resizing that comes before the device's share."""

import io

import numpy as np
import PIL
from numpy.typing import NDArray
from PIL import ExifTags, Image

from largebatch.data import jpeg
from largebatch.spec import CAFFE_CANVAS, Transform

DECODER = f"pillow {PIL.__version__}" + (f", regions by libjpeg-turbo {jpeg.VERSION}" if jpeg.VERSION else "")
MAX_PIXELS = 80_000_000
EVALUATION_CROP = 224 / 256
STRIP_ASPECT = 16
MIRROR = Image.Transpose.FLIP_LEFT_RIGHT
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")

_UNDO_ORIENTATION = {
    2: MIRROR,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}

Pixels = NDArray[np.uint8]  # height, width, channels


def decode(encoded: bytes | memoryview) -> Image.Image:
    """An 8-bit grey or RGB image. The format comes from the content; alpha and EXIF rotation are ignored."""
    image: Image.Image = Image.open(io.BytesIO(encoded), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width}x{image.height} is over the limit of {MAX_PIXELS:,} pixels")
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("32-bit values have no defined range; save the image with 8 or 16 bits")
    if (
        image.format == "TIFF"
        and (undo := _UNDO_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None
    ):
        image = image.transpose(undo)  # Pillow rotates this format, and no other, as it loads it
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    image.load()
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return image if image.mode == mode else image.convert(mode)


def canvas_side(transform: Transform) -> int:
    return CAFFE_CANVAS if transform.augmentation == "fixed-crop" else transform.image_size


def caffe_canvas(image: Image.Image, resampling: Image.Resampling = Image.Resampling.BILINEAR) -> Image.Image:
    return image.resize((CAFFE_CANVAS, CAFFE_CANVAS), resampling)


def to_canvas(image: Image.Image, transform: Transform, shorter_edge: int | None = None) -> Image.Image:
    """The square that the device then crops, flips and normalises, for all but the random resized crop.

    `shorter_edge` replaces the size to which the transform would resize before it crops the centre.
    """
    side, resampling = transform.image_size, Image.Resampling[transform.interpolation.upper()]
    if transform.canvas == "centre":
        return _centre_crop(image, CAFFE_CANVAS, CAFFE_CANVAS, resampling)
    if transform.augmentation == "fixed-crop":
        return caffe_canvas(image, resampling)
    usual = round(side / EVALUATION_CROP) if transform.augmentation == "resized-crop" else side
    return _centre_crop(image, shorter_edge or usual, side, resampling)


def _centre_crop(image: Image.Image, shorter: int, side: int, resampling: Image.Resampling) -> Image.Image:
    """torchvision's Resize and CenterCrop. A long strip could fill the memory, so only its centre is resized."""
    width, height = (shorter * edge // min(image.size) for edge in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    if max(width, height) <= STRIP_ASPECT * shorter:
        return image.resize((width, height), resampling).crop((left, top, left + side, top + side))
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + side) * image.width / width,
        (top + side) * image.height / height,
    )
    return image.resize((side, side), resampling, box)


def to_pixels(image: Image.Image) -> Pixels:
    return np.asarray(image).reshape(image.height, image.width, -1)
