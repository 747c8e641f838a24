"""The weights that are evaluated and exported, where those are not the ones that are trained."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from orchestra.backends import Backend, uncompiled_name
from orchestra.codec import is_jax_array, is_tensor
from orchestra.state import digests
from orchestra.support import logger


class EvaluatedWeights:
    """They are the user's `eval_weights`, or what a schedule-free optimiser's `eval()` leaves."""

    def __init__(self, backend: Backend, model: Any, source: Any, optimizer: Any) -> None:
        if not (source is None or callable(source) or isinstance(source, Mapping)):
            raise TypeError(
                "eval_weights must be a module, a dict of weights by name, or a function that "
                f"returns one of those, but it is a {type(source).__name__}."
            )
        self._backend, self._model, self.source = backend, model, source
        has_modes = all(callable(getattr(optimizer, name, None)) for name in ("train", "eval"))
        self.optimizer: Any = optimizer if has_modes else None
        """The optimiser, if it has a mode for training and one for evaluation."""
        self._is_in_place = False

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
        backend, own = self._backend, self._backend.weights()
        trained = {name: copied(value) for name, value in own.items() if _is_array(value)}
        has_moved = False
        self._is_in_place = True
        try:
            if self.optimizer is not None:
                self.optimizer.eval()
                # If a callback has switched the mode already, the next step switches it back.
                has_moved = not all(_are_equal(own[name], v) for name, v in trained.items())
            if self.source is not None:
                backend.load_weights({**own, **self.from_source()})
            yield list(trained) if has_moved or self.source is not None else []
        finally:
            self._is_in_place = False
            if has_moved:
                self.optimizer.train()
            if has_moved or self.source is not None:
                backend.load_weights({**backend.weights(), **trained})

    @contextmanager
    def warning_of_edits(self) -> Iterator[None]:
        """For the hooks that run inside `in_place`."""
        before = self._is_in_place and digests.of_weights(self._backend._trained_weights())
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
        given = self.source() if self.source_is_function else self.source
        known = _named(self._model).keys() if _is_module(self._model) else own.keys()
        if _is_module(given):
            # AveragedModel and its kind keep their copy in an attribute.
            copies = (_named(each) for each in given.modules() if each is not self._model)
            given = next((each for each in copies if each.keys() == known), _named(given))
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


def copied(value: Any) -> Any:
    return value.detach().clone() if is_tensor(value) else value.copy()


def _is_array(value: Any) -> bool:
    return is_tensor(value) or isinstance(value, np.ndarray) or is_jax_array(value)


def _are_equal(one: Any, other: Any) -> bool:
    if not is_tensor(one):
        return np.array_equal(one, other)
    # No optimiser moves a sparse buffer, and torch cannot compare one.
    return one.layout != sys.modules["torch"].strided or bool(one.equal(other))


def _is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.nn.Module))


def _named(module: Any) -> dict[str, Any]:
    return {uncompiled_name(name): value for name, value in module.state_dict().items()}
