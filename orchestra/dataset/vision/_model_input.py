"""The last steps before a model: the range of values and the order of axes."""

import math
from typing import Any, final

import attrs
import numpy as np

from orchestra.dataset.vision._transform import Image, Transform
from orchestra.support import checks


def _per_channel(name: str, value: object) -> tuple[float, ...]:
    given = value.tolist() if isinstance(value, np.ndarray) else value
    items = given if isinstance(given, list | tuple) else [given]
    numbers = tuple(float(checks.number(name, item, -math.inf)) for item in items)
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(f"{name} must be a finite number for each channel, but got {value!r}.")
    return numbers


def _means(value: object) -> tuple[float, ...]:
    return _per_channel("mean", value)


def _deviations(value: object) -> tuple[float, ...]:
    deviations = _per_channel("std", value)
    if min(deviations) <= 0:
        raise ValueError(f"std must be positive, but got {value!r}.")
    return deviations


@final
@attrs.frozen
class Normalize(Transform):
    """Gives `(image - mean) / std` as float32, with the channels still last.

    Each is a number for each channel, or one for all, in the image's own units: for a decoded
    image, a mean that torchvision gives as 0.485 is `0.485 * 255`.
    """

    mean: tuple[float, ...] = attrs.field(converter=_means)
    std: tuple[float, ...] = attrs.field(converter=_deviations)

    @std.validator
    def _check_lengths(self, _: object, std: tuple[float, ...]) -> None:
        if len({len(self.mean), len(std)} - {1}) > 1:
            raise ValueError(
                f"mean has {len(self.mean)} values and std has {len(std)}. "
                "Give one for each channel, or one for all."
            )

    def __call__(self, image: Any) -> Image:
        pixels = self._checked(image)
        height, width, channels = np.atleast_3d(pixels).shape
        if (given := max(len(self.mean), len(self.std))) not in (1, channels):
            raise ValueError(
                f"Normalize has values for {given} channels, but the image has {channels}: its "
                f"shape is {pixels.shape}. Give one for each channel, or one for all."
            )
        # Broadcasting over whole rows is several times faster than over three values at a time.
        rows = pixels.astype(np.float32, order="C").reshape(height, width * channels)
        rows -= _across(self.mean, width * channels)
        rows /= _across(self.std, width * channels)
        return rows.reshape(pixels.shape)


def _across(values: tuple[float, ...], length: int) -> Image:
    return np.tile(np.array(values, np.float32), length // len(values))


@final
@attrs.frozen
class HWC2CHW(Transform):
    """Moves the channels first, as torch's convolutions expect. A 2-d image becomes 1 x H x W."""

    def __call__(self, image: Any) -> Image:
        return np.atleast_3d(self._checked(image)).transpose(2, 0, 1).copy()
