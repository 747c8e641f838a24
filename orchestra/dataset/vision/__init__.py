"""Image transforms for `map`. An image is an array of height x width x channels.

::

    from orchestra.dataset import ImageFolderDataset, vision

    steps = [vision.Decode(), vision.RandomResizedCrop(224), vision.RandomHorizontalFlip()]
    batches = ImageFolderDataset("photos").map(steps, num_parallel_workers=4).batch(64)
"""

from orchestra.dataset.vision._crops import CenterCrop, RandomResizedCrop
from orchestra.dataset.vision._decode import Decode
from orchestra.dataset.vision._flip import RandomHorizontalFlip
from orchestra.dataset.vision._model_input import HWC2CHW, Normalize
from orchestra.dataset.vision._resize import Resize

__all__ = [
    "HWC2CHW",
    "CenterCrop",
    "Decode",
    "Normalize",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
