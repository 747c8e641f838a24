"""`Accuracy`."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from orchestra.core import ExportableState
from orchestra.support.checks import whole

_IGNORED_LABEL = -100


class Accuracy(ExportableState):
    """The share of rows whose label is among the k highest scores, for each k in *topk*.

    It is called *name* ("acc" by default), with `_top<k>` added unless k is 1 alone. Its counts
    are checkpointed, so a resume inside an epoch reports the same values.
    """

    def __init__(self, topk: int | Iterable[int] = (1,), name: str | None = None) -> None:
        given = topk if isinstance(topk, Iterable) else [topk]
        self.topk = tuple(whole("Each k in topk", k, 1) for k in given)
        if not self.topk or len(set(self.topk)) < len(self.topk):
            raise ValueError(f"topk needs one or more different ints, but got {topk!r}.")
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string or None, but got {name!r}.")
        self._name = name or "acc"
        self.reset()

    def name(self) -> str | list[str]:
        """Return the name, or with several k a list that parallels that of `accumulate`."""
        if self.topk == (1,):
            return self._name
        names = [f"{self._name}_top{k}" for k in self.topk]
        return names if len(names) > 1 else names[0]

    def reset(self) -> None:
        """Forget the rows that were counted."""
        self.correct = [0] * len(self.topk)
        self.total = 0

    def update(self, outputs: ArrayLike, labels: ArrayLike) -> None:
        """Count a batch of scores, whose last axis is the classes.

        *labels* are class indices, with or without a last axis of 1, or one-hot. Labels of -100
        are left out. Of equal scores the lower class wins, as with `argmax`.
        """
        scores, targets = np.asarray(outputs), np.asarray(labels)
        _check_scores(scores, targets, max(self.topk))
        ranks = _ranks(scores, _class_indices(targets, scores.shape))
        self.correct = [
            count + int((ranks < k).sum()) for count, k in zip(self.correct, self.topk, strict=True)
        ]
        self.total += len(ranks)

    def accumulate(self) -> float | list[float]:
        """Return the accuracy since the last reset, which is 0.0 before any row."""
        shares = [count / max(1, self.total) for count in self.correct]
        return shares if len(shares) > 1 else shares[0]

    def state(self) -> dict[str, Any]:
        return {
            "args": {"topk": self.topk, "name": self._name},
            "attributes": {"correct": list(self.correct), "total": self.total},
        }


def _check_scores(scores: NDArray[Any], labels: NDArray[Any], largest_k: int) -> None:
    is_one_score_per_label = scores.ndim == 1 and labels.size == scores.size
    if scores.ndim == 0 or scores.shape[-1] < 2 or is_one_score_per_label:
        raise ValueError(
            f"Accuracy needs a score for each class, but outputs of shape {scores.shape} have one "
            "per row, which would always be the highest. For two classes, output two scores."
        )
    if largest_k > scores.shape[-1]:
        raise ValueError(
            f"Accuracy cannot take the top {largest_k} of {scores.shape[-1]} classes. Lower topk."
        )


def _class_indices(labels: NDArray[Any], shape: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the class of each row of scores of *shape*, flattened."""
    rows, classes = shape[:-1], shape[-1]
    if labels.dtype.kind not in "biuf":
        raise TypeError(f"Accuracy needs numbers as labels, but their dtype is {labels.dtype}.")
    if labels.shape == shape:
        return _from_one_hot(labels.reshape(-1, classes).astype(np.float32))
    if labels.shape not in (rows, (*rows, 1)):
        raise ValueError(
            f"Accuracy got outputs of shape {shape} and labels of shape {labels.shape}. With the "
            f"classes on the last axis, the labels must be {rows}, {(*rows, 1)} or one-hot {shape}."
        )
    flat = labels.ravel().astype(np.float64)
    is_class = (flat >= 0) & (flat < classes) & (flat == np.floor(flat))
    if (wrong := flat[~is_class & (flat != _IGNORED_LABEL)]).size:
        raise ValueError(
            f"Accuracy got the label {wrong[0]:g}, but the outputs have the classes 0 to "
            f"{classes - 1}. Use one of those, or {_IGNORED_LABEL} to leave a row out."
        )
    return flat.astype(np.intp)


def _from_one_hot(labels: NDArray[Any]) -> NDArray[np.intp]:
    is_ignored = (labels == _IGNORED_LABEL).all(axis=1)
    # Loose enough for smoothed labels in half precision.
    is_one_hot = (labels >= 0).all(axis=1) & (abs(labels.sum(axis=1) - 1) < 0.02)
    if not (is_one_hot | is_ignored).all():
        raise ValueError(
            "Accuracy takes labels of the outputs' shape as one-hot, but not every row is a set of "
            "shares that sum to 1. Give each row one class, and the outputs a score for each class."
        )
    return np.where(is_ignored, _IGNORED_LABEL, labels.argmax(axis=1))


def _ranks(scores: NDArray[Any], indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return how many classes beat the label, in each row that is not left out."""
    scores = scores.reshape(-1, scores.shape[-1])
    column = np.maximum(indices, 0)[:, None]
    own = np.take_along_axis(scores, column, axis=1)
    # Counts the label and the classes that clearly lose, so that NaN is never taken as right.
    loses = (scores < own) | ((scores == own) & (np.arange(scores.shape[1]) >= column))
    losers = np.count_nonzero(loses, axis=1)[indices != _IGNORED_LABEL]
    return np.asarray(scores.shape[1] - losers, dtype=np.intp)
