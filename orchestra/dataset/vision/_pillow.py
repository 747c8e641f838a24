"""Decodes every other format with Pillow."""

import contextlib
import functools
import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from orchestra.dataset.vision._libraries import pillow
from orchestra.dataset.vision._orientation import orientation_in
from orchestra.dataset.vision._picture import Picture, check_pixels, damaged
from orchestra.dataset.vision._transform import Image
from orchestra.dataset.vision._window import Window

# Raster formats only: given EPS, Pillow would run Ghostscript on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
_LARGEST_CROP = 2**26  # Pillow takes a crop not much larger for a decompression bomb


def decode_with_pillow(data: bytes, max_pixels: int) -> Picture:
    kind = _format_of(data)
    if kind == "PNG" and len(data) >= 24:
        # Merely opening an animated PNG can allocate a frame.
        width, height = struct.unpack_from(">II", data, 16)
        check_pixels(height, width, max_pixels)
    with _reporting_damage(kind):
        # Not Image.open, which would put its own, process-wide limit before ours.
        opener, _ = pillow().OPEN[kind]
        image = opener(io.BytesIO(data), "")
    check_pixels(image.height, image.width, max_pixels)
    if image.mode == "F" or (image.mode == "I" and kind == "TIFF"):
        raise ValueError(
            f"The {kind} image has float, signed or 32-bit samples, which have no fixed range to "
            "scale to 8 bits. Map a function of your own in place of Decode()."
        )
    with _reporting_damage(kind):
        image.load()  # this turns a TIFF upright, and finds EXIF that follows a PNG's pixels
    image.info.pop("transparency", None)  # or convert() warns that it drops it
    exif = image.info.get("exif")
    orientation = orientation_in(exif if isinstance(exif, bytes) else b"")
    return Picture((image.height, image.width), functools.partial(_window, image), orientation)


def _format_of(data: bytes) -> str:
    start, registered = data[:16], pillow().OPEN
    for kind in _FORMATS:
        # A format that this build of Pillow lacks answers with a message.
        if kind in registered and registered[kind][1](start) is True:
            return kind
    raise ValueError(
        f"The file is not an image that Decode reads: it starts with {start!r}. Convert it to "
        f'one of {", ".join(_FORMATS)}, or drop such rows with on_error="skip".'
    )


@contextlib.contextmanager
def _reporting_damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, pillow().DecompressionBombError):
        raise
    except Exception as error:  # each of Pillow's formats fails with types of its own
        raise damaged(kind, error) from error


def _window(image: Any, window: Window) -> Image:
    top, left, height, width = window
    if height * width < min(image.height * image.width, _LARGEST_CROP):
        return _rgb(image.crop((left, top, left + width, top + height)))
    return window.of(_rgb(image))


def _rgb(image: Any) -> Image:
    if image.mode.startswith("I"):
        # convert() would clip 16-bit grey. For 16-bit colour it keeps the high byte, as here.
        image = pillow().fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))
