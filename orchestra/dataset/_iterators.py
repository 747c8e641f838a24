"""The iterators that users hold."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, Self, TypeVar

from orchestra.dataset._columns import column_indices
from orchestra.dataset._executor import Executor, check_state, plan_difference
from orchestra.dataset._rows import Rows, only_values
from orchestra.errors import PipelineError, ResumeError

T = TypeVar("T")


class _Iterator(ABC, Generic[T]):
    """One `for` loop reads one epoch. After a `break`, the next loop goes on with the next row."""

    def __init__(self, executor: Executor, num_epochs: int) -> None:
        self._executor = executor
        self._num_epochs = num_epochs
        self._stopped = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if self._stopped:
            raise PipelineError("This iterator was stopped. Create a new one.")
        if 0 < self._num_epochs <= self._executor.epoch:
            raise PipelineError(
                f"Cannot read beyond the specified number of epochs: {self._num_epochs}. "
                "Create the iterator with a larger num_epochs, or with -1 for no limit."
            )
        row = self._executor.next_row()
        if row is None:
            if self._executor.epoch == self._num_epochs:
                self._executor.stop()
            raise StopIteration
        return self._present(row)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last delivered row, with the seed, as JSON data."""
        return self._executor.state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the place where `state_dict` was called, on an iterator of the same plan."""
        saved_plan, executor = check_state(state)["plan"], self._executor
        changed_file = executor.changed_file(state)
        if difference := changed_file or plan_difference(saved_plan, executor.plan.describe()):
            raise ResumeError(
                f"Cannot load this iterator state: {difference}, so the saved place would repeat "
                "or skip rows. Build the pipeline as it was, or start it afresh without the state."
            )
        self._executor.restore(state)
        self._stopped = False

    def stop(self) -> None:
        """End the workers and the callbacks, and let go of the source. `state_dict` still works."""
        self._stopped = True
        self._executor.stop()

    @abstractmethod
    def _present(self, row: Rows) -> T: ...


class DictIterator(_Iterator[dict[str, Any]]):
    """Yields each row as `{name: array}`. `Dataset.create_dict_iterator` makes one."""

    def _present(self, row: Rows) -> dict[str, Any]:
        return dict(zip(row.names, only_values(row), strict=True))


class TupleIterator(_Iterator[list[Any]]):
    """Yields each row as a list of arrays. `Dataset.create_tuple_iterator` makes one."""

    def __init__(self, executor: Executor, num_epochs: int, columns: Sequence[str] | None) -> None:
        super().__init__(executor, num_epochs)
        self._columns = columns

    def _present(self, row: Rows) -> list[Any]:
        found = only_values(row)
        if self._columns is None:
            return found
        return [found[index] for index in column_indices("The iterator", self._columns, row.names)]
