"""`RandomHorizontalFlip`."""

from typing import Any, final

import attrs
import numpy as np

from orchestra.dataset.vision._libraries import opencv
from orchestra.dataset.vision._transform import Image, Transform, generator
from orchestra.support import checks


def _probability(value: object) -> float:
    return checks.number("prob", value, 0, 1)


@final
@attrs.frozen
class RandomHorizontalFlip(Transform):
    """Swaps left and right with probability *prob*."""

    prob: float = attrs.field(default=0.5, converter=_probability)

    def __call__(self, image: Any, *, rng: np.random.Generator | None = None) -> Image:
        pixels = self._checked(image)
        return _mirrored(pixels) if generator(rng).random() < self.prob else pixels


def _mirrored(image: Image) -> Image:
    # NumPy would copy these a pixel at a time, some forty times more slowly.
    if image.shape[2:] == (3,) and image.dtype in (np.uint8, np.float32):
        return np.asarray(opencv().flip(image, 1))
    return image[:, ::-1].copy()
