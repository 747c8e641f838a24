"""Decodes JPEG files with simplejpeg."""

import re
from collections.abc import Callable
from typing import Any

import attrs

from orchestra.dataset.vision._libraries import simplejpeg
from orchestra.dataset.vision._orientation import EXIF_PREFIX, orientation_in
from orchestra.dataset.vision._picture import Picture, check_pixels, damaged
from orchestra.dataset.vision._pillow import decode_with_pillow

SIGNATURE = b"\xff\xd8\xff"
_MARKER = re.compile(rb"\xff[^\x00\xff]")
_APP1, _START_OF_SCAN = 0xE1, 0xDA
# libjpeg's warnings that mean it would make up pixels. Pillow ignores most of them.
_LOST_PIXELS = re.compile("[Pp]remature end|bad (Huffman|arithmetic) code|instead of RST")


def decode_jpeg(data: memoryview, max_pixels: int) -> Picture:
    start, end = _exif_segment(data)
    orientation = orientation_in(bytes(data[start + 4 : end]))
    if header := _unless_unusual(simplejpeg().decode_jpeg_header, data):
        height, width, _, _ = header
        check_pixels(height, width, max_pixels)
        if (pixels := _unless_unusual(simplejpeg().decode_jpeg, data)) is not None:
            return Picture((height, width), lambda window: window.of(pixels), orientation)
    without_exif = b"".join((data[:start], data[end:]))  # Pillow would warn of damage to it
    return attrs.evolve(decode_with_pillow(without_exif, max_pixels), orientation=orientation)


def _unless_unusual(read: Callable[[memoryview], Any], data: memoryview) -> Any:
    """Return None where simplejpeg refuses a mere oddity, like stray bytes or rare subsampling."""
    try:
        return read(data)
    except (ValueError, KeyError) as error:
        if _LOST_PIXELS.search(str(error)):
            raise damaged("JPEG", error) from error
        return None


def _exif_segment(data: memoryview) -> tuple[int, int]:
    """Return where the EXIF segment starts and ends, or an empty range."""
    end = 2
    while (marker := _MARKER.search(data, end)) and marker[0][1] != _START_OF_SCAN:
        start = marker.start()
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        if marker[0][1] == _APP1 and data[start + 4 : start + 10] == EXIF_PREFIX:
            return start, end
    return 0, 0
