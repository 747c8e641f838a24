"""`Decode`, alone and fused with a crop."""

from typing import Any, final

import attrs
import numpy as np

from orchestra.dataset.vision import _jpeg
from orchestra.dataset.vision._crops import CenterCrop, RandomResizedCrop
from orchestra.dataset.vision._picture import Picture
from orchestra.dataset.vision._pillow import decode_with_pillow
from orchestra.dataset.vision._transform import MAX_PIXELS, Image, Transform
from orchestra.dataset.vision._window import Window
from orchestra.support import checks


def _pixel_limit(value: object) -> int:
    return checks.whole("max_pixels", value, 1)


@final
@attrs.frozen
class Decode(Transform):
    """Turns the bytes of an image file into upright uint8 RGB, height x width x 3.

    The format is told from the content. Alpha is dropped and 16-bit samples are scaled. A file
    that is empty or cut short, or whose header claims more than *max_pixels*, is a ValueError.
    """

    max_pixels: int = attrs.field(default=MAX_PIXELS, converter=_pixel_limit, kw_only=True)

    def __repr__(self) -> str:
        limit = "" if self.max_pixels == MAX_PIXELS else f"max_pixels={self.max_pixels}"
        return f"Decode({limit})"

    def __call__(self, data: Any) -> Image:
        picture = _decoded(data, self.max_pixels)
        return picture.read(Window(0, 0, *picture.size))

    def fused_with(self, following: object) -> Transform | None:
        """Return one transform that gives exactly what this and *following* give, if any does."""
        if type(following) is CenterCrop:
            return _DecodeCenterCrop(self, following)
        if type(following) is RandomResizedCrop:
            return _DecodeRandomResizedCrop(self, following)
        return None


@attrs.frozen
class _DecodeCenterCrop(Transform):
    decode: Decode
    crop: CenterCrop

    def __repr__(self) -> str:
        return f"{self.decode!r} + {self.crop!r}"

    def __call__(self, data: Any) -> Image:
        picture = _decoded(data, self.decode.max_pixels)
        return self.crop._finished(picture.read(self.crop._window(*picture.size)))


@attrs.frozen
class _DecodeRandomResizedCrop(Transform):
    decode: Decode
    crop: RandomResizedCrop

    def __repr__(self) -> str:
        return f"{self.decode!r} + {self.crop!r}"

    def __call__(self, data: Any, *, rng: np.random.Generator | None = None) -> Image:
        picture = _decoded(data, self.decode.max_pixels)
        return self.crop._finished(picture.read(self.crop._window(*picture.size, rng)))


def _decoded(value: Any, max_pixels: int) -> Picture:
    data = _file_bytes(value)
    if not data:
        raise ValueError(
            'The image file is empty. Replace it, or drop such rows with on_error="skip".'
        )
    if data[:3] == _jpeg.SIGNATURE:
        return _jpeg.decode_jpeg(data, max_pixels)
    return decode_with_pillow(bytes(data), max_pixels)


def _file_bytes(value: Any) -> memoryview:
    if isinstance(value, bytes | bytearray):
        return memoryview(value)
    array = np.asarray(value)
    if array.ndim == 1 and array.dtype == np.uint8:
        return np.ascontiguousarray(array).data
    if array.ndim == 0 and isinstance(array.item(), bytes):
        # item() strips trailing zeros from a fixed-width string, and files may end in zeros.
        return memoryview(array.tobytes() if array.dtype.kind == "S" else array.item())
    remedy = "It seems to be decoded already." if array.ndim > 1 else "Check input_columns."
    raise TypeError(
        f"Decode needs the bytes of a file, as 1-d uint8, but got {array.dtype} of shape "
        f"{array.shape}. {remedy}"
    )
