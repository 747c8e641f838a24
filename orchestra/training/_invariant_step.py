"""A step under `rank_invariant`: each batch has its own draws, and leaves nothing behind."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from orchestra import events
from orchestra.callbacks import HookAdapter
from orchestra.codec import Number, is_tensor
from orchestra.core import TrainingArguments
from orchestra.lifecycle import StepOrders, listed
from orchestra.rng import global_rng, rng_keys
from orchestra.state import Search, digests
from orchestra.support import logger
from orchestra.training._batches import Feed, SizedBatch, Weights
from orchestra.training._guard import Guard
from orchestra.training._model import TrainedModel
from orchestra.training._step import Step

_STEPS_BETWEEN_SEARCHES = 500
_NOTES = re.compile(r"\.deprecation_warnings\b|\.problem_type$")
"""Transformers sets these at any first batch, and to the same on every rank."""
_OF_ONE_RANK = {
    "on_step_begin": {"batch"},
    "on_substep_end": {"batch", "outputs", "loss"},
    "on_pre_optimizer_step": {"batch", "outputs"},
    "on_optimizer_step": {"batch", "outputs"},
    "on_step_end": {"batch", "outputs"},
}


def seed_for(args: TrainingArguments, *place: int | str) -> int:
    """Return a seed for a place in the run, which is the same whichever rank comes there."""
    return rng_keys.derive_int(args.seed, *place, bits=32)


class InvariantStep(Step):
    def __init__(
        self, hooks: HookAdapter, model: TrainedModel, feed: Feed, orders: StepOrders
    ) -> None:
        super().__init__(hooks, model, feed, orders)
        assert model.backend._ranks
        self._ranks = model.backend._ranks
        self._is_first, self._found = True, dict[str, None]()
        self._search: Search | None = None
        self._told: set[str] = set()
        _warn_of_hooks_that_see_one_rank(hooks.handler.callbacks)

    def watch(self, roots: Mapping[str, Any], collator: Any, apart: list[Any]) -> None:
        """Look for what batches leave in these objects: at the first step, and now and then."""
        self._roots, self._apart = roots, apart

        def before_fetch() -> None:
            self._search = self._search_of({"data_collator": collator})

        self._orders.before_fetch.append(before_fetch)
        self._orders.after_fetch.append(lambda _: self._note(self._search))

    def take(self, batches: list[SizedBatch]) -> bool:
        self._as_fetched = self._traits_for_hooks(batches[0][0])
        return super().take(batches)

    def _accumulate(self, step: int, weights: Weights) -> Number | None:
        """Hooks are called as in one process, though most of the batches are other ranks'."""
        backend, args, group = self._backend, self._hooks.args, self._ranks.process_group
        self._refuse_edited_batch()
        backend.step_label_count, count = weights.label_count, self._feed.last_round
        own = zip(self.batches, weights.shares, strict=True)
        for index in range(count):
            if index:
                self._end_substep(step, index)
            if index % group.size == 0:
                (batch, size), share = next(own)
                self._ranks.closes_step = index + group.size >= count
                with self._watching(is_first_round=not index):
                    global_rng.reseed(seed_for(args, "batch", step, index + group.rank))
                    self.loss = backend.accumulate(batch, share)
                self._batch = batch if size else None
        global_rng.reseed(seed_for(args, "update", step))
        self._object_to_findings(step)
        return self._ranks.mean_loss(self.loss)

    def _is_rejected(self, guard: Guard, step: int, norm: Number | None) -> bool:
        """Every rank measures the norm, whichever of them has hooks that may have changed it."""
        return super()._is_rejected(guard, step, None)

    def _end_substep(self, step: int, index: int) -> None:
        """Another rank may have run the next batch already, so a hook must not affect that."""
        search = None
        if self._hooks.has_substep_listeners():
            global_rng.reseed(seed_for(self._hooks.args, "substep", step, index))
            search = self._search_of(self._roots) if index == 1 else None
        self._publish(events.SubstepEnded(step=step))
        self._note(search, " (in on_substep_end)")

    @contextmanager
    def _watching(self, *, is_first_round: bool) -> Iterator[None]:
        search = self._search_of(self._roots) if is_first_round else None
        logs = len(self._fold.state.log_history)
        yield
        self._note(search)
        if len(self._fold.state.log_history) != logs:
            self._found["the logs (call log() from a hook instead)"] = None

    def _is_searching(self) -> bool:
        return self._is_first or (self._fold.state.global_step + 1) % _STEPS_BETWEEN_SEARCHES == 0

    def _search_of(self, roots: Mapping[str, Any]) -> Search | None:
        if not self._is_searching():
            return None
        unread = () if self._is_first else self._model.parameters()  # they are most of the cost
        return Search(roots, [], [*self._apart, *unread], self._hooks.args.output_dir)

    def _note(self, search: Search | None, where: str = "") -> None:
        if search and (changes := search.changes()):
            slots = [each for each in changes.data + changes.links if _may_be_carried_on(each)]
            paths = [each.path for each in slots] + changes.lost
            self._found |= {path + where: None for path in paths if not _NOTES.search(path)}

    def _object_to_findings(self, step: int) -> None:
        if not self._is_searching():
            return
        of_ranks = self._ranks.process_group.from_each(lambda: self._found)
        if news := list({path: 0 for each in of_ranks for path in each if path not in self._told}):
            problem = (
                f"a batch has changed {listed(news)}, and a rank sees only its own batches. Keep "
                "nothing from one batch to the next. If no later result depends on these, say so "
                "with orchestra.mark_as_cache()."
            )
            if self._is_first:
                raise ValueError(f"rank_invariant cannot hold: {problem}")
            logger.warning(f"rank_invariant may not have held up to step {step}: {problem}")
        self._told.update(news)
        self._is_first = False

    def _traits_for_hooks(self, batch: Any) -> Any:
        if "batch" not in self._hooks.handler._step_keywords["on_step_begin"]:
            return None
        columns = batch.values() if isinstance(batch, Mapping) else [batch]
        # A digest leaves out the values on a device.
        return digests.of_batch(batch), [(id(v), v._version) for v in columns if is_tensor(v)]

    def _refuse_edited_batch(self) -> None:
        if self._as_fetched not in (None, self._traits_for_hooks(self.batches[0][0])):
            raise ValueError(
                "rank_invariant cannot hold: an on_step_begin hook has changed the batch, and it "
                "gets only each rank's first. Do that in the collator or in compute_loss."
            )


def _may_be_carried_on(slot: Any) -> bool:
    """A tensor with a graph is of this pass alone, as a weight that is computed from others is."""
    is_of_this_pass = is_tensor(slot.value) and slot.value.grad_fn is not None
    return not (is_of_this_pass or slot.step[0] == "itself" or slot.path.endswith(".training"))


def _warn_of_hooks_that_see_one_rank(callbacks: list[Any]) -> None:
    for callback in callbacks:
        for hook, keywords in _OF_ONE_RANK.items():
            method = getattr(callback, hook, None)
            named = keywords.intersection(inspect.signature(method).parameters if method else ())
            if named:
                logger.warning(
                    f"{type(callback).__name__}.{hook} gets only this rank's {min(named)}, so what "
                    "it makes of that depends on the number of ranks, also under rank_invariant."
                )
