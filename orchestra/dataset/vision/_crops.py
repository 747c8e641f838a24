"""The crops. Each chooses its window from the image's size alone, which lets `Decode` fuse it."""

import math
from typing import Any, final

import attrs
import numpy as np

from orchestra.dataset.vision._resize import resized
from orchestra.dataset.vision._transform import (
    Image,
    Size,
    Transform,
    antialias_flag,
    generator,
    height_and_width,
)
from orchestra.dataset.vision._window import Window
from orchestra.support import checks

_ATTEMPTS = 10


@final
@attrs.frozen
class CenterCrop(Transform):
    """Cuts out the middle: a pair (height, width), or a square. Zeros pad a smaller image."""

    size: Size = attrs.field(converter=height_and_width)

    def __call__(self, image: Any) -> Image:
        image = self._checked(image)
        height, width = image.shape[:2]
        return self._finished(self._window(height, width).of(image))

    def _window(self, height: int, width: int) -> Window:
        return _middle(self.size, within=(height, width))

    def _finished(self, pixels: Image) -> Image:
        if pixels.shape[:2] == self.size:
            return pixels.copy()  # a view would keep the whole image alive
        padded = np.zeros(self.size + pixels.shape[2:], pixels.dtype)
        _middle(pixels.shape[:2], within=self.size).of(padded)[...] = pixels
        return padded


def _interval(name: str, value: object, maximum: float = math.inf) -> tuple[float, float]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name} must be a pair (lowest, highest), but got {value!r}.")
    bounds = [float(checks.number(name, bound, 0, maximum)) for bound in value]
    if len(bounds) != 2 or not 0 < bounds[0] <= bounds[1] < math.inf:
        raise ValueError(
            f"{name} must be a pair (lowest, highest) of positive numbers, but got {value!r}."
        )
    return bounds[0], bounds[1]


def _scale(value: object) -> tuple[float, float]:
    return _interval("scale", value, maximum=1)


def _ratio(value: object) -> tuple[float, float]:
    return _interval("ratio", value)


@final
@attrs.frozen
class RandomResizedCrop(Transform):
    """Cuts out a random window and resizes it to *size*: a pair (height, width), or a square.

    The window's share of the area is uniform in *scale*, and its width over its height is
    log-uniform in *ratio*. If ten draws don't fit, it is the largest middle part within *ratio*.
    *antialias* is as for `Resize`.
    """

    size: Size = attrs.field(converter=height_and_width)
    scale: tuple[float, float] = attrs.field(default=(0.08, 1.0), converter=_scale)
    ratio: tuple[float, float] = attrs.field(default=(3 / 4, 4 / 3), converter=_ratio)
    antialias: bool = attrs.field(default=False, converter=antialias_flag, kw_only=True)

    def __call__(self, image: Any, *, rng: np.random.Generator | None = None) -> Image:
        image = self._checked(image)
        height, width = image.shape[:2]
        return self._finished(self._window(height, width, rng).of(image))

    def _window(self, height: int, width: int, rng: np.random.Generator | None) -> Window:
        rng = generator(rng)
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for _ in range(_ATTEMPTS):
            large, wide, down, across = rng.random(4).tolist()  # one call costs less than four
            area = height * width * (least + large * (most - least))
            ratio = narrowest * (widest / narrowest) ** wide
            rows, columns = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
                return Window(top, left, rows, columns)
        largest = max(round(width / narrowest), 1), max(round(height * widest), 1)
        return _middle(largest, within=(height, width))

    def _finished(self, pixels: Image) -> Image:
        return resized(pixels, self.size, antialias=self.antialias)


def _middle(size: Size, *, within: Size) -> Window:
    """Return the centred window of that size, cut to fit."""
    height, width = min(size[0], within[0]), min(size[1], within[1])
    return Window((within[0] - height) // 2, (within[1] - width) // 2, height, width)
