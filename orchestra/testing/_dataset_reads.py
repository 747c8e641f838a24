"""Reads a new copy of a pipeline, on any number of workers and from any saved place."""

import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs

from orchestra.dataset import Dataset, DictIterator, WaitedDSCallback
from orchestra.dataset.internal import INLINE, Node, Parallelism, RowWork
from orchestra.lifecycle import set_seed
from orchestra.testing._snapshots import Camera, Snapshot

EPOCHS = 3


class Answer(NamedTuple):
    """What one request gave. Epochs and rows count from 0."""

    epoch: int
    index_in_epoch: int
    row: dict[str, Snapshot] | None
    """None at the end of an epoch."""
    error: Exception | None = None


@attrs.frozen
class Reader:
    factory: Callable[[], Dataset]
    most_rows: int
    seed: int
    stage: int = -1
    """The index in `Node.walk` of the stage whose rows are read."""

    def plan(self) -> Node:
        set_seed(self.seed)
        return list(self.factory()._plan.walk())[self.stage]

    def read(self, workers: int = 0) -> list[Answer]:
        answers: list[Answer] = []
        with self._iterator(workers) as iterator:
            self._extend(answers, iterator)
        return answers

    def read_with_resume(self, cut: int, before: int, after: int) -> list[Answer]:
        """Make *cut* requests on *before* workers, and the rest in a new pipeline on *after*."""
        answers: list[Answer] = []
        with self._iterator(before) as iterator:
            self._extend(answers, iterator, cut)
            if answers and answers[-1].error:
                return answers
            state = json.loads(json.dumps(iterator.state_dict()))
        with self._iterator(after) as iterator:
            try:
                iterator.load_state_dict(state)
            except Exception as error:
                return [*answers, Answer(*_next_place(answers), None, error)]
            self._extend(answers, iterator)
        return answers

    def _iterator(self, workers: int) -> DictIterator:
        plan = self.plan()
        for callback in (each for stage in plan.walk() for each in stage.callbacks()):
            if isinstance(callback, WaitedDSCallback):  # no training is going to signal it
                callback._signals.release()
        return Dataset(_on_workers(plan, workers, plan.has_callbacks())).create_dict_iterator()

    def _extend(self, answers: list[Answer], rows: Iterator[Any], count: int | None = None) -> None:
        camera = Camera()
        while len(answers) != count:
            epoch, index = _next_place(answers)
            if epoch == EPOCHS or len(answers) - epoch == self.most_rows:
                return
            try:
                row = next(rows, None)
            except Exception as error:
                answers.append(Answer(epoch, index, None, error))
                return
            taken = None if row is None else {name: camera.take(v) for name, v in row.items()}
            answers.append(Answer(epoch, index, taken))


def takes_workers(plan: Node) -> bool:
    """Tell whether the number of workers changes how *plan* is read."""
    return any(_may_move(stage, plan.has_callbacks()) for stage in plan.walk())


def _next_place(answers: list[Answer]) -> tuple[int, int]:
    if not answers:
        return 0, 0
    last = answers[-1]
    return (last.epoch + 1, 0) if last.row is None else (last.epoch, last.index_in_epoch + 1)


def _on_workers(node: Node, count: int, has_callbacks: bool) -> Node:
    stage: Any = node.rebuilt(lambda each: _on_workers(each, count, has_callbacks))
    if not _may_move(stage, has_callbacks):
        return stage  # type: ignore[no-any-return]
    threads = stage.parallelism.threads or (isinstance(stage, RowWork) and stage.is_builtin())
    moved: Node = attrs.evolve(
        stage, parallelism=Parallelism(count, threads) if count > 1 else INLINE
    )
    return moved


def _may_move(stage: Node, has_callbacks: bool) -> bool:
    """Any function may read what a callback sets, unless its workers have declared it pure."""
    parallelism = getattr(stage, "parallelism", None)
    return parallelism is not None and (parallelism.workers != 0 or not has_callbacks)
