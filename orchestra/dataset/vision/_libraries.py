"""The image libraries, each imported when it is first used."""

import functools
import os
from typing import Any

from orchestra.support import require


@functools.cache
def opencv() -> Any:
    cv2 = _imported("cv2")
    # We work on many images at once. OpenCV's pool would compete for the same cores to split
    # each one, and does not survive a fork.
    if "OPENCV_FOR_THREADS_NUM" not in os.environ:
        cv2.setNumThreads(0)
    return cv2


@functools.cache
def pillow() -> Any:
    """Return `PIL.Image`, with its formats registered."""
    module = _imported("PIL.Image")
    module.init()
    return module


@functools.cache
def simplejpeg() -> Any:
    return _imported("simplejpeg")


def _imported(module: str) -> Any:
    return require(module, extra="vision", needed_by="orchestra.dataset.vision")
