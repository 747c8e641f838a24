"""`config_callbacks`."""

import os
from collections.abc import Sequence
from typing import Any

from orchestra.hapi._callback import Callback, CallbackList
from orchestra.hapi._checkpoint import ModelCheckpoint
from orchestra.hapi._progress import ProgBarLogger


def config_callbacks(
    callbacks: Callback | Sequence[Callback] | CallbackList | None = None,
    model: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    steps: int | None = None,
    log_freq: int = 2,
    verbose: int = 2,
    save_freq: int = 1,
    save_dir: str | os.PathLike[str] | None = None,
    metrics: list[str] | None = None,
    mode: str = "train",
) -> CallbackList:
    """Return *callbacks* between a `ProgBarLogger` and a `ModelCheckpoint`, ready to be called.

    Neither is added if *callbacks* has one, and the logger is left out if *verbose* is 0.
    """
    chosen = _listed(callbacks)
    if verbose and not any(isinstance(each, ProgBarLogger) for each in chosen):
        chosen.insert(0, ProgBarLogger(log_freq, verbose))
    if not any(isinstance(each, ModelCheckpoint) for each in chosen):
        chosen.append(ModelCheckpoint(save_freq, save_dir))
    configured = CallbackList(chosen)
    configured.set_model(model)
    configured.set_params(
        {
            "batch_size": batch_size,
            "epochs": epochs,
            "steps": steps,
            "verbose": verbose,
            "metrics": [] if metrics is None or mode == "test" else metrics,
        }
    )
    return configured


def _listed(callbacks: Any) -> list[Callback]:
    if callbacks is None:
        return []
    listed = list(callbacks) if isinstance(callbacks, list | tuple | CallbackList) else [callbacks]
    for each in listed:
        if isinstance(each, type):
            raise TypeError(f"callbacks has the class {each.__name__}. Pass {each.__name__}().")
        if not hasattr(each, "set_model"):
            raise TypeError(
                f"callbacks has a {type(each).__name__}, but fit, evaluate and predict take "
                "subclasses of orchestra.hapi.Callback. A RunCallback goes to Model.train, and a "
                "TrainerCallback to Trainer."
            )
    return listed
