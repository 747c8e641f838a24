"""What the transforms share: their base class, and the checks of their arguments and inputs."""

from typing import Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from orchestra.dataset.vision import _libraries
from orchestra.support import checks

Image: TypeAlias = NDArray[Any]
Size: TypeAlias = tuple[int, int]  # height, width

MAX_PIXELS = 2**28  # the largest phone cameras make 200 million


class Transform:
    """A pure function of one image, which releases the GIL and so runs in threads."""

    __slots__ = ()
    is_builtin: ClassVar[bool] = True

    def __attrs_post_init__(self) -> None:
        # Met on the first row instead, a missing library would pass for a bad image.
        _libraries.opencv()
        _libraries.pillow()
        _libraries.simplejpeg()

    def _checked(self, value: Any) -> Image:
        """Return *value* as an array, if it is a decoded image with its channels last."""
        image = np.asarray(value)
        if image.ndim == 1:
            remedy = "Put Decode() before it."
        elif image.ndim == 4:
            remedy = "Map it before batch()."
        elif image.ndim == 3 and image.shape[0] in (1, 3) and image.shape[2] > 4:
            remedy = "Its channels seem to come first: put HWC2CHW() last."
        elif image.ndim not in (2, 3) or not image.size or image.dtype.kind not in "buif":
            remedy = "Check input_columns."
        else:
            return image
        raise ValueError(
            f"{type(self).__name__} needs an image of height x width x channels, but got "
            f"{image.dtype} of shape {image.shape}. {remedy}"
        )


def antialias_flag(value: object) -> bool:
    return checks.flag("antialias", value)


def side(value: object) -> int:
    return checks.whole("size", value, 1, 2**16)


def height_and_width(value: object) -> Size:
    """Return a pair as it is, and an int as a square."""
    if not isinstance(value, list | tuple):
        return side(value), side(value)
    if len(value) != 2:
        raise ValueError(f"size must be an int or a pair (height, width), but got {value!r}.")
    return side(value[0]), side(value[1])


def generator(rng: np.random.Generator | None) -> np.random.Generator:
    return np.random.default_rng() if rng is None else rng
