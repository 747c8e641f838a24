"""What a model's `forward` takes: its columns, its labels, and the count of those."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from orchestra.backends._protocol import IGNORED_LABEL, LABELS
from orchestra.backends._torch import pretrained
from orchestra.support import logger

ITEMS_KEYWORD = "num_items_in_batch"
_OTHER_NAMES_OF_LABELS = ("label", "label_ids")
_SPAN_LABELS = ("start_positions", "end_positions")


class Prepared(dict[str, Any]):
    """A batch with its label count, which was taken before it went to the device."""

    __slots__ = ("label_count",)
    label_count: int | None


class _CleanedRow(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"{name} is not among the columns that the model takes, {list(self)}. If the collator "
            "needs others, set remove_unused_columns=False."
        )


class Signature:
    def __init__(self, model: torch.nn.Module) -> None:
        inner = pretrained.unwrapped(model)
        parameters = inspect.signature(inner.forward).parameters.values()
        self.names = {p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.model_name = type(inner).__name__
        self.is_pretrained = pretrained.is_pretrained(model)
        takes_count = self.takes_any or ITEMS_KEYWORD in self.names
        self.takes_count = bool(getattr(inner, "accepts_loss_kwargs", takes_count))
        self._shifts_labels = pretrained.shifts_labels(inner)
        named = [p.name for p in parameters if "label" in p.name or p.name in _SPAN_LABELS]
        is_usual = LABELS in self.names and not self.is_pretrained
        self.label_names = [LABELS] if is_usual or not named else named

    def label_count(self, batch: Any) -> int | None:
        if not isinstance(batch, Mapping):
            return None
        labels = batch.get("shift_labels", batch.get(LABELS))
        if not isinstance(labels, torch.Tensor):
            return None
        if self._shifts_labels and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int((labels != IGNORED_LABEL).sum())


class Columns:
    """Gives labels their usual name, and leaves out the columns that `forward` does not name.

    As in Transformers, that happens to the rows, so whatever a collator adds stays. But a plain
    module's own collator gets whole rows, and so its batches lose what the module cannot take.
    """

    def __init__(self, signature: Signature, also: set[str] | None, *, has_own_step: bool) -> None:
        """*also* are kept too; None keeps all."""
        wanted = None if also is None else signature.names | also
        # **kwargs, or the user's own step, may be what the other columns are for.
        may_use_others = signature.takes_any or has_own_step
        self._signature = signature
        self._of_rows = _Selection(
            signature, None if may_use_others and not signature.is_pretrained else wanted
        )
        self._of_batches = _Selection(signature, None) if may_use_others else self._of_rows

    def for_model(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {new: batch[old] for old, new in self._of_batches.plan(tuple(batch)).items()}
        if self._signature.is_pretrained and LABELS in renamed:
            renamed[LABELS] = _as_class_indices(renamed[LABELS])
        return renamed

    def row_cleaner(self, dataset: Any, collator: Any) -> Callable[[Any], Any] | None:
        """A collator gets `label` under that name, which Transformers' collators look for."""
        libraries = {
            getattr(each, "__module__", "").partition(".")[0] for each in (dataset, collator)
        }
        is_theirs = self._signature.is_pretrained or libraries & {"datasets", "transformers"}
        if self._of_rows.wanted is None or not (is_theirs or collator is None):
            return None

        def clean(row: Any) -> Any:
            if not isinstance(row, Mapping):
                return row
            return _CleanedRow({name: row[name] for name in self._of_rows.plan(tuple(row))})

        return clean


def not_a_dict(batch: Any) -> TypeError:
    return TypeError(
        f"A torch model is called as model(**batch), so a batch must be a dict, but it is a "
        f"{type(batch).__name__}. Return a dict from the data_collator, or override compute_loss."
    )


def _as_class_indices(labels: Any) -> Any:
    """torch's losses take only 64-bit indices."""
    is_narrow = isinstance(labels, np.ndarray) and labels.dtype.kind in "biu"
    return labels.astype(np.int64, copy=False) if is_narrow else labels


class _Selection:
    def __init__(self, signature: Signature, wanted: set[str] | None) -> None:
        self.wanted = wanted
        others = (name for name in _OTHER_NAMES_OF_LABELS if name not in signature.names)
        self._renamed = list(others) if LABELS in signature.names else []
        self._model_name = signature.model_name
        self._plans: dict[tuple[str, ...], dict[str, str]] = {}

    def plan(self, names: tuple[str, ...]) -> dict[str, str]:
        """Map each name that is kept to its new one."""
        if (plan := self._plans.get(names)) is None:
            plan = {name: name for name in names}
            if LABELS not in names and (other := [n for n in self._renamed if n in names]):
                plan[other[0]] = LABELS
            if self.wanted is not None:
                plan = {old: new for old, new in plan.items() if new in self.wanted}
                self._report([name for name in names if name not in plan], is_all=not plan)
            self._plans[names] = plan
        return plan

    def _report(self, unused: list[str], *, is_all: bool) -> None:
        remedy = "Rename them, or set remove_unused_columns=False."
        if unused and is_all:
            raise ValueError(
                f"{self._model_name}.forward takes none of the columns {unused}; it takes "
                f"{sorted(self.wanted or ())}. {remedy}"
            )
        if unused:
            logger.info(f"{self._model_name}.forward does not take {unused}, which are left out.")
