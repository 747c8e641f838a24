"""Puts a job back where a checkpoint left it."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra.callbacks import callback_states
from orchestra.checkpoint import _contents
from orchestra.codec import strict_json
from orchestra.core import (
    OPERATIONAL_ARGUMENTS,
    StateWatcher,
    TrainerControl,
    batches_a_step,
    flags_of,
    is_at_limit,
    stop_at_limit,
)
from orchestra.dataset.internal import check_state
from orchestra.errors import ResumeError
from orchestra.journal import JournalWriter
from orchestra.rng import global_rng
from orchestra.support import logger
from orchestra.training._job import Job
from orchestra.training._planning import data_difference
from orchestra.training._saving import Saver
from orchestra.training._workbench import CallbackRestoration

_INTERVALS = ("logging_steps", "eval_steps", "save_steps")
_OF_EACH_RANK = ("callbacks", "callback_arguments")
_LENGTHS = ("max_steps", "num_train_epochs", "train_batch_size")


class Resumption:
    def __init__(
        self,
        job: Job,
        checkpoint: Path,
        record: dict[str, Any],
        load_callbacks: Callable[[CallbackRestoration], None],
        *,
        keeps_stop: bool,
        is_rollback: bool = False,
    ) -> None:
        self._job = job
        self._bench = job.bench
        self._checkpoint = checkpoint
        self._record = record
        self._load_callbacks = load_callbacks
        self._stays_stopped = keeps_stop and record["stop_requested"]
        self._changes = {
            name: [record["arguments"][name], value]
            for name, value in strict_json.differing(job.arguments, record["arguments"]).items()
            if name in record["arguments"] and name not in OPERATIONAL_ARGUMENTS
        }
        self._is_rollback = is_rollback
        self._restores_as = (
            None if is_rollback else job.bench.args.restore_callback_states_from_checkpoint
        )
        self._is_exact = self._restores_as is None
        self._changed_callback_arguments: callback_states.Arguments = {}
        self._restarts_epoch = self._optimizer_waits = False

    def load(self) -> None:
        """Load everything, or raise. Nothing on disk has changed yet."""
        with _contents.restoring(self._checkpoint):
            self._load()
        if not self._is_rollback:
            stopped = " A callback had stopped the run, so it takes no more." * self._stays_stopped
            logger.info(f"Resuming from {self._checkpoint}, at step {self._step}.{stopped}")

    @property
    def evaluation_is_pending(self) -> bool:
        return bool(self._record.get("evaluation_is_pending"))

    def judges_anew(self) -> bool:
        """Tell whether the best model so far was chosen by another metric."""
        before, now = (
            (str(each["metric_for_best_model"]).removeprefix("eval_"), each["greater_is_better"])
            for each in (self._record["arguments"], self._job.arguments)
        )
        return before != now and self._bench.fold.state.best_metric is not None

    def announce(self, journal: JournalWriter, watcher: StateWatcher, saver: Saver) -> bool:
        """Repeat the begin hooks, and do what was pending. Return whether an epoch is under way."""
        bench, progress = self._bench, self._bench.fold.progress
        self._publish_changes()
        goes_on = not self._stays_stopped and not is_at_limit(bench.fold.state)
        in_epoch = progress.in_epoch or (goes_on and not progress.epoch_complete)
        before = bench.fold.snapshot()
        with journal.muted() if self._is_exact else nullcontext():
            self._begin_again()
            if in_epoch:
                bench.bus.publish(events.EpochResumed(index=progress.epoch_index))
        if self._is_exact:
            self._undo_hooks(before)
            watcher.watch_all()
        elif self._optimizer_waits:
            self._load_optimizer(after_hooks=True)
        self._load_feedback()
        self._settle_flags()
        self._job.check_storable()
        if self._restores_as is not False:
            callback_states.warn_of_unmatched(bench.exportables(), self._record["callbacks"])
        saver.stop_is_saved = self._record["stop_requested"]
        if self._record["save_is_pending"]:
            saver.finish_save(announce=self._is_exact)
        if in_epoch and self._restarts_epoch and goes_on:
            bench.bus.publish(events.EpochRestarted(index=progress.epoch_index))
        return in_epoch

    @property
    def _step(self) -> int:
        return self._bench.fold.state.global_step

    def _load(self) -> None:
        self._check_kinds()
        self._bench.fold.restore(self._record["fold"])
        self._load_data()
        if own := self._own_part():
            self._record = {**self._record, **{key: own[key] for key in _OF_EACH_RANK}}
        if self._is_exact:
            self._changed_callback_arguments = callback_states.changed_arguments(
                self._record["callback_arguments"], self._job.callback_arguments
            )
        self._load_live_state(after_hooks=False)
        self._load_feedback()

    def _begin_again(self) -> None:
        bench, handler = self._bench, self._bench.hooks.handler
        if not self._is_rollback:
            plan = {name: getattr(bench.fold.state, name) for name in self._job.plan}
            bench.bus.publish(events.TrainResumed(**plan))
            return
        # Others' on_train_begin is not repeated in one process, since it may install things.
        for callback in handler.callbacks:
            if getattr(callback, "_shows_history", False):
                callback.on_train_begin(bench.args, bench.fold.state, bench.hooks.control)

    def _check_kinds(self) -> None:
        for role, kind in self._job.optimization.kinds().items():
            if kind != (saved := self._record["kinds"][role]):
                raise ResumeError(
                    f"Cannot resume from {self._checkpoint}: its {role} was a {saved}, and this "
                    f"one is a {kind}. Use the same kind, or load only the weights from its "
                    "model.safetensors and start a new run."
                )

    def _load_data(self) -> None:
        executor, saved = self._job.feed.executor, check_state(self._record["data"])
        difference = data_difference(self._record["data_identity"], self._job.data_identity)
        if not self._bench.args.ignore_data_skip or (self._is_rollback and not difference):
            if difference:
                raise ResumeError(
                    f"Cannot resume from {self._checkpoint}: {difference}, so the steps would "
                    "get other rows than in an unbroken run. Go back to the saved value, or set "
                    "ignore_data_skip=True to start this epoch's data afresh."
                )
            executor.restore(self._renumbered(saved))
            return
        index = self._bench.fold.progress.epoch_index
        self._restarts_epoch = saved["epoch"] == index and self._bench.fold.state.epoch < index + 1
        executor.go_to_epoch(index if self._restarts_epoch else index + 1)

    def _renumbered(self, saved: dict[str, Any]) -> dict[str, Any]:
        """A batch's number says whose it is, so with another batch size it is counted anew."""
        is_resized = (
            self._job.feed.batches.batch_size and "per_device_train_batch_size" in self._changes
        )
        if not (is_resized and saved["in_epoch"]):
            return saved
        number = self._bench.fold.progress.steps_in_epoch * batches_a_step(self._bench.args)
        return {**saved, "stages": {**saved["stages"], "number": number}}

    def _own_part(self) -> dict[str, Any]:
        """Return nothing for rank 0, and for a rank that the run did not have, which follows it."""
        rank = self._bench.process_group.rank
        has_one = 0 < rank < self._record.get("ranks", 1)
        return _contents.read_part(self._checkpoint, _contents.rank_part(rank)) if has_one else {}

    def _load_feedback(self) -> None:
        """Whatever the mode, since the rows depend on it, and the begin hooks clear the signals."""
        run_style = self._job.run_style
        if run_style and (self._checkpoint / "run_context.json").exists():
            run_style.restore(_contents.read_part(self._checkpoint, "run_context"))
        live = run_style.context if run_style else None
        self._job.feed.executor.feedback.restore_values(self._record["data"], live)

    def _undo_hooks(self, fold_before: dict[str, Any]) -> None:
        """Load everything again, into the same objects, since the hooks may have kept those."""
        hooks, control = self._bench.hooks, self._bench.hooks.control
        self._load_live_state(after_hooks=True)
        vars(control).update(flags_of(hooks.control))
        hooks.set_control(control)
        self._bench.fold.restore(fold_before)
        callback_states.warn_of_unrestored(
            self._bench.exportables(), self._record["callbacks"], self._changed_callback_arguments
        )

    def _load_live_state(self, *, after_hooks: bool) -> None:
        self._job.load_weights(self._checkpoint)
        self._load_optimizer(after_hooks=after_hooks)
        self._bench.backend.clear_gradients()
        self._job.loop.gradient_norm = self._record["gradient_norm"]
        own = self._own_part()
        self._load_callback_state(own)
        if own:
            self._bench.backend.restore(own["model"])
        if own or self._bench.process_group.leads:
            global_rng.restore(own.get("random") or _contents.read_part(self._checkpoint, "random"))
        else:
            global_rng.seed_all(self._bench.seed_for("joined", self._step))

    def _load_optimizer(self, *, after_hooks: bool) -> None:
        backend, optimization = self._bench.backend, self._job.optimization
        saved = _contents.read_part(self._checkpoint, "optimizer", self._job.place)
        backend.restore(saved["model"])
        if self._is_rollback:
            optimization.drop_groups_added_since(saved)
        # A group that a begin hook added is about to be added again, which torch would refuse.
        self._optimizer_waits = optimization.lacks_groups_of(saved) and not after_hooks
        if self._optimizer_waits:
            return
        try:
            backend.add_missing_groups(saved["model"])
            optimization.restore(saved, set(self._changes))
        except ValueError as error:
            raise ResumeError(
                f"Cannot load the optimiser state of {self._checkpoint}: {error}. "
                "Build the optimiser with the parameter groups that it had when the run began."
            ) from error

    def _load_callback_state(self, own: dict[str, Any]) -> None:
        has_arrays = not own and (self._checkpoint / "callbacks.json").exists()
        arrays = (
            _contents.read_part(self._checkpoint, "callbacks")
            if has_arrays
            else own.get("arrays", {})
        )
        # A resume- save exports the callbacks anew, which the state is not to show.
        state = vars(self._bench.fold.state)
        folded = state["stateful_callbacks"]
        state["stateful_callbacks"] = self._record["callbacks"]
        try:
            self._load_callbacks(CallbackRestoration(arrays, self._changed_callback_arguments))
        finally:
            state["stateful_callbacks"] = folded

    def _publish_changes(self) -> None:
        publish, plan = self._bench.bus.publish, self._job.plan
        planned = self._bench.fold.progress.planned
        kept = [name for name in _INTERVALS if plan[name] != planned[name]]
        changed = [
            f"{k} from {a!r} to {b!r}" for k, (a, b) in self._changes.items() if k not in kept
        ]
        if changed:
            logger.info(f"The resumed run changes {', '.join(changed)}.")
        if self._changes:
            publish(events.ArgumentsChanged(changes=self._changes))
        if self.judges_anew():
            logger.warning(
                "The best model is judged in another way now, so the search starts over."
            )
            for name in ("best_metric", "best_global_step", "best_model_checkpoint"):
                publish(events.StateWritten(name=name, value=None))
        if any(plan[name] != planned[name] for name in _LENGTHS):
            publish(events.Replanned(**{name: plan[name] for name in _LENGTHS}))
        for name in kept:
            logger.warning(
                f"{name} stays {planned[name]}, as it was saved, although the arguments "
                f"now give {plan[name]}."
            )

    def _settle_flags(self) -> None:
        """Give the control what was pending at the save, whatever was restored of it."""
        hooks, state = self._bench.hooks, self._bench.fold.state
        saved = callback_states.saved_control(self._record["callbacks"]) or TrainerControl()
        control = hooks.control
        if not self._is_exact:
            # After a checkpoint, on_save, which clears this flag, is not repeated.
            control.should_save = self.evaluation_is_pending and saved.should_save
            control.should_evaluate |= self.evaluation_is_pending
            control.should_epoch_stop |= saved.should_epoch_stop
        if self._is_exact or self._stays_stopped:
            control.should_training_stop = self._stays_stopped
        if is_at_limit(state):
            stop_at_limit(control)
        hooks.set_control(control)
