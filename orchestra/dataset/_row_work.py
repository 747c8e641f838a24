"""The nodes whose work is done row by row, and where that may happen."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Literal

import attrs

from orchestra.dataset._context import Context
from orchestra.dataset._drought import Drought
from orchestra.dataset._plan import Cursor, Node
from orchestra.dataset._step_cursor import StepCursor
from orchestra.dataset._steps import Step
from orchestra.dataset._tuning.worker_settings import WorkerSettings


@attrs.frozen
class Parallelism:
    """Where a stage may run. With no workers, that is on the consumer's thread."""

    workers: int | Literal["auto"] = 0
    threads: bool = False

    def worker_settings(
        self, steps: Sequence[Step], context: Context, *, is_builtin: bool = False
    ) -> WorkerSettings:
        """Return the stage's live settings, and let the profiler and autotune find them."""
        settings = WorkerSettings(
            titles=[step.title for step in steps],
            threads=self.threads or (is_builtin and not self.workers),
            is_pure=is_builtin or self.workers != 0,
            is_auto=self.workers == "auto",
            # On a prefetch thread, inline user code would race with the model's draws.
            least_workers=int(context.is_on_thread and not is_builtin),
            workers=0 if self.workers == "auto" else self.workers,
        )
        context.tunables.append(settings)
        return settings

    def __str__(self) -> str:
        kind = "threads" if self.threads else "processes"
        if self.workers == "auto":
            return f"as many {kind} as prove to help"
        return f"{self.workers} {kind}" if self.workers else ""


INLINE = Parallelism()


class RowWork(Node):
    """A node whose work is a `Step`. Neighbours on the same workers are fused into one task."""

    parallelism: Parallelism

    @abstractmethod
    def open_input(self, context: Context) -> Cursor: ...

    @abstractmethod
    def step(self, context: Context) -> Step: ...

    @abstractmethod
    def may_drop(self) -> bool: ...

    @abstractmethod
    def is_builtin(self) -> bool: ...

    def fused_input(self) -> "RowWork | None":
        previous = next(iter(self.inputs()), None)
        if not (self.parallelism.workers and isinstance(previous, RowWork)):
            return None
        fuses = previous.parallelism == self.parallelism and not previous.may_drop()
        return previous if fuses else None

    def open(self, context: Context) -> Cursor:
        chain: list[RowWork] = [self]
        while previous := chain[0].fused_input():
            chain.insert(0, previous)
        source = chain[0].open_input(context)
        steps = [node.step(context).shared(context.shares.get(id(node))) for node in chain]
        is_builtin = all(node.is_builtin() for node in chain)
        settings = self.parallelism.worker_settings(steps, context, is_builtin=is_builtin)
        pace = context.paces.get(id(self))
        drought = Drought(steps[-1].title, self, context) if self.may_drop() else None
        return StepCursor(source, context, steps, settings, pace, drought=drought)

    def runs_user_code_inline(self) -> bool:
        return not self.is_builtin() and self.parallelism.workers in (0, "auto")

    def placement(self) -> str:
        fused = ", fused with the stage before it" if self.fused_input() else ""
        return f"{self.parallelism}{fused}"

    def resume_cost(self) -> str:
        return "redoes at most one chunk" if self.parallelism.workers else ""
