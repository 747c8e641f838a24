"""One folder with images as people really have them."""

import numpy as np

from orchestra.dataset import ImageFolderDataset
from tests.vision.pictures import COLOURS, corners, encoded, quadrants, write


def test_every_mode_and_a_misnamed_png_come_as_one_batch_of_rgb_in_the_right_colours():
    rgb, grey, greys = quadrants(), quadrants()[..., 0].copy(), COLOURS[..., [0, 0, 0]]
    images = {
        "16-bit.png": (encoded(grey.astype(np.uint16) * 257), greys),
        "cmyk.jpg": (encoded(rgb, "JPEG", mode="CMYK"), COLOURS),
        "grey.jpg": (encoded(grey, "JPEG"), greys),
        "palette.gif": (encoded(rgb, "GIF"), COLOURS),
        "png.JPG": (encoded(rgb, "PNG"), COLOURS),
        "rgb.jpg": (encoded(rgb, "JPEG"), COLOURS),
        "rgba.png": (encoded(rgb, mode="RGBA"), COLOURS),
    }
    write({f"photos/all/{name}": data for name, (data, _) in images.items()})

    [(batch, _)] = ImageFolderDataset("photos", decode=True, shuffle=False).batch(7)

    assert (batch.shape, batch.dtype) == ((7, 32, 48, 3), np.uint8)
    found = [corners(image).astype(int) for image in batch]
    np.testing.assert_allclose(found, [colours for _, colours in images.values()], atol=5)
