"""Image files for the tests."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

# Top left, top right, bottom left, bottom right.
COLOURS = np.array([[[200, 30, 30], [30, 200, 30]], [[30, 30, 200], [220, 220, 40]]], np.uint8)


def quadrants(height=32, width=48):
    return COLOURS.repeat(height // 2, axis=0).repeat(width // 2, axis=1)


def corners(image):
    return image[[2, -3]][:, [2, -3]]


def noise(height=24, width=32, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def encoded(image, kind="PNG", *, mode=None, orientation=None, **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    if orientation:
        exif = Image.Exif()
        exif[0x0112] = orientation
        options["exif"] = exif.tobytes()
    file = io.BytesIO()
    image.convert(mode or image.mode).save(file, kind, **options)
    return file.getvalue()


def write(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data)
