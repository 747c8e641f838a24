"""A rectangle of an image."""

from typing import NamedTuple

from orchestra.dataset.vision._transform import Image


class Window(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    def of(self, image: Image) -> Image:
        """Return these pixels, as a view."""
        return image[self.top : self.top + self.height, self.left : self.left + self.width]
