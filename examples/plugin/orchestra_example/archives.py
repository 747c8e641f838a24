"""`ds.load("npz", path)` reads the arrays of a NumPy archive as columns."""

import numpy as np

import orchestra
import orchestra.dataset as ds


@orchestra.register_source("npz")
def npz(path, shuffle=None):
    with np.load(path) as archive:
        return ds.NumpySlicesDataset(dict(archive), shuffle=shuffle)
