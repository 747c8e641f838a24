"""Calls `on_save` for a background save, at a step that depends on the speed of the disk."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.checkpoint import EncodedLog
from orchestra.core import TO_LOG, Fold, TrainerControl, TrainerState, flags_of
from orchestra.distributed import ProcessGroup
from orchestra.rng import global_rng
from orchestra.support import logger

_REMEDY = "Make the callback an ExportableState, and training waits for its on_save."


class LateOnSave:
    """The hooks see the state as it was saved, and nothing that they do enters the history."""

    def __init__(self, hooks: HookAdapter, ranks: ProcessGroup) -> None:
        self._hooks, self._ranks = hooks, ranks
        self._has_warned = False
        self._log = EncodedLog()

    def prepared(self) -> Callable[[], None]:
        """Return the call for the checkpoint that is being saved now."""
        hooks = self._hooks
        if not hooks.handler._overriding("on_save"):
            return lambda: None
        saved = Fold(hooks.fold.run_folder, self._ranks.rank, self._ranks.local_rank)
        saved.restore(hooks.fold.snapshot(logs=False))
        self._log = self._log.updated(hooks.fold.state.log_history)
        flags = {**flags_of(hooks.control), "should_save": False}
        return partial(self._call, saved.state, self._log, flags)

    def _call(self, state: TrainerState, log: EncodedLog, flags: dict[str, bool]) -> None:
        hooks, given = self._hooks, copy.deepcopy(state)
        given.log_history = log.entries()
        seed = self._ranks.own_seed(hooks.args.seed, "on_save", state.global_step)
        with hooks.bus._withholding() as published, global_rng.separate_stream(seed):
            control = hooks.handler.call_event(
                "on_save", hooks.args, given, TrainerControl(**flags)
            )
        if any(isinstance(each, events.WriteEvent | events.KnobSet) for each in published):
            raise RuntimeError(
                "Under save_async, an on_save hook set a knob or wrote to trainer.state, so the "
                f"run would depend on how long a write takes. {_REMEDY}"
            )
        has_steered = flags_of(control) != flags or TO_LOG in vars(control)
        has_written = not log.holds(given.log_history) or replace(given, log_history=[]) != state
        if (published or has_written or has_steered) and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Under save_async, on_save runs some steps after its checkpoint, so what it "
                f"published, logged or wrote to the state or the control is discarded. {_REMEDY}"
            )
