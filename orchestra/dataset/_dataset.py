"""`Dataset`: an immutable plan, and the operations that make new ones from it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

from orchestra.core import _checks
from orchestra.dataset import _validation, config
from orchestra.dataset._executor import Executor
from orchestra.dataset._iterators import DictIterator, TupleIterator
from orchestra.dataset._plan import Node, takes_rng
from orchestra.dataset._stages.batch import Batch, BatchInfo
from orchestra.dataset._stages.map import Map
from orchestra.dataset._stages.repeat import Repeat
from orchestra.dataset._stages.shuffle import Shuffle
from orchestra.events import EventBus

Names = str | Sequence[str] | None
Workers = int | Literal["auto"] | None


class Dataset:
    """A pipeline. Each operation returns a new one, reads no rows and calls no user code."""

    def __init__(self, plan: Node) -> None:
        self._plan = plan

    def shuffle(self, buffer_size: int) -> "Dataset":
        """Draw each row at random from the next *buffer_size*; every pass has another order."""
        return Dataset(Shuffle(self._plan, _checks.whole("buffer_size", buffer_size, 2)))

    def repeat(self, count: int | None = None) -> "Dataset":
        """Go over the rows *count* times in each epoch. None or -1 is endless."""
        times = -1 if count is None else _validation.count_or_endless("count", count)
        return Dataset(Repeat(self._plan, None if times == -1 else times))

    def map(
        self,
        operations: Callable[..., Any] | Sequence[Callable[..., Any]],
        input_columns: Names = None,
        output_columns: Names = None,
        num_parallel_workers: Workers = None,
    ) -> "Dataset":
        """Apply a function, or several in turn, to each row.

        It gets an array for each of *input_columns* (by default the first column alone), and
        returns a value or a tuple of values. If it has a keyword-only `rng` parameter, that is a
        NumPy `Generator` which depends only on the seed, the epoch, this stage and the row.
        """
        functions = tuple(operations) if isinstance(operations, list | tuple) else (operations,)
        if not functions or not all(map(callable, functions)):
            raise TypeError(
                f"operations must be a callable or a list of them, but got {operations!r}."
            )
        _validation.workers(num_parallel_workers)
        inputs = _validation.names("input_columns", input_columns)
        outputs = _validation.names("output_columns", output_columns)
        return Dataset(Map(self._plan, functions, inputs, outputs))

    def batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: Workers = None,
        per_batch_map: Callable[..., Any] | None = None,
        input_columns: Names = None,
        output_columns: Names = None,
    ) -> "Dataset":
        """Stack consecutive rows on a new first axis. A batch never spans two passes.

        `per_batch_map(column, ..., info)` runs before stacking, on a list of arrays for each of
        *input_columns* (by default all), and returns such a list for each output column.
        """
        if not callable(batch_size):
            batch_size = _checks.whole("batch_size", batch_size, 1)
        _checks.flag("drop_remainder", drop_remainder)
        _validation.workers(num_parallel_workers)
        inputs = _validation.names("input_columns", input_columns)
        outputs = _validation.names("output_columns", output_columns)
        if per_batch_map is not None:
            _check_per_batch_map(per_batch_map, inputs)
        elif inputs or outputs:
            raise ValueError(
                "input_columns and output_columns say what a per_batch_map takes and returns. "
                "Give one, or leave them out."
            )
        if callable(batch_size) and not _can_take(batch_size, 1):
            raise ValueError("A callable batch_size must take one argument, a BatchInfo.")
        return Dataset(
            Batch(self._plan, batch_size, drop_remainder, per_batch_map, inputs, outputs)
        )

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = True, *, bus: EventBus | None = None
    ) -> DictIterator:
        """Return an iterator of `{name: array}`, which publishes its events on *bus*."""
        epochs = _validation.count_or_endless("num_epochs", num_epochs)
        return DictIterator(self._executor(bus), epochs)

    def create_tuple_iterator(
        self,
        columns: Names = None,
        num_epochs: int = -1,
        output_numpy: bool = True,
        *,
        bus: EventBus | None = None,
    ) -> TupleIterator:
        """Return an iterator of lists of arrays, which publishes its events on *bus*."""
        epochs = _validation.count_or_endless("num_epochs", num_epochs)
        return TupleIterator(self._executor(bus), epochs, _validation.names("columns", columns))

    def get_dataset_size(self) -> int:
        """Return the number of rows in the first epoch, reading it if nothing else tells."""
        if (size := self._plan.size()) is not None:
            return size
        if self._plan.is_endless():
            raise ValueError("An endless dataset has no size. Ask before the repeat().")
        return sum(1 for _ in self)

    def __iter__(self) -> TupleIterator:
        return self.create_tuple_iterator(num_epochs=1)

    def __len__(self) -> int:
        if (size := self._plan.size()) is None:
            raise TypeError(
                "This dataset's length is not known without reading it. "
                "get_dataset_size() counts the rows of one that ends."
            )
        return size

    def __bool__(self) -> bool:
        return True

    def _executor(self, bus: EventBus | None) -> Executor:
        if not isinstance(bus, EventBus | None):
            raise TypeError(f"bus must be an orchestra.EventBus, but got {bus!r}.")
        return Executor(self._plan, config._iterator_seed(), bus)


def _check_per_batch_map(function: Callable[..., Any], inputs: tuple[str, ...] | None) -> None:
    if not callable(function):
        raise TypeError(f"per_batch_map must be a callable, but got {function!r}.")
    if not _can_take(function, len(inputs) + 1 if inputs else None):
        columns = ", ".join(inputs) if inputs else "one list for each column"
        raise ValueError(f"per_batch_map must take the arguments ({columns}, batch_info).")


def _can_take(function: Callable[..., Any], count: int | None) -> bool:
    """Tell whether it takes *count* positional arguments; with None, some number above one."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # many built-ins have no signature
        return True
    keywords = {"rng": None} if takes_rng(function) else {}
    for each in range(2, len(signature.parameters) + 2) if count is None else [count]:
        try:
            signature.bind(*[None] * each, **keywords)
        except TypeError:
            continue
        return True
    return False
