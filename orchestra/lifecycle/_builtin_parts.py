"""The parts that every run has: its fold, its callbacks and the global generators."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from orchestra.callbacks import HookAdapter, callback_states
from orchestra.callbacks.callback_states import Exported
from orchestra.checkpoint import Contents, EncodedLog
from orchestra.codec import exact
from orchestra.core import flags_of
from orchestra.dataset import config
from orchestra.distributed import ProcessGroup
from orchestra.lifecycle._part import Draft, Part
from orchestra.lifecycle._resume import Resume
from orchestra.rng import global_rng
from orchestra.support import logger


def set_seed(seed: int) -> None:
    """Seed Python, NumPy, torch and `orchestra.dataset`. Call it before building the model.

    It does not load torch: one that is imported later is seeded then.

    Args:
        seed: A whole number, from 0.

    Examples:
        >>> import random, orchestra
        >>> orchestra.set_seed(7)
        >>> first = random.random()
        >>> orchestra.set_seed(7)
        >>> random.random() == first
        True
    """
    config.set_seed(seed)
    config._general_seed = config.get_seed()
    global_rng.seed_all(config.get_seed())


class GlobalGenerators(Part):
    def __init__(self, ranks: ProcessGroup, seed: int) -> None:
        self._ranks, self._seed = ranks, seed

    def save(self, draft: Draft) -> None:
        draft.of_rank["random"] = global_rng.capture()
        draft.common |= Contents.of("random", draft.of_rank["random"])

    def load(self, resume: Resume) -> None:
        if resume.own_file:
            global_rng.restore(resume.of_rank()["random"])
        elif self._ranks.leads or resume.record["arguments"].get("rank_invariant"):
            global_rng.restore(resume.checkpoint.read("random"))
        else:
            global_rng.seed_all(self._ranks.own_seed(self._seed, "joined", resume.checkpoint.step))


class FoldedState(Part):
    """The `TrainerState` and the `Progress`."""

    def __init__(self, hooks: HookAdapter) -> None:
        self._fold = hooks.fold
        self._log = EncodedLog()
        self._before_repeats: dict[str, Any] = {}
        """As it was loaded, and with the changes that the resume has published."""

    def save(self, draft: Draft) -> None:
        draft.record["fold"] = self._fold.snapshot(logs=False)
        count = len(self._fold.state.log_history)

        def add_logs() -> None:
            draft.log = self._log = self._log.updated(self._fold.state.log_history[:count])

        if draft.ranks.leads:
            draft.later(add_logs)

    def load(self, resume: Resume) -> None:
        self._fold.restore(resume.record["fold"])

    def hold(self, resume: Resume) -> None:
        """Note what `reload` goes back to. The saved log, which may be long, mostly serves."""
        saved = resume.record["fold"]["state"]["log_history"]
        is_as_saved = exact.are_same(self._fold.state.log_history, saved)
        self._before_repeats = self._fold.snapshot(logs=not is_as_saved)
        if is_as_saved:
            self._before_repeats["state"]["log_history"] = saved

    def reload(self, resume: Resume) -> None:
        if resume.is_exact:
            self._fold.restore(self._before_repeats)


class CallbackStates(Part):
    """The control, and what callbacks export. A Trainer keeps this from run to run."""

    def __init__(self, hooks: HookAdapter, companions: Collection[object] = ()) -> None:
        """*companions* are checkpointed like callbacks, but are not in the handler's list."""
        self._hooks, self._companions = hooks, companions
        self.restore_by: Callable[[], None] = self.restore
        """A resume goes through this, since a Trainer's subclass may override the restoring."""
        self.protected: Callable[[], Collection[Any]] = list
        """Returns the weights, which restoring a callback must not write to."""
        self._given = callback_states.GivenArguments()
        self._arguments: callback_states.Arguments = {}
        self._changed: callback_states.Arguments = {}
        self._arrays: dict[str, Any] | None = None
        self._announced: Exported | None = None
        self._problems: set[str] = set()

    def exportables(self) -> list[object]:
        return [*self._hooks.handler.callbacks, *self._companions]

    @contextmanager
    def training(self) -> Iterator[None]:
        self._arguments = self._given.before_training(self.exportables())
        try:
            yield
        finally:
            self._changed, self._announced = {}, None
            self._given.after_training(self.exportables())

    def export(self, *, for_next_save: bool = False) -> Exported:
        exported = callback_states.export(self.exportables(), self._hooks.control)
        for problem in exported.problems:
            if problem not in self._problems:
                self._problems.add(problem)
                logger.warning(problem)
        self._announced = exported if for_next_save else self._announced
        return exported

    def save(self, draft: Draft) -> None:
        exported, self._announced = self._announced or self.export(), None
        plain = {"callbacks": exported.states, "callback_arguments": self._arguments}
        draft.record |= plain
        draft.of_rank |= {**plain, "arrays": exported.arrays}
        if exported.arrays and draft.ranks.leads:
            draft.own |= Contents.of("callbacks", exported.arrays)
        if exported.needs_format_2:
            draft.format = 2

    def load(self, resume: Resume) -> None:
        saved = resume.of_rank() or resume.record
        if resume.is_exact:
            self._changed = callback_states.changed_arguments(
                saved["callback_arguments"], self._arguments
            )
            resume.declared += [name for name, each in self._changed.items() if any(each)]
        self._load(resume, saved)

    def reload(self, resume: Resume) -> None:
        hooks, saved = self._hooks, resume.of_rank() or resume.record
        if resume.is_exact:
            control = hooks.control  # the hooks may have kept this very object
            self._load(resume, saved)
            vars(control).update(flags_of(hooks.control))
            hooks.set_control(control)
        if resume.is_exact or hooks.args.restore_callback_states_from_checkpoint:
            # Only now, since on_train_begin often builds what a state_dict is loaded into.
            exported = Exported(saved["callbacks"], self._arrays_of(resume))
            resume.mismatches += callback_states.load_state_dicts(self.exportables(), exported)
            if resume.is_exact:
                resume.mismatches += callback_states.unrestored(
                    self.exportables(), exported, self._changed
                )

    def warn_of_unmatched(self, resume: Resume) -> None:
        if resume.is_exact or self._hooks.args.restore_callback_states_from_checkpoint:
            states = (resume.of_rank() or resume.record)["callbacks"]
            callback_states.warn_of_unmatched(self.exportables(), states)

    def restore(self, *, in_place: bool = False) -> None:
        """Give the callbacks and the control their state from `state.stateful_callbacks`."""
        hooks = self._hooks
        mode = None if in_place else hooks.args.restore_callback_states_from_checkpoint
        if mode is False:
            return
        saved = Exported(hooks.fold.state.stateful_callbacks, self._arrays or {})
        if mode is None:
            callback_states.restore_in_place(
                self.exportables(), saved, self._changed, self.protected()
            )
        else:
            callback_states.restore_by_replacing(hooks.handler.callbacks, saved)
        hooks.set_control(callback_states.saved_control(saved.states) or hooks.control)
        if self._arrays is None:  # a resume warns later, once its begin hooks have run
            callback_states.warn_of_unmatched(self.exportables(), saved.states)

    @staticmethod
    def _arrays_of(resume: Resume) -> dict[str, Any]:
        has_file = not resume.own_file and resume.checkpoint.has("callbacks")
        arrays: dict[str, Any] = (
            resume.checkpoint.read("callbacks") if has_file else resume.of_rank().get("arrays", {})
        )
        return arrays

    def _load(self, resume: Resume, saved: dict[str, Any]) -> None:
        self._arrays = self._arrays_of(resume)
        # A resume- save exports the callbacks anew, which the state is not to show.
        state = vars(self._hooks.fold.state)
        folded, state["stateful_callbacks"] = state["stateful_callbacks"], saved["callbacks"]
        try:
            if resume.is_rollback:
                self.restore(in_place=True)
            else:
                self.restore_by()
        finally:
            state["stateful_callbacks"], self._arrays = folded, None
