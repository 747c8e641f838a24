"""`OwnLoop`: follows a user's loop through its iterators, and leads a resume back to its place.

A script cannot be entered in the middle, so a resume runs it from the top. Until it comes to the
saved place it is *catching up*: iterators yield only the epoch under way, nothing is logged, and
the generators give the draws that they gave at that point before. There all parts are loaded again.
"""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from itertools import islice
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.checkpoint import Contents, checkpoint_name
from orchestra.codec import is_tensor
from orchestra.codec.arrays import fingerprint
from orchestra.dataset.internal import Node
from orchestra.distributed import ProcessGroup
from orchestra.errors import PipelineError, RankError, ResumeError
from orchestra.lifecycle._check import listed
from orchestra.lifecycle._found_state import Found
from orchestra.lifecycle._own_loop import revisiting
from orchestra.lifecycle._own_loop.draws import RepeatedDraws
from orchestra.lifecycle._own_loop.feed import OwnFeed
from orchestra.lifecycle._own_loop.hazards import Layouts, warn_of_hidden_state
from orchestra.lifecycle._own_loop.held_data import HeldData
from orchestra.lifecycle._own_loop.orders import Orders
from orchestra.lifecycle._own_loop.steps import OwnSteps
from orchestra.lifecycle._part import Draft, Driver, Part
from orchestra.lifecycle._provenance import sources_described
from orchestra.lifecycle._rates import has_rates, scaling_steps, torch_optimizers
from orchestra.lifecycle._resume import Resume
from orchestra.lifecycle._signals import Interruption
from orchestra.lifecycle._stopwatch import speed_metrics
from orchestra.lifecycle._user_parts import UserParts
from orchestra.rng import global_rng, rng_keys
from orchestra.state import FoundState, Search
from orchestra.support import checks, logger

if TYPE_CHECKING:
    from orchestra.lifecycle._live_run import LiveRun

_END: Any = object()


@attrs.define(kw_only=True)
class Place:
    """Where the script is. Loops count from 0, in the order in which it begins them."""

    loop: int = -1
    """Which loop over epochs. A loop over steps outside any is one of a single epoch."""
    length: int = 0
    epochs: int = 0
    """How many of its epochs have ended."""
    inner: int = -1
    """Which of the epoch's loops over steps."""
    steps: int = 0
    is_implicit: bool = False
    may_go_on: bool = False
    """Whether that loop has ended for no other reason than its length or a stop."""
    is_planned: bool = True
    """Whether the run's length follows from this loop, as it does if it has been the only one."""
    is_over: bool = False
    """Whether the run's block has ended."""
    is_finished: bool = False
    """Whether no step is left."""


class OwnLoop(Driver, Part):
    format = 2

    def __init__(
        self, run: "LiveRun", hooks: HookAdapter, ranks: ProcessGroup, parts: Mapping[str, Any]
    ) -> None:
        self._run, self._hooks, self._ranks, self._given = run, hooks, ranks, parts
        self._fold, self._publish = hooks.fold, hooks.bus.publish
        self._place = Place()
        self._target: Place | None = None
        """The saved place, while catching up."""
        self._steps = OwnSteps(hooks, ranks)
        self._feeds: dict[int, OwnFeed] = {}
        self._feed: OwnFeed | None = None
        """That of the loop under way."""
        self._held: dict[int, HeldData] = {}
        self._sources: events.SourcesDescribed | None = None
        self._is_open = self._is_saved = self._has_left = self._has_looked = False
        self._is_in_epochs = False
        """Whether the script is in the body of a loop over `epochs`."""
        self._left_open: set[int] = set()
        """The loops over epochs whose iterator may have outlived a `break`, since a name held it.
        The loops over steps that followed have counted as part of that epoch."""
        self._step_count: int | None = None
        self._scales_rates, self._until_exit = False, ExitStack()

    # What the user calls

    def epochs(self, count: int) -> Iterator[int]:
        return self._epochs(checks.whole("The number of epochs", count, 0), is_implicit=False)

    def steps(self, count: int) -> Iterator[int]:
        return self._watched(self._loop(None, None, checks.whole("The number of steps", count, 0)))

    def over(self, data: Any, group: int | None) -> Iterator[Any]:
        if data is None:
            raise TypeError("The data is None. For a loop without data, use run.steps(n).")
        return self._watched(
            self._loop(data, None if group is None else checks.whole("group", group, 1), None)
        )

    def note(self, values: dict[str, Any]) -> None:
        self._require_open()
        if not self._target:
            self._steps.note(values)

    def note_evaluation(self, metrics: dict[str, Any]) -> None:
        self._require_open()
        if not self._target:
            self._steps.note_evaluation(metrics)

    # The loops

    def _epochs(self, count: int, *, is_implicit: bool) -> Iterator[int]:
        self._require_open()
        number = self._place.loop + 1
        self._draws.end(None if self._target and number < self._target.loop else "loop")
        self._end_epoch()
        if self._is_in_epochs:
            self._left_open.add(self._place.loop)
        self._is_in_epochs = False
        place = self._place = Place(
            loop=number, length=count, is_implicit=is_implicit, is_planned=not number
        )
        target, resumes_epoch = self._target, False
        if target and number < target.loop:
            self._draws.begin(f"after {number}")
            return
        if target:
            if (target.loop, target.is_implicit) != (number, is_implicit) and not target.is_over:
                raise self._lost()
            place.epochs, place.is_planned = target.epochs, target.is_planned
            place.steps, place.may_go_on = target.steps, target.may_go_on
            if target.is_over and (target.is_finished or place.epochs >= count or self._stops()):
                self._catch_up_with_end()
                return
            if resumes_epoch := self._fold.progress.in_epoch:
                self._publish(events.EpochResumed(index=self._fold.progress.epoch_index))
            else:
                self._arrive()
                self._warn_of_cut_epoch()
        if not resumes_epoch:
            self._replan(None if number == 0 else -1)
        if not target:  # a save is the last thing that is done at its place
            self._act()
        while resumes_epoch or (place.epochs < count and not self._stops()):
            if not resumes_epoch:
                self._publish(events.EpochBegan(index=self._fold.progress.epoch_index + 1))
            resumes_epoch, place.inner = False, -1
            self._draws.begin("epoch")
            self._is_saved &= is_implicit
            self._is_in_epochs = not is_implicit
            try:
                yield place.epochs
            except GeneratorExit:  # a break
                if self._is_open and place is self._place:
                    self._is_in_epochs = False
                    self._draws.begin(f"after {number}")
                raise
            self._require_current(place is self._place)
            if self._target:
                raise self._lost()
            self._end_epoch()
            self._act(goes_on=place.epochs < count)
        self._is_in_epochs = False
        self._leave_resume_point()
        self._draws.begin(f"after {number}")
        self._is_saved = False

    def _loop(self, data: Any, group: int | None, count: int | None) -> Iterator[Any]:
        self._require_open()
        if self._is_in_epochs:
            yield from self._inner_loop(data, group, count)
        elif not (self._target and self._place.loop in self._left_open):
            for _ in self._epochs(self._implicit_epochs(count), is_implicit=True):
                yield from self._inner_loop(data, group, count)

    def _implicit_epochs(self, count: int | None) -> int:
        """Steps that are added to a loop whose epoch has ended make a further one."""
        target = self._target
        if not (target and target.is_implicit and target.loop == self._place.loop + 1):
            return 1
        is_longer = target.may_go_on and target.steps < (count or 0) and not self._stops()
        return max(target.length, target.epochs + is_longer)

    def _inner_loop(self, data: Any, group: int | None, count: int | None) -> Iterator[Any]:
        self._draws.end(f"epoch, before {self._place.inner + 1}")
        self._end_inner_loop()
        place, target = self._place, self._target
        number = place.inner = place.inner + 1
        if target and number < target.inner:
            self._draws.begin(f"epoch, after {number}")
            return
        place.steps, place.may_go_on = place.steps if target or place.is_implicit else 0, False
        place.is_planned &= number == 0
        if target and self._run._resume and _is_plain_sequence(data):
            self._user_parts.load(self._run._resume)  # it may be a part, which was shuffled again
        self._draws.begin_loop()
        self._step_count = count
        items = (
            iter(range(place.steps + 1, count + 1))
            if count is not None
            else self._open(data, group)
        )
        if target:
            self._arrive()
        held = self._held.setdefault(number, HeldData())
        held.open(data, is_resumed=bool(target))
        left = place.length - place.epochs
        is_known = place.is_planned and self._step_count is not None
        self._replan(self._step - place.steps + (self._step_count or 0) * left if is_known else -1)
        if not target:
            self._act()
        orders = self._run._orders
        while not (self._stops() or self._hooks.control.should_epoch_stop):
            for prepare in orders.before_fetch:
                prepare()
            asked_at = perf_counter()
            item: Any = next(items, _END)
            self._run._stopwatch.note_wait(asked_at, for_step=item is not _END)
            for settle in orders.after_fetch:
                settle(item is not _END)
            if item is _END:
                break
            self._scale_rates()
            if held.wrong is not None:
                self._object_to(held)
            self._is_saved = False
            if data is None:
                self._steps.begin(None, [])
            else:
                self._steps.begin(item, [item] if group is None else item)
            self._steps.scale_rate(orders.lr_scale)
            try:
                if not orders.skips:
                    yield item
            except GeneratorExit:  # a break
                is_current = place is self._place and number == place.inner
                if self._is_open and is_current and self._steps.is_under_way:
                    self._draws.begin(f"epoch, after {number}")
                raise
            self._require_current(place is self._place and number == place.inner)
            self._end_step()
            self._act(goes_on=True)
        place.may_go_on = count is not None and not self._hooks.control.should_epoch_stop
        if self._stops():  # before the epoch's last lines, so that a longer run can go on from here
            self._leave_resume_point()
        self._end_inner_loop()
        self._draws.begin(f"epoch, after {number}")
        self._is_saved &= place.is_implicit

    def _open(self, data: Any, group: int | None) -> Iterator[Any]:
        number, epoch = self._place.inner, self._fold.progress.epoch_index
        seed = rng_keys.derive_int(self._seed, "loop", number, bits=32) if number else self._seed
        feed = self._feeds.setdefault(number, OwnFeed())
        executor = feed.open(
            data,
            seed,
            self._hooks.bus,
            epoch=epoch,
            is_resumed=bool(self._target),
            parts=list(self._user_parts.live.objects().values()),
        )
        self._feed, self._hooks.handler.train_dataloader = feed, data
        size = executor.plan.size()
        self._step_count = size and -(-size // (group or 1))
        if self._ranks.leads:
            described = sources_described(executor.sources, feed.unit, self._run._store.folder)
            if described != self._sources:
                self._sources = described
                self._publish(described)
        return feed.items(epoch, group)

    def _scale_rates(self) -> None:
        if self._run._orders.lr_scale != 1 and not self._scales_rates:
            self._scales_rates = True
            scaling = scaling_steps(self._optimizers, lambda: self._run._orders.lr_scale)
            self._until_exit.enter_context(scaling)

    def _optimizers(self) -> list[Any]:
        """As the parts hold them now, since the loop may have built a new one."""
        named = [*self._given.values(), *self._user_parts.live.objects().values()]
        return torch_optimizers(named)

    def _end_step(self) -> None:
        self._place.steps += 1
        self._steps.end(min(1.0, self._place.steps / self._step_count) if self._step_count else 0.0)

    def _end_inner_loop(self) -> None:
        """After a `break`, the step lasts until the script comes to its next loop."""
        if self._steps.is_under_way:
            self._end_step()
        if self._feed:
            self._feed.leave(self._fold.progress.epoch_index)
            self._held[self._place.inner].leave()
        self._feed = None

    def _end_epoch(self) -> None:
        self._draws.end()
        self._end_inner_loop()
        if self._fold.progress.in_epoch and not self._target:
            index, reached = self._fold.progress.epoch_index, float(self._fold.state.epoch)
            is_complete = reached >= index + 1 or not self._stops()
            self._place.epochs += 1
            self._draws.forget("epoch")
            self._publish(
                events.EpochEnded(
                    index=index, epoch=index + 1.0 if is_complete else reached, complete=is_complete
                )
            )

    def _act(self, *, goes_on: bool = False) -> None:
        if self._steps.evaluations and self._ranks.leads:
            self._hooks.set_flags(should_evaluate=True)
        self._run._act()
        self._steps.evaluations.clear()
        self._steps.has_improved = False
        if not self._settle_stop() and goes_on:
            self._run._between_steps()

    # Length and stops

    @property
    def _step(self) -> int:
        return self._fold.state.global_step

    def _stops(self) -> bool:
        resume = self._target and self._run._resume
        is_requested = resume.stays_stopped if resume else self._run._stop_is_requested()
        return is_requested or 0 < self._hooks.args.max_steps <= self._step

    def _settle_stop(self) -> bool:
        """The flow stops at `state.max_steps`, which here is only a forecast."""
        self._hooks.set_flags(should_training_stop=(stops := self._stops()))
        return stops

    def _replan(self, steps: int | None) -> None:
        """Publish the run's length, as far as it is known. *steps* is -1 if it is not."""
        planned, place, limit = self._fold.progress.planned, self._place, self._hooks.args.max_steps
        steps = planned["max_steps"] if steps is None else steps or -1
        if limit > 0 and (not 0 < steps < limit or self._step >= limit):
            steps = limit
        begun = self._fold.progress.epoch_index + 1 - self._fold.progress.in_epoch
        lengths = {
            "max_steps": steps,
            "num_train_epochs": begun + max(0, place.length - place.epochs),
        }
        if any(planned[name] != value for name, value in lengths.items()):
            self._settle_stop()
            self._publish(events.Replanned(**lengths, train_batch_size=None))

    def _leave_resume_point(self) -> None:
        """What follows a stop runs again in a rerun, so only the first such point is saved."""
        if not self._has_left:
            self._run._leave_resume_point(has_changed=not self._is_saved)
            self._has_left = self._stops()

    # Catching up

    def _arrive(self) -> None:
        self._target, self._is_saved = None, True
        self._run._go_on()
        self._scale_rates()
        self._settle_stop()
        self._run._before_steps()

    def _object_to(self, held: HeldData) -> None:
        """Loading the parts again does not mend data that was made from them."""
        wrong, held.wrong = list(held.wrong or ()), None
        if paths := sorted(set().union(*self._ranks.from_each(lambda: wrong))):
            self._run._check.changed(
                {"training_data": ["as saved", "other"]},
                "This resume is not exact, since the DataLoader has other data than at the save: "
                f"{listed(paths)}. It has been edited, or the code that ran again has made it from "
                "the parts as they were saved. Keep such data in arrays among the parts, and fill "
                "those in place.",
                waits=True,
            )

    def _catch_up_with_end(self) -> None:
        """The save is from the block's end, so what follows the last loop is a repeat too."""
        assert self._target
        self._run._undo_repeats()
        self._last_place = self._target
        self._target = Place(loop=self._place.loop + 1, is_planned=False, is_over=True)
        self._draws.begin(f"after {self._place.loop}")

    def _warn_of_cut_epoch(self) -> None:
        goes_on = self._place.is_implicit and self._place.may_go_on
        if not (self._fold.progress.epoch_complete or goes_on or self._stops()):
            logger.warning(
                "The run was saved after the end of an epoch that a stop had cut short, so it goes "
                "on without the rest of that epoch."
            )

    def _lost(self) -> ResumeError:
        return ResumeError(
            "Cannot resume: the script has not come to the loop in which it was saved. It has to "
            "ask for the same loops in the same order, whatever the parts hold by now."
        )

    def _watched(self, items: Iterator[Any]) -> Iterator[Any]:
        """Warn once if the script counts the steps itself, since a resume cannot restore that."""
        if self._has_looked:
            return items
        self._has_looked = True

        def watched() -> Iterator[Any]:
            for holder in gc.get_referrers(itself()):
                if isinstance(holder, enumerate | islice):
                    logger.warning(
                        f"{type(holder).__name__}() counts from its start again when a resume "
                        "lands inside this loop. If the steps depend on that count, use "
                        "run.state.global_step, or a counter among the parts."
                    )
            yield from items

        itself = weakref.ref(iterator := watched())  # or a break would not close it at once
        return iterator

    def _require_open(self) -> None:
        if not self._is_open:
            raise RuntimeError(
                "This LiveRun is not open. Use it inside `with LiveRun(...) as run:`."
            )

    def _require_current(self, is_current: bool) -> None:
        self._require_open()
        if not is_current:
            raise RuntimeError(
                "This loop has ended, since a later one of the run has begun. Loops over steps "
                "cannot be nested or zipped: write run.batches(zip(first, second)) instead."
            )

    # As the run's driver

    def plan(self) -> dict[str, Any]:
        args = self._hooks.args
        lengths = {
            "max_steps": args.max_steps or -1,
            "num_train_epochs": 0,
            "train_batch_size": None,
        }
        intervals = {
            "logging_steps": int(args.logging_steps),
            "eval_steps": 1,
            "save_steps": int(args.save_steps),
        }
        return lengths | self._fold.progress.planned | intervals

    def seed(self) -> int:
        """Ranks that the script has seeded alike draw alike, and others apart."""
        seed, ranks = self._hooks.args.seed, self._ranks
        are_alike = (
            ranks.size == 1
            or len(set(ranks.from_each(lambda: fingerprint(global_rng.capture()["torch"])))) == 1
        )
        self._seed = seed if are_alike or ranks.leads else ranks.own_seed(seed, "model")
        return self._seed

    def parts(self, callbacks: Part, generators: Part) -> list[Part]:
        self._user_parts = UserParts(self._given, self._ranks.rank)
        self._draws = RepeatedDraws(self._user_parts.live.generators(), Orders(self._given))
        warn_of_hidden_state(list(self._user_parts.live.objects().values()), self._ranks)
        self._steps.offer_to_hooks(self._given, list(self._user_parts.live.objects().values()))
        live = self._user_parts.live
        self._layouts = Layouts(live.objects())
        self.apart = live.everything()
        args = self._hooks.args
        search = Search(live.objects(), self.apart, self._hooks.handler.callbacks, args.output_dir)
        found = Found(FoundState(search), args, self._ranks)
        return [self, self._user_parts, found, callbacks, generators]

    def __enter__(self) -> None:
        if not self._target:
            self._run._before_steps()
        self._is_open, self._began_at = True, perf_counter()
        self._draws.begin("start")

    def __exit__(self, _: object, error: BaseException | None, traceback: object) -> None:
        first_step = self._run._first_step
        if isinstance(error, NameError | ZeroDivisionError) and self._step == first_step > 0:
            error.add_note(
                "A resume may find no step left in a loop, so the code after it cannot count on "
                "variables that its steps set. Keep those among the parts."
            )
        self._is_open = False
        self._until_exit.close()
        with ExitStack() as stack:
            # An error of a ds_end hook is not to hide the one under way.
            stack.enter_context(suppress(PipelineError) if error else nullcontext())
            stack.callback(self._stop_feeds)
            if error:
                return
            self._finish()
        self._steps.warn_of_unheard_evaluations()
        self._run._stopwatch.report()
        speed = speed_metrics("train", self._began_at, 0, self._step - first_step)
        del speed["train_samples_per_second"]
        loss = self._steps.logs.mean_loss()
        self._hooks.log(speed | ({} if loss is None else {"train_loss": loss}), "summary")
        self._run._end()

    def _finish(self) -> None:
        if target := self._target:
            is_lost = not (target.is_over or self._stops())
            if is_lost and self._place.loop >= 0:
                raise self._lost()
            self._place = self._last_place
            self._arrive()
            if not (self._place.is_over or self._place.is_finished):
                logger.warning(
                    f"The block began no loop, so the run stays unfinished at step {self._step}."
                )
                raise Interruption("a block without a loop")  # it only wanted the parts loaded
        elif self._fold.progress.in_epoch:  # by a break, which a rerun must not go past
            self._place.is_finished, self._is_saved = True, False
            # A function that held the iterator may have returned by now.
            if self._is_in_epochs or self._place.inner > 0:
                self._left_open.add(self._place.loop)
        is_broken_off = self._place.is_finished and not target
        self._end_epoch()
        if not self._place.is_over:
            self._place.is_over = True
            self._act()
        if is_broken_off:
            self._leave_resume_point()

    def _stop_feeds(self) -> None:
        for feed in self._feeds.values():
            feed.stop()

    def log(self) -> bool:
        return self._steps.log()

    def evaluate(self) -> None:
        self._steps.evaluate()

    def obstacle_to(self, command: str) -> str | None:
        if command == "evaluate":
            return "a loop with a LiveRun evaluates by its own code."
        if command == "lr_scale" and not any(map(has_rates, self._optimizers())):
            return "none of its parts is a torch optimiser with a learning rate."
        return None

    def knobs(self) -> dict[str, Any] | None:
        opened = [feed.executor for feed in self._feeds.values() if feed.executor]
        found = {n: knob for each in opened for n, knob in each.feedback.knobs.by_name().items()}
        return found if opened or self._place.loop >= 0 else None

    def hold_weights(self) -> Callable[[], None]:
        return revisiting.hold_weights(self._user_parts.live)

    def noting_gradients(self, gradients: dict[str, Any]) -> AbstractContextManager[None]:
        return revisiting.noting_gradients(self._user_parts.live, gradients)

    def would_spoil_best(self) -> bool:
        """The script may change the parts without a step, so the best step's save has to stay."""
        best = self._fold.state.best_model_checkpoint
        is_this_step = best is not None and Path(best).name == checkpoint_name(self._step)
        return is_this_step and not self._steps.has_improved

    def step_batches(self) -> list[Any]:
        return self._steps.batches

    def batch_digest(self) -> int | None:
        return self._steps.batch_digest

    def data_plans(self) -> list[Node]:
        return [feed.executor.plan for feed in self._feeds.values() if feed.executor]

    def agreed_numbers(self) -> list[int]:
        place = self._place
        return [abs(hash((self._step, place.loop, place.epochs, place.inner, place.is_over)))]

    def reconcile(self, are_alike: list[bool]) -> None:
        if not all(are_alike):
            raise RankError(
                "The ranks have come to different places in their loops. Give each the same "
                "number of batches, as DistributedSampler does, and the same loops."
            )

    # As one of the run's parts

    def save(self, draft: Draft) -> None:
        place = self._place
        is_last = place.is_implicit and place.steps == self._step_count
        is_done = self._stops() or is_last or place.epochs >= place.length
        self._layouts.check(self._user_parts.live.current())
        draft.format = 2
        draft.of_rank["loop"] = {
            "place": attrs.asdict(place)
            | {"is_finished": place.is_finished or (is_done and not place.is_over)},
            "steps": self._steps.state(),
            "draws": self._draws.state(),
            "data": {number: feed.state() for number, feed in self._feeds.items()},
            "held": {number: held.state() for number, held in self._held.items()},
            "left_open": sorted(self._left_open),
        }
        draft.common |= Contents.of("loop", draft.of_rank["loop"])
        self._is_saved = True

    def load(self, resume: Resume) -> None:
        path, ranks = resume.checkpoint.path, resume.record.get("ranks", 1)
        if not resume.checkpoint.has("loop"):
            raise ResumeError(
                f"Cannot resume from {path}: a Trainer saved it. Choose another output_dir."
            )
        if ranks != self._ranks.size:
            raise ResumeError(
                f"Cannot resume from {path}: it was saved by {ranks} rank(s), and each has its own "
                f"place in the data. Start as many again, and not {self._ranks.size}."
            )
        state = resume.of_rank()["loop"] if resume.own_file else resume.checkpoint.read("loop")
        self._target = self._last_place = Place(**state["place"])
        self._left_open = set(state["left_open"])
        self._steps.restore(state["steps"])
        self._draws.restore(state["draws"])
        self._feeds = {number: OwnFeed(saved) for number, saved in state["data"].items()}
        self._held = {number: HeldData(saved) for number, saved in state["held"].items()}

    def reload(self, resume: Resume) -> None:
        """Catching up changes nothing of this."""
        self._draws.is_catching_up = self._target is not None


def _is_plain_sequence(data: Any) -> bool:
    """Reading any other data may run code that needs the parts as the epoch's start left them."""
    return isinstance(data, list | tuple | deque | np.ndarray) or is_tensor(data)
