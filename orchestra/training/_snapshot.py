"""`Snapshot`: where a job stands, as the contents of a checkpoint."""

from collections.abc import Callable
from typing import Any, Literal

from orchestra.callbacks.callback_states import Exported
from orchestra.checkpoint._contents import rank_part
from orchestra.checkpoint._staging import Stager
from orchestra.checkpoint._writing import Contents
from orchestra.codec import to_plain
from orchestra.journal import Bookmark
from orchestra.training._job import Job

Pending = Literal["save", "evaluation"] | None
"""What a resume has to do first: all that follows a checkpoint's commit, or an evaluation."""


class Snapshot:
    """It takes at once only what an evaluation can change, so that one before each is cheap."""

    def __init__(self, job: Job, bookmark: Bookmark, exported: Exported, pending: Pending) -> None:
        fold = job.bench.fold
        self._job = job
        self.bookmark = bookmark
        self.step = fold.state.global_step
        self.log_count = len(fold.state.log_history)
        self.stop_is_requested = job.stop_is_requested()
        self._fold = fold.snapshot(logs=False)
        self._feedback = job.feed.executor.feedback.state()
        parts = job.parts()
        self._parts = Contents.of_parts(parts)
        self._own = Contents.of_parts(_own_parts(job, parts, exported))
        self._put_buffers_back: Callable[[], None] = lambda: None
        self._record = {
            "journal": bookmark.to_plain(),
            "save_is_pending": pending == "save",
            "evaluation_is_pending": pending == "evaluation",
            "stop_requested": self.stop_is_requested,
            "arguments": job.arguments,
            "ranks": job.bench.process_group.size,
            "kinds": job.optimization.kinds(),
            "data_identity": job.data_identity,
            "gradient_norm": job.loop.gradient_norm,
            "callbacks": exported.states,
            "callback_arguments": job.callback_arguments,
        }
        if pending == "evaluation":
            self._own = Stager().staged(self._own)
            self._put_buffers_back = job.bench.backend.hold_buffers()

    def contents(self) -> Contents:
        """Return this rank's files. Their arrays are the job's own, until they are staged."""
        job, process_group = self._job, self._job.bench.process_group
        self._put_buffers_back()
        common = Contents.of_weights(job.bench.backend.weights()) | self._parts
        if process_group.leads:
            data = {**job.feed.executor.state(), **self._feedback}
            common |= Contents.of_record({**self._record, "data": data, "fold": self._whole_fold()})
        return common.of_rank(process_group.rank, process_group.size) | self._own

    def _whole_fold(self) -> dict[str, Any]:
        logs = to_plain(
            self._job.bench.fold.state.log_history[: self.log_count], "state.log_history"
        )
        return {**self._fold, "state": {**self._fold["state"], "log_history": logs}}


def _own_parts(job: Job, parts: dict[str, Any], exported: Exported) -> dict[str, Any]:
    """Rank 0's state lies where that of a single process does. The others each have one part."""
    if job.bench.process_group.leads:
        return {"callbacks": exported.arrays} if exported.arrays else {}
    own = {
        "random": parts["random"],
        "model": parts["optimizer"]["model"],
        "callbacks": exported.states,
        "arrays": exported.arrays,
        "callback_arguments": job.callback_arguments,
    }
    return {rank_part(job.bench.process_group.rank): own}
