"""Decoding one region of a JPEG, with the libjpeg-turbo that Pillow has loaded. The pixels are Pillow's.

libjpeg reports a fatal error through a handler that must not return, and Python cannot supply one. So only
files that cannot cause one come here. In a sequential file with a single scan, faults in the compressed data
are warnings (jdhuff.c), and all else is in the header, which `inspect` first tries on Pillow's guarded decoder.
"""

import ctypes
import struct
import threading
from ctypes import byref, c_int, c_long, c_size_t, c_uint, c_void_p
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, _imaging, features

Box = tuple[int, int, int, int]  # left, top, right, bottom

MAX_SIDE = 65500  # libjpeg's JPEG_MAX_DIMENSION
_START, _END, _SCAN = b"\xff\xd8", b"\xff\xd9", 0xFFDA
_SEQUENTIAL_FRAMES = (0xFFC0, 0xFFC1)
_TABLES_AND_NOTES = frozenset([0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)])
_MODES = {1: "L", 3: "RGB"}
# Chroma is interpolated from its neighbours, so columns this near to the edge of a region differ from Pillow's.
_MARGIN = 4
# sizeof(struct jpeg_decompress_struct) on 64-bit Linux, by the version of the interface.
_STATE_BYTES = {62: 632, 80: 656}


class Frame(NamedTuple):
    width: int
    height: int
    channels: int


class _Errors(ctypes.Structure):
    """struct jpeg_error_mgr."""

    _fields_ = (
        ("error_exit", c_void_p),
        ("emit_message", c_void_p),
        ("output_message", c_void_p),
        ("format_message", c_void_p),
        ("reset_error_mgr", c_void_p),
        ("msg_code", c_int),
        ("msg_parm", c_int * 20),
        ("trace_level", c_int),
        ("num_warnings", c_long),
        ("message_tables", c_void_p * 4),
    )


def _load() -> tuple[ctypes.PyDLL, int] | None:
    """The library and its interface version. PyDLL keeps the GIL, which would cost more to release than a row takes."""
    turbo = features.version_feature("libjpeg_turbo")
    interface = int((features.version_codec("jpg") or "0").replace(".", ""))
    # Releases before 3.0 have faults in skipping rows.
    if not turbo or int(turbo.split(".")[0]) < 3 or interface not in _STATE_BYTES or ctypes.sizeof(c_long) != 8:
        return None
    library = ctypes.PyDLL(_imaging.__file__)  # a symbol is also sought in the libraries that this one links
    return (library, interface) if hasattr(library, "jpeg_crop_scanline") else None


_LIBRARY = _load()
VERSION = features.version_feature("libjpeg_turbo") if _LIBRARY else None
_SAY_NOTHING = ctypes.CFUNCTYPE(None, c_void_p)(lambda state: None)
_SAY_NOTHING_ADDRESS = ctypes.cast(_SAY_NOTHING, c_void_p)
_ROW_NUMBERS = np.arange(MAX_SIDE, dtype=np.uintp)
_row_table = threading.local()


def inspect(encoded: bytes | memoryview) -> Frame | None:
    """The frame of a file that `decode_region` can take, or None for any other file."""
    if _LIBRARY is None or bytes(encoded[:2]) != _START:
        return None
    at, frame_at = 2, None
    try:
        while True:
            marker, length = struct.unpack_from(">HH", encoded, at)
            if marker == _SCAN:
                break
            if marker in _SEQUENTIAL_FRAMES and frame_at is None:
                frame_at = at
            elif marker not in _TABLES_AND_NOTES or length < 2:
                return None
            at += 2 + length
        if frame_at is None:
            return None
        bits, height, width, channels = struct.unpack_from(">BHHB", encoded, frame_at + 4)
        (channels_in_scan,) = struct.unpack_from("B", encoded, at + 4)
    except struct.error:
        return None
    if bits != 8 or channels not in _MODES or channels_in_scan != channels or at + 2 + length > len(encoded):
        return None
    if not (0 < width <= MAX_SIDE and 0 < height <= MAX_SIDE):
        return None
    one_pixel = b"".join([encoded[: frame_at + 5], b"\0\1\0\1", encoded[frame_at + 9 : at + 2 + length], _END])
    try:
        Image.frombytes(_MODES[channels], (1, 1), one_pixel, "jpeg", _MODES[channels], "")
    except (OSError, ValueError):
        return None
    return Frame(width, height, channels)


def decode_region(encoded: bytes | memoryview, frame: Frame, box: Box) -> NDArray[np.uint8] | None:
    """The pixels in `box`, or None if the data is faulty. `frame` must be what `inspect` gave for this file.

    Nothing below the box is read. Above it and beside it, only the Huffman code is.
    """
    assert _LIBRARY is not None
    library, interface = _LIBRARY
    left, top, right, bottom = box
    if not (0 <= left < right <= frame.width and 0 <= top < bottom <= frame.height):
        raise ValueError(f"{box} is not within {frame.width}x{frame.height}")
    source = np.frombuffer(encoded, np.uint8)
    errors, state = _Errors(), (c_void_p * (_STATE_BYTES[interface] // 8))()
    library.jpeg_std_error(byref(errors))
    errors.output_message = _SAY_NOTHING_ADDRESS
    state[0] = ctypes.addressof(errors)
    library.jpeg_CreateDecompress(state, interface, c_size_t(ctypes.sizeof(state)))
    try:
        library.jpeg_mem_src(state, c_void_p(source.ctypes.data), c_size_t(len(source)))
        library.jpeg_read_header(state, True)
        library.jpeg_start_decompress(state)
        start = c_uint(max(0, left - _MARGIN))
        width = c_uint(min(frame.width, right + _MARGIN) - start.value)
        library.jpeg_crop_scanline(state, byref(start), byref(width))  # moves `start` left to a block's edge
        library.jpeg_skip_scanlines(state, top)
        rows = np.empty((bottom - top, width.value, frame.channels), np.uint8)
        read = sum(map(library.jpeg_read_scanlines, repeat(byref(state)), _pointers_to(rows), repeat(1)))
    finally:
        library.jpeg_destroy_decompress(state)
    return None if errors.num_warnings or read != len(rows) else rows[:, left - start.value : right - start.value]


def _pointers_to(rows: NDArray[np.uint8]) -> list[object]:
    """For each row, a pointer to its address. They are kept, since making one costs as much as the call it is for."""
    if len(getattr(_row_table, "pointers", ())) < len(rows):
        table = (c_size_t * (2 * len(rows)))()
        _row_table.addresses = np.ctypeslib.as_array(table)
        _row_table.pointers = [byref(table, at) for at in range(0, ctypes.sizeof(table), ctypes.sizeof(c_size_t))]
    addresses = _row_table.addresses[: len(rows)]
    np.multiply(_ROW_NUMBERS[: len(rows)], rows.strides[0], out=addresses)
    addresses += rows.ctypes.data
    pointers: list[object] = _row_table.pointers[: len(rows)]
    return pointers
