"""The feedback of one iterator: its knobs and the hooks of its maps, and their saved state."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from orchestra import events
from orchestra.core import RunContext
from orchestra.dataset._context import Context, describe
from orchestra.dataset._feedback import survey
from orchestra.dataset._feedback.hooks import HookFailed, MapHooks, PipelineHooks
from orchestra.dataset._feedback.knob import KnobSchedule, KnobUse
from orchestra.dataset._global_rng import GlobalRng, preserve_rng
from orchestra.dataset._plan import Node
from orchestra.dataset._stages.map import Map
from orchestra.errors import PipelineError

_NO_HOOKS_YET = {"in_epoch": False, "places": [], "callbacks": []}


class Feedback:
    """It outlives the cursors, which a restore opens anew."""

    def __init__(
        self,
        plan: Node,
        bus: events.EventBus | None,
        *,
        seeds_globals: bool,
        other_knobs: Sequence[KnobUse],
    ) -> None:
        self._maps = {
            id(node): MapHooks(node.hooks, skips_errors=node.skips_errors)
            for node in plan.walk()
            if isinstance(node, Map) and node.hooks
        }
        self._hooks = PipelineHooks(self._maps.values())
        self._paces = survey.paces(plan)
        self._preserve_rng = preserve_rng() if self._maps and seeds_globals else None
        self._seed = 0
        uses = [*plan.all_knob_uses(), *other_knobs]
        self.has_knobs = bool(uses)
        self.knobs = KnobSchedule(uses, bus)

    def join(self, context: Context) -> None:
        context.hooks, context.paces, self._seed = self._maps, self._paces, context.seed

    def begin_epoch(self, index: int) -> None:
        with self._calling("begin", index):
            self._hooks.begin_epoch(index)

    def end_epoch(self, index: int) -> None:
        with self._calling("end", index):
            self._hooks.end_epoch()

    def end(self) -> None:
        self.knobs.stop_listening()
        with self._calling("stop", 0):
            self._hooks.end()

    def cancel(self) -> None:
        self._hooks.cancel()

    def state(self) -> dict[str, Any]:
        return {
            **({"hooks": self._hooks.state()} if self._maps else {}),
            **({"knobs": self.knobs.state()} if self.has_knobs else {}),
        }

    def resume(self, state: dict[str, Any], epoch: int) -> None:
        """Repeat the begin hooks, for what they set up, and undo whatever else they did."""
        self.restore_values(state)
        self.knobs.stop_listening()
        with self._calling("begin", epoch):
            self._hooks.resume(state.get("hooks", _NO_HOOKS_YET))
        self.knobs.listen()
        self.restore_values(state)

    def restore_values(self, state: dict[str, Any], live: RunContext | None = None) -> None:
        """Put back the knobs, the exported state and the signals, but no place or counter."""
        self._hooks.restore_callbacks(state.get("hooks", _NO_HOOKS_YET), live)
        if "knobs" in state:
            self.knobs.restore(state["knobs"])

    @contextmanager
    def _calling(self, occasion: str, epoch: int) -> Iterator[None]:
        try:
            with self._preserve_rng or nullcontext():
                if self._preserve_rng:
                    GlobalRng(self._seed, f"callbacks {occasion}", 1).seed_call(epoch, 0)
                yield
        except HookFailed as failed:
            raise PipelineError(f"{failed.hook} raised {describe(failed.error)}") from failed.error
