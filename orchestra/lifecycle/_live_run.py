"""`LiveRun`: how a run starts, saves, stops and resumes."""

import os
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn, Self

import attrs

from orchestra import events
from orchestra.backends import apply_determinism
from orchestra.callbacks import CallbackOrClass, HookAdapter, ProgressCallback
from orchestra.checkpoint import Checkpoint, CheckpointStore, Contents
from orchestra.codec import is_tensor
from orchestra.core import (
    StateWatcher,
    TrainerControl,
    TrainerState,
    TrainingArguments,
    guarding_counters,
    is_at_limit,
    stop_was_requested,
)
from orchestra.distributed import ProcessGroup
from orchestra.errors import UnstorableError
from orchestra.lifecycle import _folder, _provenance, _start
from orchestra.lifecycle._agreement import Due, agree
from orchestra.lifecycle._best import best_folder
from orchestra.lifecycle._builtin_parts import CallbackStates, FoldedState, GlobalGenerators
from orchestra.lifecycle._check import SelfCheck
from orchestra.lifecycle._commands import Commands
from orchestra.lifecycle._found_state import Suspects
from orchestra.lifecycle._mirroring import Mirroring
from orchestra.lifecycle._own_loop.arguments import set_up
from orchestra.lifecycle._own_loop.loop import OwnLoop
from orchestra.lifecycle._part import Draft, Driver, Pending, StepOrders
from orchestra.lifecycle._redo import AtForkPoint
from orchestra.lifecycle._redoing import Redoing
from orchestra.lifecycle._resume import Resume
from orchestra.lifecycle._revisit import Visit
from orchestra.lifecycle._rnn_dropout import RnnDropout
from orchestra.lifecycle._saves import Saves, Unwritten
from orchestra.lifecycle._signals import TIME_LIMIT, Interruption, Signals
from orchestra.lifecycle._start import AUTO, ResumeRequest, Start
from orchestra.lifecycle._stopwatch import Stopwatch
from orchestra.lifecycle._timers import Timers
from orchestra.rng import global_rng
from orchestra.state import digests
from orchestra.support import logger, sandbox, urls


class LiveRun:
    """Gives a loop of your own an exact resume, checkpoints and a journal.

    Kill the script at any instant and run it again: it goes on from the last save, and ends with
    the weights and the history of an unbroken run. Whatever the loop remembers from one step to
    the next has to be among its *parts*.

    Args:
        output_dir: The run's folder, or its `s3://`, `gs://` or `az://` URL.
        parts: All that changes, by name. A part has `state_dict` and `load_state_dict`; or is a
            tensor, an array or a generator; or a dict, list or deque of parts and plain data.
            Entering the block loads them in place.
        callbacks: `TrainerCallback`s, their classes, or the names of plugins.
        resume_from_checkpoint: As for `Trainer.train`. None starts a new run.
        **arguments: Those of `TrainingArguments` that concern logs, saves, the best model,
            trackers and the seed, and `max_steps`.

    Raises:
        UnstorableError: On entry, for a part that cannot be saved. It names the part's path.
        ResumeError: On entry, if the checkpoint does not fit the parts.

    Examples:
        >>> import orchestra
        >>> stats = {"total": 0}
        >>> with orchestra.LiveRun("runs/sum", {"stats": stats}, save_steps=2) as run:
        ...     for step in run.steps(5):
        ...         stats["total"] += step
        {'train_runtime': ...}
        >>> stats["total"], orchestra.Run("runs/sum").state().global_step
        (15, 5)
    """

    _life: ExitStack | None = None
    _has_folder = True
    _is_lasting = False
    """Whether it has a folder that outlives it. A revisit has only a scratch folder."""
    _first_step = 0

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        parts: Mapping[str, Any],
        *,
        callbacks: Iterable[CallbackOrClass] | None = None,
        resume_from_checkpoint: ResumeRequest = AUTO,
        **arguments: Any,
    ) -> None:
        hooks, ranks = set_up(output_dir, callbacks, arguments)
        apply_determinism(hooks.args)
        self._own = OwnLoop(self, hooks, ranks, parts)
        self._set_up(self._own, hooks, ranks, CallbackStates(hooks), resume_from_checkpoint)

    @property
    def args(self) -> TrainingArguments:
        """The arguments, as callbacks get them."""
        return self._hooks.args

    @property
    def state(self) -> TrainerState:
        """Where the run stands. In a step, `global_step` counts the steps before it."""
        return self._hooks.fold.state

    @property
    def control(self) -> TrainerControl:
        """Set `should_save` or `should_training_stop` in a step, and its end obeys."""
        return self._hooks.control

    @property
    def bus(self) -> events.EventBus:
        """Every event of the run is published here."""
        return self._hooks.bus

    def epochs(self, n: int) -> Iterator[int]:
        """Count *n* epochs from 0. A resume begins with the epoch that was under way.

        The code between that epoch's start and its inner loop then runs a second time. Whatever it
        does to the parts and the random generators is undone before the first step.
        """
        return self._own.epochs(n)

    def batches(self, data: Any, group: int | None = None) -> Iterator[Any]:
        """Yield the data of each step. A step ends when your loop asks for the next.

        Outside `epochs`, each call is one epoch. A resume begins with the batch after the save.

        Args:
            data: A `DataLoader`, an `orchestra.dataset` pipeline, or any iterable.
            group: For gradient accumulation, yield lists of this many batches. An epoch's last
                list may be shorter.
        """
        return self._own.over(data, group)

    def steps(self, n: int) -> Iterator[int]:
        """Count *n* steps from 1, for a loop without data. A resume goes on with the next."""
        return self._own.steps(n)

    def log(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Note values of this step. `loss` is the step's loss, which the journal keeps.

        Every `logging_steps`, each number's mean goes to the log history. A tensor is read
        without waiting for its device. Between steps, the values are logged at once.
        """
        self._own.note({**(values or {}), **named})

    def log_evaluation(self, metrics: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Report an evaluation, which early stopping and the best checkpoint go by.

        It is logged when the step or the epoch ends, with `eval_` before each name that lacks it.
        """
        self._own.note_evaluation({**(metrics or {}), **named})

    def __enter__(self) -> Self:
        if self._life:
            raise RuntimeError("A LiveRun is one attempt at a run. Make a new one for the next.")
        with ExitStack() as stack:
            if self._has_folder:
                self._open(stack)
            else:  # for hapi: no journal, no saves and no signals
                global_rng.seed_all(self._driver.seed())
                stack.enter_context(guarding_counters(self._hooks.fold))
                self.bus.publish(events.TrainBegan(**self._driver.plan()))
            stack.enter_context(self._driver)
            self._life = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        assert self._life
        self._life.__exit__(*error)

    # The rest is for the two drivers: `OwnLoop`, and the `Loop` of every trainer and of hapi.

    @classmethod
    def _driven_by(cls, driver: Driver, *settings: Any, has_folder: bool = True) -> Self:
        run = cls.__new__(cls)
        run._set_up(driver, *settings)
        run._has_folder = has_folder
        return run

    def _set_up(
        self,
        driver: Driver,
        hooks: HookAdapter,
        ranks: ProcessGroup,
        callbacks: CallbackStates,
        request: ResumeRequest,
    ) -> None:
        self._driver, self._hooks, self._ranks, self._request = driver, hooks, ranks, request
        self._callbacks, self._folded = callbacks, FoldedState(hooks)
        self._arguments = _provenance.arguments_of(hooks.args, ranks)
        self._orders = StepOrders()
        self._commands = Commands(hooks, ranks, driver, self._orders)
        self._redoing = Redoing(hooks, ranks, driver)
        self._signals, self._stopwatch = Signals(), Stopwatch(hooks.bus.publish)
        self._resume: Resume | None = None
        self._agreed: Due | None = None
        """Among several ranks: the most that any of them had due when they last agreed."""
        self._segment, self._muting = ExitStack(), ExitStack()

    # Starting and resuming

    def _open(self, stack: ExitStack) -> None:
        """Take over the folder. *stack* gets all that has to be undone when the run ends."""
        ranks, driver = self._ranks, self._driver
        stack.enter_context(sandbox.current.around(self))
        if visit := self._request if isinstance(self._request, Visit) else None:
            self._redoing.visit, self._request = visit, True
            stack.enter_context(visit.attending(self))
        self._is_lasting, self._timers = not visit, Timers(self.args, self.bus)
        generators = GlobalGenerators(ranks, self.args.seed)
        stack.enter_context((rnn_dropout := RnnDropout()).renewing(self.bus))
        self._parts = [self._folded, rnn_dropout, self._commands]
        self._parts += driver.parts(self._callbacks, generators)
        self._parts.append(
            Suspects(self._callbacks.exportables(), driver.apart, self.args.output_dir)
        )
        self._callbacks.protected = lambda: self._weights().values()
        stack.enter_context(self._callbacks.training())
        own = Path(self.args.output_dir).absolute()
        folder = own if urls.url_of(own) else ranks.from_leader(lambda: own)
        store = self._store = CheckpointStore(folder, is_own=ranks.leads)
        mirroring = self._mirroring = Mirroring(store, ranks)

        def claim() -> Start:
            _start.check_request(request := mirroring.located(self._request), folder)
            restore = partial(mirroring.take_over, self.args)
            stack.enter_context(_folder.claimed(store, restore, will_save=self._is_resumable()))
            stack.push(lambda _, error, __: mirroring.close(error))
            return _start.choose_start(request, store)

        def make_way() -> None:
            needed = _start.checkpoints_to_copy(start, store, self._resume, self.args, driver)
            stack.enter_context(_folder.making_way(store, start, self.state))
            for name, checkpoint in needed.items():
                store.copy_in(checkpoint, name)
            self._timers.learn_from(folder)

        # Nothing in the folder moves until the checkpoint has been verified and loaded.
        start = ranks.from_leader(visit.start if visit else claim)
        start = mirroring.agreed(start, None if visit else self._request)
        if not (visit or start.is_new_run):
            step = start.checkpoint.step if start.checkpoint else 0
            self._redoing.find_fork_point(folder, step, self._arguments)
        global_rng.seed_all(driver.seed())
        self._load(start)
        if path := start.of_transformers:
            ranks.from_each(partial(driver.carry_on, path))
            opening = attrs.evolve(start.opening, snapshot=self._hooks.fold.snapshot())
            start = attrs.evolve(start, opening=opening)
        self._first_step = self.state.global_step
        if not visit:
            stack.enter_context(self._signals.deferred())
            stack.enter_context(mirroring.running())
            ranks.from_leader(make_way)
        stack.push(self._segment)
        self._open_segment(start)

    def _load(self, start: Start, *, is_rollback: bool = False) -> None:
        def load() -> None:
            with checkpoint.restoring():
                self._resume = Resume(
                    checkpoint,
                    self._arguments,
                    self._ranks.rank,
                    keeps_stop=self._request == AUTO and not is_rollback,
                    is_rollback=is_rollback,
                )
                for part in self._parts:
                    part.before_loading()
                for part in self._parts:
                    part.load(self._resume)
            if not is_rollback:
                stopped = " A callback had stopped the run, so it takes no more."
                logger.info(
                    f"Resuming from {checkpoint.path}, at step {self.state.global_step}."
                    f"{stopped * self._resume.stays_stopped}"
                )

        if start.checkpoint:
            checkpoint = start.checkpoint
            self._ranks.from_each(load)

    def _open_segment(self, start: Start) -> None:
        """Open the journal, and run the begin hooks. On a resume, `_go_on` has to follow."""
        hooks, store, enter = self._hooks, self._store, self._segment.enter_context
        visit, writes = self._redoing.visit, self._ranks.leads and self._is_lasting
        journal = self._journal = enter(
            _folder.journaling(store, start, self.bus, self._driver.format, writes=writes)
        )
        self._watcher = StateWatcher(hooks.fold, self.bus)
        enter(self._watcher.watching())
        weights = (
            None
            if start.checkpoint
            else _provenance.initial_weights(self._weights(), self._arguments)
        )
        step = self.state.global_step
        self.bus.publish(
            _provenance.attempt_started(start, journal.attempt, step, self._arguments, weights)
        )
        if visit:
            visit.check_initial_weights(weights)
        elif self._mirroring.url:
            self._mirroring.send(best=self.state.best_model_checkpoint)
        else:
            _folder.check_is_shared(self._ranks, store, journal)
        run, kind = start.opening.run, Unwritten if visit else Saves
        self._saves = enter(kind(hooks, self._ranks, store, journal, run, self._parts))
        folder, attempt = (visit.folder, None) if visit else (store.folder, journal.attempt)
        enter(self._commands.following(folder, run, attempt))
        self._segment.callback(self.bus.subscribe(events.RowSkipped, self._after_skip).remove)
        self._environment = _provenance.environment()
        self._check = enter(
            SelfCheck(
                hooks,
                self._ranks,
                self._driver,
                journal,
                self._digest_weights,
                self._commands.outdate,
            )
        )
        if not self._redoing.hold_to_history(self._check, self._orders, self._arguments):
            self._check.begin(store.folder, start.opening, self._resume, self._arguments)
        if (resume := self._resume) is None:
            self._begin(events.TrainBegan(**self._driver.plan()))
            self._check_storable()
            return
        if "world_size" not in resume.changes and not resume.is_rollback:  # or the threads follow
            self._check.compare_surroundings(
                resume.record.get("environment", {}), self._environment
            )
        resume.publish_changes(hooks, plan := self._driver.plan())
        if resume.is_exact:
            self._folded.hold(resume)
            enter(self._muting).enter_context(journal.muted())
        if not resume.is_rollback:
            self._begin(events.TrainResumed(**{name: getattr(self.state, name) for name in plan}))
            return
        # Others' on_train_begin is not repeated in one process, since it may install things.
        for callback in hooks.handler.callbacks:
            if getattr(callback, "_shows_history", False):
                callback.on_train_begin(self.args, self.state, self.control)

    def _begin(self, event: events.TrainBegan) -> None:
        self.bus.publish(event)
        for part in self._parts:
            part.after_begin_hooks()

    def _undo_repeats(self) -> None:
        """Undo what has run a second time: the begin hooks, and the start of a user's loop."""
        assert self._resume
        self._resume.mismatches.clear()
        has_repeats = isinstance(self._driver, OwnLoop) or self._hooks.has_begin_listeners()
        for part in self._parts if self._resume.is_exact and has_repeats else ():
            part.before_loading()
        for part in self._parts:
            part.reload(self._resume)
        self._watcher.watch_all()

    def _go_on(self) -> None:
        """The loop is back where it was saved. Do what was still due there."""
        resume = self._resume
        assert resume
        self._muting.close()
        self._undo_repeats()
        self._check.compare_loaded(resume.mismatches)
        resume.settle_flags(self._hooks)
        self._check_storable()
        self._callbacks.warn_of_unmatched(resume)
        self._saves.stop_is_saved = resume.record["stop_requested"]
        if resume.record["save_is_pending"]:
            self._saves.finish_checkpoint(calls_hooks=resume.is_exact)

    def _roll_back(self, cause: Interruption, checkpoint: Path) -> None:
        """Resume within this process."""
        self._segment.__exit__(type(cause), cause, cause.__traceback__)
        start = self._ranks.from_leader(lambda: _start.choose_start(checkpoint, self._store))
        start = self._mirroring.agreed(start, checkpoint)
        self._load(start, is_rollback=True)
        self._ranks.from_leader(lambda: _folder.set_aside(self._store, start))
        self._open_segment(start)

    def _before_steps(self) -> None:
        """Leave if a signal has come already."""
        if self._is_lasting:
            self._agree()
            self._signals.catch()
            if number := (due := self._agreed or self._due()).signal:
                self._stop(number, "there is nothing new to save")
            if due.has_commands and not (self._resume and self._resume.is_rollback):
                self._take_commands()
        self._stopwatch.start()

    # Between steps

    def _act(self) -> None:
        """Log, evaluate and save, as the control says. Each runs hooks, which may replace it."""
        hooks = self._hooks
        if self._has_folder and self._check.until:
            self._check.after_step()
        # A log needs no other rank, so it comes first, and its hooks' flags travel with the rest.
        has_logged = hooks.control.should_log and self._driver.log()
        if not self._agree(has_logged=bool(has_logged)):
            if not has_logged:
                hooks.set_flags(should_log=True)
                self._driver.log()
            self._agree()
        if hooks.control.should_evaluate:
            self._driver.evaluate()
            self._agree()
        if hooks.control.should_save and self._has_folder:
            self._save()
            self._agree()
        self._redoing.go_past_stop()

    def _between_steps(self) -> None:
        """Obey signals, timers and commands. All that was due is done: a resume can start here."""
        if not self._is_lasting:
            return
        saves = self._saves
        if mirror := self._store.mirror:
            mirror.check()
        if self._redoing.fork and self._redoing.leave_fork_point():
            self._pass_fork_point()
        has_news = self._signals.received or self._agreed or self._commands.are_waiting()
        if has_news or self._timers.are_set or saves.under_way:
            due = self._agreed or self._due()
            if not due.is_writing:
                saves.wait()
            if due.has_commands:
                self._take_commands()
            if due.signal or due.is_late:
                self._leave(due.signal)
            if due.is_timed and not due.is_writing:
                with self._timers.timing_save():
                    saves.for_resume(self._draft(), in_background=self.args.save_async)

    def _take_commands(self) -> None:
        if (resume := self._resume) and resume.is_rollback:
            # After a kill they would wait for the fault, which might not come again.
            self._saves.wait()
            step = resume.checkpoint.step
            if self._ranks.from_leader(lambda: all(s.step <= step for s in self._store.saves())):
                self._saves.for_resume(self._draft())
        self._commands.take(self._redoing.first_free_step())

    def _pass_fork_point(self) -> None:
        """Save, so that no later attempt has to be like the parent."""
        step = self.state.global_step
        self._saves.wait()
        if self._ranks.from_leader(lambda: all(s.step != step for s in self._store.saves())):
            self._saves.for_resume(self._draft())
        if self._driver.is_as_parent:
            with self._journal.muted():  # callbacks take down what they are about to set up again
                self.bus.publish(events.TrainEnded(step=step))
            raise AtForkPoint

    def _due(self) -> Due:
        """Return what this rank alone would do now. Even a late attempt has to take a step."""
        now, received = monotonic(), self._signals.received
        return Due(
            signal=received[0] if received else 0,
            is_late=now >= self._timers.deadline and self.state.global_step > self._first_step,
            is_timed=now - self._saves.left_at >= self._timers.save_interval,
            is_writing=self._saves.is_writing(),
            has_commands=self._commands.are_waiting(),
        )

    def _agree(self, *, has_logged: bool = False) -> bool:
        """Settle with the other ranks on what is due. Tell whether they have logged alike."""
        if self._ranks.size == 1:
            return True
        self._agreed, logged_alike = agree(
            self._ranks, self._hooks, self._driver, self._due(), has_logged=has_logged
        )
        return logged_alike

    # Saving

    def _save(self) -> None:
        self._saves.wait()
        if isinstance(self._driver, OwnLoop) and self._driver.would_spoil_best():
            self._hooks.set_flags(should_save=False)
            self._saves.for_resume(self._draft(), in_background=self.args.save_async)
        else:
            self._write_checkpoint()
            self._saves.announce()

    def _write_checkpoint(self) -> None:
        step, best = self.state.global_step, self._saves.best_name()
        states = self._callbacks.export(for_next_save=True).states
        self.bus.publish(
            events.SaveBegan(step=step, stateful_callbacks=states, best_checkpoint=best)
        )
        self._saves.checkpoint(self._draft("save"))

    def _draft(self, pending: Pending = None) -> Draft:
        if pending != "evaluation":
            self._stopwatch.report()
        draft = Draft(self._ranks, self.state.global_step, self._journal.bookmark(), pending)
        draft.record |= {
            "stop_requested": self._stop_is_requested(),
            "arguments": self._arguments,
            "environment": self._environment,
        }
        self._check.save(draft)
        for part in self._parts:
            part.save(draft)
        draft.close()
        return draft

    def _check_storable(self) -> None:
        """Find out before the first step, not hours later, that a save would fail."""
        self._callbacks.export()
        if self._is_resumable() and self._is_lasting:
            for part in self._parts:
                part.check_storable()
            Contents.of_weights({name: v for name, v in self._weights().items() if is_tensor(v)})

    def _is_resumable(self) -> bool:
        return self.args.save_strategy != "no" or self._timers.are_set

    def _weights(self) -> dict[str, Any]:
        return {name: array for part in self._parts for name, array in part.weights().items()}

    def _digest_weights(self) -> int:
        return digests.of_weights(
            {k: v for part in self._parts for k, v in part.digested().items()}
        )

    # Stopping

    def _stop_is_requested(self) -> bool:
        """Tell whether a callback has asked to stop. Reaching `max_steps` is no such request."""
        if not self._hooks.control.should_training_stop:
            return False
        is_requested = not is_at_limit(self.state) or stop_was_requested(self.control)
        return is_requested and not self._redoing.has_latest_step()

    def _leave(self, signal_number: int, draft: Draft | None = None) -> NoReturn:
        """Save, and stop for that signal; or for the time limit, if it is 0."""
        try:
            self._saves.wait()
            outcome = f"is saved as {self._saves.for_resume(draft or self._draft())}"
        except UnstorableError as error:
            outcome = f"is not saved. {error}".rstrip(".")
        self._stop(signal_number, f"step {self.state.global_step} {outcome}")

    def _after_skip(self, _: events.RowSkipped) -> None:
        if received := self._signals.received:
            self._stop(
                received[0], "nothing is saved, since the signal itself may have failed a row"
            )

    def _stop(self, signal_number: int, outcome: str) -> NoReturn:
        self._check.conclude()
        for callback in self._hooks.handler.callbacks:
            if isinstance(callback, ProgressCallback):
                callback._close_bars()
        cause = signal.Signals(signal_number).name if signal_number else TIME_LIMIT
        logger.warning(
            f"Stopping for {'the ' * (cause == TIME_LIMIT)}{cause}: {outcome}. "
            'Train with resume_from_checkpoint="auto" to go on.'
        )
        raise Interruption(cause)

    def _leave_resume_point(self, *, has_changed: bool = False) -> None:
        """Make sure that a save of the last step outlives the run, so that a rerun takes none.

        *has_changed* says that the parts are no longer what a save of this step would have.
        """
        if self._redoing.has_next_step():
            return
        saves, store = self._saves, self._store
        saves.wait()
        lasting = {save.step for save in set(store.saves()) - set(saves.surplus_at_end())}
        # Only an exact resume repeats the hooks after a checkpoint, and a stop they asked for.
        is_exact = self.args.restore_callback_states_from_checkpoint is None
        loses_stop = not is_exact and self._stop_is_requested() and not saves.stop_is_saved
        is_needed = has_changed or loses_stop or self.state.global_step not in lasting
        is_wanted = self._is_resumable() or self._redoing.fork or store.resume_saves()
        if self._ranks.from_leader(lambda: is_needed and is_wanted):
            saves.for_resume(self._draft())
        saves.delete(store.resume_saves()[:-1])

    def _end(self) -> None:
        """Load the best model if that was asked for, and close the history."""
        self._redoing.require_done()
        if self._has_folder:
            self._check.conclude()
            self._saves.wait()
            if self.args.load_best_model_at_end and (
                path := best_folder(self._hooks.fold, self._store.folder)
            ):
                self._driver.go_back_to_best(path, partial(self._load_best, path))
                self.bus.publish(events.BestModelLoaded(name=path.name))
            self._ranks.from_leader(lambda: self._saves.delete(self._saves.surplus_at_end()))
        self.bus.publish(events.TrainEnded(step=self.state.global_step))

    def _load_best(self, path: Path) -> None:
        best = self._ranks.from_leader(lambda: Checkpoint(path).verify(rank=0))
        best = self._mirroring.share(best)
        for part in self._parts:
            self._ranks.from_each(partial(part.load_best, best))
