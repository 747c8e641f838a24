"""EXIF orientation: how stored pixels must be turned to stand upright."""

import contextlib
import struct
from typing import NamedTuple

from orchestra.dataset.vision._libraries import opencv
from orchestra.dataset.vision._transform import Image, Size
from orchestra.dataset.vision._window import Window

EXIF_PREFIX = b"Exif\0\0"
_TAG = 0x0112
_BYTE_ORDERS = {b"II": "<", b"MM": ">"}
_INTEGER_TYPES = {3: "H", 4: "I"}


class Orientation(NamedTuple):
    """The steps from stored to upright, in the order they are taken."""

    transpose: bool = False
    reverse_rows: bool = False
    reverse_columns: bool = False

    def upright_size(self, stored: Size) -> Size:
        return (stored[1], stored[0]) if self.transpose else stored

    def upright(self, pixels: Image) -> Image:
        if self.transpose:
            pixels = opencv().transpose(pixels)
        if self.reverse_rows:
            pixels = opencv().flip(pixels, 0)
        if self.reverse_columns:
            pixels = opencv().flip(pixels, 1)
        return pixels

    def stored_window(self, window: Window, upright_size: Size) -> Window:
        """Return where a window of the upright image lies in the stored one."""
        top, left, height, width = window
        if self.reverse_rows:
            top = upright_size[0] - top - height
        if self.reverse_columns:
            left = upright_size[1] - left - width
        if self.transpose:
            return Window(left, top, width, height)
        return Window(top, left, height, width)


_BY_VALUE = {
    2: Orientation(reverse_columns=True),
    3: Orientation(reverse_rows=True, reverse_columns=True),
    4: Orientation(reverse_rows=True),
    5: Orientation(transpose=True),
    6: Orientation(transpose=True, reverse_columns=True),
    7: Orientation(transpose=True, reverse_rows=True, reverse_columns=True),
    8: Orientation(transpose=True, reverse_rows=True),
}


def orientation_in(exif: bytes) -> Orientation:
    """Return what an EXIF block says. Without a readable tag, the pixels are upright as stored."""
    # Pillow's parser warns of damage to any tag, and a thread cannot safely silence warnings.
    tiff = exif.removeprefix(EXIF_PREFIX)
    with contextlib.suppress(KeyError, struct.error):
        order = _BYTE_ORDERS[tiff[:2]]
        [directory] = struct.unpack_from(f"{order}I", tiff, 4)
        [count] = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == _TAG:
                [value] = struct.unpack_from(order + _INTEGER_TYPES[kind], tiff, entry + 8)
                return _BY_VALUE[value]
    return Orientation()
