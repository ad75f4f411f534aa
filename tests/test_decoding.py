"""Decoding and resizing against Pillow."""

import io

import numpy as np
import PIL
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from largebatch.data import crops, images, jpeg

needs_regions = pytest.mark.skipif(jpeg.VERSION is None, reason="this Pillow has no libjpeg-turbo 3")
# The most that a pixel may differ from Pillow's, in levels of 255, and the most on average over an image.
TOLERANCE = {"bilinear": (2, 0.1), "bicubic": (3, 0.1)}
DRAWS = np.random.default_rng(0).random((3, crops.DRAWS))


def noise(width, height, mode="RGB"):
    pixels = np.random.default_rng([width, height]).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels).convert(mode)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def assert_crops_are_pillows(encoded):
    whole = images.decode(encoded)
    for crop, draws in zip(crops.of_files([encoded] * len(DRAWS), DRAWS), DRAWS, strict=True):
        assert np.array_equal(crop, crops.of_image(whole, draws))


def assert_resize_is_near_pillows(image, side, interpolation):
    ours = crops.resize(images.to_pixels(image), side, interpolation)
    resampling = Image.Resampling[interpolation.upper()]
    if int(PIL.__version__.split(".")[0]) < 13 and image.height - side > max(0, 2 * (image.width - side)):
        image = image.resize((image.width, side), resampling)  # older releases always begin with the width
    theirs = images.to_pixels(image.resize((side, side), resampling))
    difference = np.abs(ours.astype(int) - theirs)
    most, average = TOLERANCE[interpolation]
    assert ours.shape == theirs.shape and difference.max() <= most and difference.mean() <= average


@st.composite
def spans(draw):
    length = draw(st.integers(1, 70))
    start = draw(st.integers(0, length - 1))
    return length, start, draw(st.integers(start + 1, length))


@needs_regions
@settings(max_examples=200)
@given(spans(), spans(), st.sampled_from(["L", "RGB"]), st.integers(0, 2), st.integers(0, 3))
def test_a_region_is_exactly_pillows_crop(across, down, mode, subsampling, restart):
    (width, left, right), (height, top, bottom) = across, down
    encoded = encode(noise(width, height, mode), subsampling=subsampling, restart_marker_blocks=restart)
    region = jpeg.decode_region(encoded, jpeg.inspect(encoded), (left, top, right, bottom))
    assert np.array_equal(region, images.to_pixels(images.decode(encoded))[top:bottom, left:right])


@pytest.mark.parametrize(
    ("mode", "options"),
    [("RGB", {"progressive": True}), ("CMYK", {}), ("RGBA", {"format": "PNG"}), ("P", {"format": "GIF"})],
)
def test_unusual_files_are_left_to_pillow(mode, options):
    encoded = encode(noise(50, 40, mode), **options)
    assert jpeg.inspect(encoded) is None
    assert_crops_are_pillows(encoded)


def test_pillow_alone_gives_the_same_crops(monkeypatch):
    files = [encode(noise(90, 70))] * len(DRAWS)
    expected = crops.of_files(files, DRAWS)
    monkeypatch.setattr(jpeg, "_LIBRARY", None)
    assert all(map(np.array_equal, crops.of_files(files, DRAWS), expected))


def test_exif_rotation_is_ignored():
    exif, image = Image.Exif(), noise(60, 30)
    exif[0x0112] = 6
    assert images.decode(encode(image, exif=exif)).tobytes() == images.decode(encode(image)).tobytes()
    assert_crops_are_pillows(encode(image, exif=exif))


def test_16_bit_values_are_scaled():
    encoded = encode(Image.fromarray(np.array([[0, 0x4040, 0xFFFF]], np.uint16)), "PNG")
    assert np.asarray(images.decode(encoded)).tolist() == [[0, 0x40, 0xFF]]


@needs_regions
@pytest.mark.parametrize("options", [{}, {"subsampling": 0, "optimize": True, "restart_marker_blocks": 2}])
def test_damage_anywhere_never_ends_the_process_or_prints(options, capfd):
    whole, generator = encode(noise(40, 36), **options), np.random.default_rng(0)
    changed = (
        whole[:at] + bytes([value]) + whole[at + 1 :]
        for at in range(len(whole))
        for value in (0xFF, generator.integers(256))
    )
    outcomes = set()
    for damaged in [*changed, *(whole[:at] for at in range(len(whole)))]:
        if (frame := jpeg.inspect(damaged)) is None:
            outcomes.add("header")
        else:
            outcomes.add("data" if jpeg.decode_region(damaged, frame, (0, 0, *frame[:2])) is None else "decoded")
    assert outcomes == {"header", "data", "decoded"}
    assert capfd.readouterr().err == ""


def test_a_truncated_file_and_one_over_the_limit_are_refused(monkeypatch):
    encoded = encode(noise(200, 200))
    with pytest.raises(OSError, match="truncated"):
        crops.of_files([encoded[:1000]], DRAWS[:1])
    monkeypatch.setattr(images, "MAX_PIXELS", 200 * 200 - 1)
    with pytest.raises(ValueError, match="over the limit"):
        crops.of_files([encoded], DRAWS[:1])


@pytest.mark.parametrize("interpolation", TOLERANCE)
@given(st.integers(1, 700), st.floats(0.75, 1.33), st.sampled_from(["L", "RGB"]), st.sampled_from([32, 224]))
def test_resizing_noise_is_within_the_tolerance(interpolation, width, aspect, mode, side):
    assert_resize_is_near_pillows(noise(width, round(width * aspect), mode), side, interpolation)


def test_imagenet_crops_are_within_the_tolerance(real_data):
    files = sorted((real_data / "imagenet-sample").rglob("*.JPEG"))
    draws = np.random.default_rng(0).random((len(files), crops.DRAWS))
    assert len(files) == 200
    for path, row, crop in zip(files, draws, crops.of_files([path.read_bytes() for path in files], draws), strict=True):
        whole = images.decode(path.read_bytes())
        expected = whole.crop(crops.choose_box(*whole.size, row))
        assert np.array_equal(crop, images.to_pixels(expected)), path
        for interpolation in TOLERANCE:
            assert_resize_is_near_pillows(expected, 224, interpolation)


@pytest.mark.filterwarnings("ignore:Palette images with Transparency")
def test_every_kind_of_file_decodes_as_in_pillow(real_data):
    paths = sorted(path for path in (real_data / "conformance").rglob("*") if path.suffix in (".jpg", ".png"))
    refused = []
    for path in paths:
        encoded = path.read_bytes()
        try:
            image = Image.open(path)
            image.load()
        except OSError:
            refused.append(path.name)
            for decode in (images.decode, lambda file: crops.of_files([file], DRAWS[:1])):
                with pytest.raises(OSError):
                    decode(encoded)
            continue
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) // 256).astype(np.uint8))
        assert images.decode(encoded).convert("RGB").tobytes() == image.convert("RGB").tobytes(), path
        assert_crops_are_pillows(encoded)
    assert (len(paths), refused) == (198, ["testorig12.jpg"])
