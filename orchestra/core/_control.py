"""`TrainerControl`: the flags by which callbacks steer the loop."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from orchestra.codec import to_plain
from orchestra.core._exportable import ExportableState

_STOP_REQUESTED = "_stop_requested"
TO_LOG = "_to_log"
"""The key of `vars(control)` under which values wait to be logged, while there are any."""


@dataclasses.dataclass
class TrainerControl(ExportableState):
    """What the loop is to do next. Set a flag in a hook to ask for it.

    Attributes:
        should_training_stop: End the run. This saves no checkpoint unless `should_save` is set.
        should_epoch_stop: Go on to the next epoch.
        should_save: Save a checkpoint when this step or epoch ends.
        should_evaluate: Evaluate when this step or epoch ends.
        should_log: Log when this step or epoch ends.
    """

    should_training_stop: bool = False
    should_epoch_stop: bool = False
    should_save: bool = False
    should_evaluate: bool = False
    should_log: bool = False

    def __post_init__(self) -> None:
        # Copying a control with its flags is not a request.
        vars(self).pop(_STOP_REQUESTED, None)

    def __setattr__(self, name: str, value: Any) -> None:
        # On the last step the flag is up already. Only the write shows that a callback wants
        # the run to stay stopped even if it is made longer.
        if name == "should_training_stop":
            vars(self)[_STOP_REQUESTED] = bool(value)
        vars(self)[name] = value

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Add values of your own to the log history, the journal and the trackers.

        They become one entry when every callback has had this hook; inside a step, when it ends.

        Examples:
            >>> import math, orchestra
            >>> class Perplexity(orchestra.TrainerCallback):
            ...     def on_evaluate(self, args, state, control, metrics, **kwargs):
            ...         control.log(eval_perplexity=math.exp(metrics["eval_loss"]))
        """
        if plain := to_plain({**(values or {}), **named}, "logs"):
            vars(self)[TO_LOG] = {**vars(self).get(TO_LOG, {}), **plain}

    def state(self) -> dict[str, Any]:
        return {"args": flags_of(self), "attributes": {}}


def flags_of(control: TrainerControl) -> dict[str, bool]:
    return {name: bool(getattr(control, name)) for name in TrainerControl.__dataclass_fields__}


def stop_at_limit(control: TrainerControl) -> None:
    """Stop because `max_steps` is reached, which is no request to stay stopped."""
    vars(control)["should_training_stop"] = True


def stop_was_requested(control: TrainerControl) -> bool:
    return bool(control.should_training_stop and vars(control).get(_STOP_REQUESTED))
