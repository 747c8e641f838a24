"""A decoded file, before its pixels are converted and turned."""

from collections.abc import Callable

import attrs

from orchestra.dataset.vision._orientation import Orientation
from orchestra.dataset.vision._transform import Image, Size
from orchestra.dataset.vision._window import Window


@attrs.frozen
class Picture:
    """Converts and turns only the pixels that are asked for."""

    stored_size: Size
    stored_rgb: Callable[[Window], Image]
    orientation: Orientation

    @property
    def size(self) -> Size:
        return self.orientation.upright_size(self.stored_size)

    def read(self, window: Window) -> Image:
        """Return a window of the upright image, in RGB. It may be a view."""
        stored = self.orientation.stored_window(window, self.size)
        return self.orientation.upright(self.stored_rgb(stored))


def check_pixels(height: int, width: int, max_pixels: int) -> None:
    if height * width > max_pixels:
        raise ValueError(
            f"The image is {width} x {height} pixels, above the limit of {max_pixels:,}. "
            f"If that is its real size, use Decode(max_pixels={height * width})."
        )


def damaged(kind: str, cause: Exception) -> ValueError:
    return ValueError(
        f"The {kind} image is cut short or damaged ({cause}). "
        'Replace the file, or drop such rows with on_error="skip".'
    )
