"""The weights that are evaluated and exported, where those are not the ones that are trained."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from orchestra.backends import Backend, uncompiled_name
from orchestra.codec import is_tensor
from orchestra.rng import global_rng
from orchestra.state import digests
from orchestra.support import logger


class EvaluatedWeights:
    """They are the user's `eval_weights`, or what a schedule-free optimiser's `eval()` leaves."""

    def __init__(
        self,
        backend: Backend,
        model: Any,
        source: Any,
        optimizer: Any,
        has_stepped: Callable[[], bool] = lambda: False,
    ) -> None:
        if not (source is None or callable(source) or isinstance(source, Mapping)):
            raise TypeError(
                "eval_weights must be a module, a dict of weights by name, or a function that "
                f"returns one of those, but it is a {type(source).__name__}."
            )
        self._backend, self._model, self.source = backend, model, source
        has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        self.optimizer: Any = optimizer if has_modes else None
        """The optimiser, if it has a mode for training and one for evaluation."""
        self._has_stepped = has_stepped
        self._is_in_place = self._is_swapped = False

    def __bool__(self) -> bool:
        return not self._is_in_place and (self.source is not None or self.optimizer is not None)

    @property
    def source_is_function(self) -> bool:
        return callable(self.source) and not _is_module(self.source)

    def end_training(self) -> None:
        """From here on the model itself has what the optimiser evaluates."""
        if self.optimizer is not None:
            self.optimizer.eval()

    @contextmanager
    def in_place(self) -> Iterator[list[str]]:
        """Put them into the model for the block. Yield the names of those that they replace.

        The trained ones come back from a copy, since an optimiser's own way back rounds.
        """
        if not self:
            yield []
            return
        backend = self._backend
        trained = {name: copied(value) for name, value in backend.weights().items()}
        others = [(each, copied(each)) for each in self._parameters_elsewhere()]
        has_moved = False
        self._is_in_place = True
        try:
            # Some optimisers' eval() fails before their first step.
            if self.optimizer is not None and (
                getattr(self.optimizer, "state", True) or self._has_stepped()
            ):
                self.optimizer.eval()
                now = backend.weights()
                # If a callback has switched the mode already, the next step switches it back.
                has_moved = not all(
                    _are_equal(*pair)
                    for pair in (*others, *((now[n], v) for n, v in trained.items()))
                )
            self._is_swapped = has_moved or self.source is not None
            if self.source is not None:
                backend.load_weights({**backend.weights(), **self.from_source()})
            yield list(trained) if self._is_swapped else []
        finally:
            was_swapped, self._is_in_place, self._is_swapped = self._is_swapped, False, False
            if has_moved:
                self.optimizer.train()
                for parameter, value in others:
                    parameter.detach().copy_(value)
            if was_swapped:
                backend.load_weights({**backend.weights(), **trained})

    @contextmanager
    def warning_of_edits(self) -> Iterator[None]:
        """For the hooks that run inside `in_place`."""
        before = self._is_swapped and digests.of_weights(self._backend._trained_weights())
        yield
        if before and before != digests.of_weights(self._backend._trained_weights()):
            logger.warning(
                "A hook has changed the model's weights during an evaluation. Those were the "
                "evaluated weights, and training goes on with its own. Change them in "
                "on_step_begin instead."
            )

    def from_source(self) -> dict[str, Any]:
        """Return the user's `eval_weights` by the model's names, or say why they do not fit."""
        own = self._backend.weights()
        with global_rng.separate_stream(0):  # it may build a model, and a timed save calls it
            given = self.source() if self.source_is_function else self.source
        known = _named(self._model).keys() if _is_module(self._model) else own.keys()
        if _is_module(given):
            # AveragedModel and its kind keep their copy in an attribute.
            copies = (_named(each) for each in given.modules() if each is not self._model)
            given = next((each for each in copies if each.keys() == known), _named(given))
        given = self._backend._by_name(given)
        if not (isinstance(given, Mapping) and given):
            raise TypeError(f"eval_weights must give weights by name, but gave {given!r:.80}.")
        chosen = {uncompiled_name(name): value for name, value in given.items()}
        for name, value in chosen.items():
            if name not in known:
                raise ValueError(
                    f"eval_weights has {name!r}, which the model lacks. Use the model's own "
                    f"names, such as {next(iter(own))!r}."
                )
            shapes = [tuple(getattr(each, "shape", ())) for each in (value, own.get(name, value))]
            if shapes[0] != shapes[1]:
                raise ValueError(
                    f"eval_weights has {name!r} in the shape {shapes[0]}, and the model in "
                    f"{shapes[1]}. Make it a copy of this model."
                )
        return {name: value for name, value in chosen.items() if name in own}

    def _parameters_elsewhere(self) -> list[Any]:
        """Return those that the optimiser moves outside the model, such as a loss's."""
        if self.optimizer is None or not _is_module(self._model):
            return []
        own = set(map(id, self._model.parameters()))
        return [p for g in self.optimizer.param_groups for p in g["params"] if id(p) not in own]


def copied(value: Any) -> Any:
    return value.detach().clone() if is_tensor(value) else copy.deepcopy(value)


def _are_equal(one: Any, other: Any) -> bool:
    """No optimiser moves a module's extra state, a sparse buffer or a NaN."""
    if isinstance(one, np.ndarray):
        return np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    if not is_tensor(one) or one.layout != sys.modules["torch"].strided or one.equal(other):
        return True
    return bool(one.is_floating_point() and one.nan_to_num().equal(other.nan_to_num()))


def _is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module))


def _named(module: Any) -> dict[str, Any]:
    return {uncompiled_name(name): value for name, value in module.state_dict().items()}
