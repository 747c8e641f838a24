"""Bilinear resizing, with or without antialiasing."""

from typing import Any, final

import attrs
import numpy as np

from orchestra.dataset.vision._libraries import opencv, pillow
from orchestra.dataset.vision._transform import (
    MAX_PIXELS,
    Image,
    Size,
    Transform,
    antialias_flag,
    height_and_width,
    side,
)

_DTYPES = (np.uint8, np.uint16, np.float32, np.float64)


def _side_or_pair(value: object) -> int | Size:
    return height_and_width(value) if isinstance(value, list | tuple) else side(value)


@final
@attrs.frozen
class Resize(Transform):
    """Resizes to *size*: a pair (height, width), or an int for the shorter side.

    With `antialias=True` every pixel counts in a reduction, as in Pillow and torchvision.
    Without, it is OpenCV's linear interpolation, which is several times faster.
    """

    size: int | Size = attrs.field(converter=_side_or_pair)
    antialias: bool = attrs.field(default=False, converter=antialias_flag, kw_only=True)

    def __call__(self, image: Any) -> Image:
        image = self._checked(image)
        return resized(image, self._target(*image.shape[:2]), antialias=self.antialias)

    def _target(self, height: int, width: int) -> Size:
        if not isinstance(self.size, int):
            return self.size
        shorter = min(height, width)
        target = height * self.size // shorter, width * self.size // shorter
        if target[0] * target[1] > max(MAX_PIXELS, height * width):
            raise ValueError(
                f"Resize({self.size}) would make this {width} x {height} image {target[1]} x "
                f"{target[0]}, above the limit of {MAX_PIXELS:,} pixels. Give size as a pair."
            )
        return target


def resized(image: Image, size: Size, *, antialias: bool) -> Image:
    """Return a new array with the same dtype and channels."""
    if image.dtype not in _DTYPES:
        raise TypeError(
            f"An image of {image.dtype} cannot be resized. "
            "Convert it to uint8, uint16, float32 or float64."
        )
    result: Image = _antialiased(image, size) if antialias else opencv().resize(image, size[::-1])
    return result.reshape(size + image.shape[2:])  # OpenCV drops the axis of a lone channel


def _antialiased(image: Image, size: Size) -> Image:
    if image.dtype == np.uint8 and image.shape[2:] in ((), (3,)):
        return _resized_by_pillow(image, size)
    if image.ndim == 3:
        # Pillow has no mode for most of these, and would take a fourth channel for alpha.
        return np.dstack([_antialiased(plane, size) for plane in image.transpose(2, 0, 1)])
    result = _resized_by_pillow(image.astype(np.float32), size)
    return (result if image.dtype.kind == "f" else result.round()).astype(image.dtype)


def _resized_by_pillow(image: Image, size: Size) -> Image:
    return np.array(pillow().fromarray(image).resize(size[::-1], pillow().Resampling.BILINEAR))
