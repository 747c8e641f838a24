"""`Dataset`: an immutable plan, and the operations that make new ones from it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import attrs
from numpy.typing import ArrayLike

from orchestra.dataset import _validation, config
from orchestra.dataset._columns import can_take
from orchestra.dataset._executor import Executor
from orchestra.dataset._explain import explanation
from orchestra.dataset._feedback.callbacks import DSCallback, checked_callbacks
from orchestra.dataset._feedback.knob import Knob
from orchestra.dataset._feedback.survey import without_callbacks
from orchestra.dataset._iterators import DictIterator, TupleIterator
from orchestra.dataset._looking import outline, rows_from
from orchestra.dataset._plan import Node
from orchestra.dataset._row_work import INLINE
from orchestra.dataset._sender import Sender
from orchestra.dataset._stages.batch import Batch, BatchSize, check_size
from orchestra.dataset._stages.batch_map import MappedBatch
from orchestra.dataset._stages.bucket import Bucket
from orchestra.dataset._stages.cache import Cache
from orchestra.dataset._stages.combine import Concat, Mix, Zip, stay_aligned
from orchestra.dataset._stages.indexed import IndexedSource
from orchestra.dataset._stages.map import Filter, Function, Map, all_builtin
from orchestra.dataset._stages.mixture import Mixture
from orchestra.dataset._stages.pack_whole import WholePack
from orchestra.dataset._stages.prefetch import Prefetch
from orchestra.dataset._stages.regroup import Pack, Unbatch
from orchestra.dataset._stages.repeat import Repeat
from orchestra.dataset._stages.sample import sampled
from orchestra.dataset._stages.select import Project, Rename, Slice
from orchestra.dataset._stages.shuffle import Shuffle
from orchestra.dataset._stages.split import Split
from orchestra.dataset._stages.stacking import PadValues
from orchestra.dataset._stages.token_batch import TokenBatch
from orchestra.events import EventBus
from orchestra.support import checks, logger, printable

Names = str | Sequence[str] | None
Workers = int | Literal["auto"] | None
Weights = Sequence[float | Knob] | Knob | None
OnError = Literal["raise", "skip"]


class Dataset:
    """A pipeline: a source of rows, and the operations on them. Start from one of the sources.

    A row has named columns, and each value is a NumPy array. Each operation returns a new dataset,
    and reads nothing until you iterate. An *epoch* goes through the whole pipeline once. A *pass*
    goes through one operation's input once, so `repeat(2)` makes two passes in an epoch.

    Examples:
        >>> import orchestra.dataset as ds
        >>> numbers = ds.NumpySlicesDataset([1, 2, 3, 4], shuffle=False)
        >>> [batch.tolist() for [batch] in numbers.map(lambda x: 10 * x).batch(2)]
        [[10, 20], [30, 40]]
    """

    def __init__(self, plan: Node) -> None:
        self._plan = plan

    def shuffle(self, buffer_size: int) -> "Dataset":
        """Draw each row at random from the next *buffer_size*; every pass has another order."""
        return Dataset(Shuffle(self._plan, checks.whole("buffer_size", buffer_size, 2)))

    def sample(
        self, weights: ArrayLike, num_samples: int | None = None, replacement: bool = True
    ) -> "Dataset":
        """Draw *num_samples* rows of an indexable source in each pass, each as its weight says.

        *weights* has a number for each row, in the order that the rows have with `shuffle=False`.
        For classes in balance, give `1 / np.bincount(labels)[labels]`. By default a pass has as
        many rows as the source, or without *replacement*, all whose weight is above 0.
        """
        return Dataset(
            sampled(
                self._plan,
                _validation.row_weights(weights),
                _validation.sample_limit(num_samples),
                replacement=checks.flag("replacement", replacement),
            )
        )

    def repeat(self, count: int | None = None) -> "Dataset":
        """Go over the rows *count* times in each epoch. None or -1 is endless."""
        times = -1 if count is None else _validation.count_or_endless("count", count)
        return Dataset(Repeat(self._plan, None if times == -1 else times))

    def map(
        self,
        operations: Function | Sequence[Function],
        input_columns: Names = None,
        output_columns: Names = None,
        num_parallel_workers: Workers = None,
        *,
        callbacks: DSCallback | Sequence[DSCallback] | None = None,
        knobs: Knob | Sequence[Knob] | None = None,
        python_multiprocessing: bool = True,
        on_error: OnError = "raise",
    ) -> "Dataset":
        """Apply a function, or several in turn, to each row.

        Args:
            operations: A function or a list of them. It gets an array for each input column, and
                returns a value or a tuple. If it has a keyword-only `rng` parameter, that is a
                NumPy `Generator` which depends only on the seed, the epoch, the stage and the row.
            input_columns: The columns that it gets. By default the first column alone.
            output_columns: The names of its results. By default those of the inputs.
            num_parallel_workers: With 2 or more, or `"auto"`, it runs ahead in that many workers.
                It must then remember nothing from one row to the next.
            callbacks: `DSCallback`s to call around each row. The map then uses no workers.
            knobs: `Knob`s, whose values it gets as keywords under their names.
            python_multiprocessing: Whether the workers are processes, or else threads.
            on_error: `"skip"` drops a row for which it raises. By default the iterator raises a
                `PipelineError`.

        Returns:
            A new dataset, with the results in place of the input columns.

        Examples:
            >>> import orchestra.dataset as ds
            >>> pairs = ds.NumpySlicesDataset({"a": [1, 2], "b": [10, 20]}, shuffle=False)
            >>> [int(total) for [total] in pairs.map(lambda a, b: a + b, ["a", "b"], "total")]
            [11, 22]
        """
        functions = _validation.functions("operations", operations)
        threads = not checks.flag("python_multiprocessing", python_multiprocessing)
        hooks = checked_callbacks(callbacks)
        parallelism = _validation.parallelism(
            num_parallel_workers, threads=threads or all_builtin(functions)
        )
        return Dataset(
            Map(
                self._plan,
                functions=functions,
                input_columns=_validation.names("input_columns", input_columns),
                output_columns=_validation.names("output_columns", output_columns),
                parallelism=INLINE if hooks else parallelism,
                hooks=hooks,
                knobs=_validation.knobs(knobs, functions),
                skips_errors=_validation.skips_errors(on_error),
            )
        )

    def map_batches(
        self,
        function: Function,
        input_columns: Names = None,
        output_columns: Names = None,
        num_parallel_workers: Workers = None,
        *,
        batch_size: int = 256,
        python_multiprocessing: bool = True,
    ) -> "Dataset":
        """Apply a vectorised function to *batch_size* stacked rows at a time, and give the rows.

        After a `batch`, it is applied to those batches instead. By default a function of one
        argument gets the first column, and a function of several gets them all.
        """
        size = checks.whole("batch_size", batch_size, 1)
        is_batched = self._plan.is_batched()
        mapped = (self if is_batched else self.batch(size)).map(
            function,
            input_columns,
            output_columns,
            num_parallel_workers,
            python_multiprocessing=python_multiprocessing,
        )
        assert isinstance(mapped._plan, Map)
        plan = attrs.evolve(mapped._plan, takes_all_columns=True)
        return Dataset(plan if is_batched else Unbatch(plan))

    def filter(
        self, predicate: Function, input_columns: Names = None, num_parallel_workers: Workers = None
    ) -> "Dataset":
        """Keep the rows for which *predicate* is true.

        By default a function of one argument gets the first column, and one of several gets all.
        """
        if not callable(predicate):
            raise TypeError(f"predicate must be a callable, but got {predicate!r}.")
        return Dataset(
            Filter(
                self._plan,
                functions=(predicate,),
                input_columns=_validation.names("input_columns", input_columns),
                takes_all_columns=True,
                parallelism=_validation.parallelism(num_parallel_workers),
            )
        )

    def batch(
        self,
        batch_size: BatchSize,
        drop_remainder: bool = False,
        num_parallel_workers: Workers = None,
        per_batch_map: Function | None = None,
        input_columns: Names = None,
        output_columns: Names = None,
    ) -> "Dataset":
        """Stack consecutive rows on a new first axis. A batch never spans two passes.

        Args:
            batch_size: A number, a `Knob`, or a function of a `BatchInfo`.
            drop_remainder: Drop a pass's last batch if it is short.
            num_parallel_workers: The workers for *per_batch_map*.
            per_batch_map: `(column, ..., info)`, which runs before stacking. It gets a list of
                arrays for each input column, and returns such a list for each output column.
            input_columns: The columns that *per_batch_map* gets. By default all.
            output_columns: The names of its results. By default those of the inputs.

        Returns:
            A new dataset, whose rows are the batches.

        Examples:
            >>> import orchestra.dataset as ds
            >>> [x.tolist() for [x] in ds.NumpySlicesDataset([1, 2, 3], shuffle=False).batch(2)]
            [[1, 2], [3]]
        """
        grouping = (
            self._plan,
            _batch_size(batch_size),
            checks.flag("drop_remainder", drop_remainder),
        )
        parallelism = _validation.parallelism(num_parallel_workers)
        inputs = _validation.names("input_columns", input_columns)
        outputs = _validation.names("output_columns", output_columns)
        if per_batch_map is not None:
            _check_per_batch_map(per_batch_map, inputs)
            return Dataset(
                MappedBatch(
                    *grouping,
                    function=per_batch_map,
                    input_columns=inputs,
                    output_columns=outputs,
                    parallelism=parallelism,
                )
            )
        if inputs or outputs:
            raise ValueError(
                "input_columns and output_columns say what a per_batch_map takes and returns. "
                "Give one, or leave them out."
            )
        return Dataset(Batch(*grouping))

    def padded_batch(
        self,
        batch_size: BatchSize,
        pad_values: PadValues = 0,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """As `batch`, with each axis padded at its end to the batch's longest.

        *pad_values* is one value, or a dict by column in which a missing column means 0.
        """
        drops = checks.flag("drop_remainder", drop_remainder)
        fills = _validation.pad_values(pad_values)
        return Dataset(Batch(self._plan, _batch_size(batch_size), drops, fills))

    def bucket_batch_by_length(
        self,
        column_names: str | Sequence[str],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        element_length_function: Callable[..., int] | None = None,
        pad_values: PadValues = 0,
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """Sort rows into buckets by length, and give a padded batch whenever one is full.

        Bucket i holds the lengths from boundary i - 1 up to, but without, boundary i. A row's
        length is that of the first of *column_names*, or what the function makes of them all.
        """
        count = partial(checks.whole, minimum=1)
        boundaries = _validation.numbers("bucket_boundaries", bucket_boundaries, count)
        sizes = _validation.numbers("bucket_batch_sizes", bucket_batch_sizes, count)
        if list(boundaries) != sorted(set(boundaries)) or len(sizes) != len(boundaries) + 1:
            raise ValueError(
                "bucket_boundaries must rise, and bucket_batch_sizes needs one more entry than "
                f"it, but they are {list(boundaries)} and {list(sizes)}."
            )
        if element_length_function is not None:
            _validation.functions("element_length_function", element_length_function)
        return Dataset(
            Bucket(
                self._plan,
                columns=_validation.required_names("column_names", column_names),
                boundaries=boundaries,
                batch_sizes=sizes,
                measure=element_length_function,
                pad_values=_validation.pad_values(pad_values),
                pad_to_boundary=checks.flag("pad_to_bucket_boundary", pad_to_bucket_boundary),
                drop_remainder=checks.flag("drop_remainder", drop_remainder),
            )
        )

    def batch_by_tokens(
        self,
        max_tokens: int,
        column_names: Names = None,
        pad_values: PadValues = 0,
        *,
        sorted_batches: int = 100,
    ) -> "Dataset":
        """Give padded batches whose rows, times their longest length, are at most *max_tokens*.

        A row's length is the longest among *column_names* (by default the first column), and one
        above *max_tokens* is an error. The rows of about *sorted_batches* batches are sorted by
        length together, so that little is padding. Those batches come in a mixed order.
        """
        return Dataset(
            TokenBatch(
                self._plan,
                checks.whole("max_tokens", max_tokens, 1),
                _validation.names("column_names", column_names),
                _validation.pad_values(pad_values),
                checks.whole("sorted_batches", sorted_batches, 1),
            )
        )

    def pack(
        self, length: int, drop_remainder: bool = True, *, whole: bool = False, window: int = 1024
    ) -> "Dataset":
        """Join the rows' sequences end to end, in every column, and cut rows of equal length.

        Args:
            length: The number of tokens in each output row.
            drop_remainder: Drop the tokens that are left over at the end of a pass.
            whole: Keep each document in one pack, unless it is longer than *length*, and pad with
                0. No token is dropped. The new column `position_ids` counts from 0 in each
                document, and `segment_ids` numbers a pack's documents from 1, with 0 for padding.
            window: With *whole*, about this many rows at a time are fitted into packs.

        Returns:
            A new dataset, whose length is not known in advance.

        Examples:
            >>> import orchestra.dataset as ds
            >>> documents = ds.GeneratorDataset([([1, 2, 3],), ([4, 5],)], "ids", shuffle=False)
            >>> [ids.tolist() for [ids] in documents.pack(2)]
            [[1, 2], [3, 4]]
        """
        length, window = checks.whole("length", length, 1), checks.whole("window", window, 1)
        drops = checks.flag("drop_remainder", drop_remainder)
        if checks.flag("whole", whole):
            return Dataset(WholePack(self._plan, length, window))
        return Dataset(Pack(self._plan, length, drops))

    def take(self, count: int) -> "Dataset":
        """Keep the first *count* rows of each pass; -1 keeps all."""
        count = checks.whole("count", count, -1)
        return Dataset(self._plan if count == -1 else Slice(self._plan, 0, count))

    def skip(self, count: int) -> "Dataset":
        """Leave out the first *count* rows of each pass."""
        if checks.whole("count", count, 0) and self._plan.is_shuffled():
            logger.warning(
                "skip() follows a shuffle, so it leaves out other rows in each epoch, and rows "
                "will leak between it and a take(). For parts that stay apart, use split()."
            )
        return Dataset(Slice(self._plan, int(count), None))

    def split(
        self, sizes: Sequence[float], randomize: bool | None = None, *, seed: int = 0
    ) -> tuple["Dataset", ...]:
        """Divide the rows into parts, which hold the same rows in every epoch and every run.

        Args:
            sizes: Counts or fractions that add up to the whole.
            randomize: Deal the rows at random, and not in order. By default that is done if the
                source is shuffled.
            seed: The seed of that deal. The dataset seed has no effect on it.

        Returns:
            A dataset for each size. No two share a row.

        Raises:
            ValueError: The sizes do not add up.

        Examples:
            >>> import orchestra.dataset as ds
            >>> train, held_out = ds.NumpySlicesDataset(list(range(10))).split([0.8, 0.2])
            >>> len(train), len(held_out)
            (8, 2)
        """
        split = Split(
            _validation.numbers("sizes", sizes, _validation.positive),
            None if randomize is None else checks.flag("randomize", randomize),
            checks.whole("seed", seed, 0),
            lambda plan: Dataset(plan).get_dataset_size(),
        )
        if not (split.is_by_count or math.isclose(sum(split.sizes), 1, abs_tol=1e-6)):
            raise ValueError(f"The fractions {list(sizes)} must add up to 1.")
        return tuple(map(Dataset, split.parts(self._plan)))

    def shard(self, num_shards: int, index: int) -> "Dataset":
        """Keep one row in *num_shards*, from row *index* on. Shards need the same seed.

        Straight after an indexable source, the other shards' rows are not even read.
        """
        count = checks.whole("num_shards", num_shards, 1)
        index = checks.whole("index", index, 0, count - 1)
        return Dataset(_sharded(self._plan, count, index))

    def concat(self, *others: "Dataset | Sequence[Dataset]") -> "Dataset":
        """Give these rows and then those of *others*, which have the same columns."""
        # Flat, so that a long chain of additions does not become a deep plan.
        groups = (p.parts if isinstance(p, Concat) else [p] for p in _plans(self, *others))
        return Dataset(Concat(tuple(part for group in groups for part in group)))

    def zip(self, *others: "Dataset | Sequence[Dataset]") -> "Dataset":
        """Put the columns of *others* beside these, row by row, until one of them ends."""
        plans = _plans(self, *others)
        if not stay_aligned(plans):
            logger.warning(
                "zip() pairs rows by their place, but its inputs are shuffled differently or may "
                "skip bad rows. If their rows belong together, zip them in order (shuffle=False), "
                "and shuffle or skip afterwards."
            )
        return Dataset(Zip(plans))

    def mix(
        self,
        others: "Dataset | Sequence[Dataset]",
        weights: Weights = None,
        *,
        until: Literal["all", "first"] = "all",
        num_samples: int | None = None,
    ) -> "Dataset":
        """Draw each row from this dataset or one of the others.

        Args:
            others: One dataset or a list, with the same columns as this one.
            weights: A weight for each dataset, this one first. A `Knob` can stand for one weight,
                or for the list. By default they are equal.
            until: End when `"all"` have run out, or when the `"first"` has.
            num_samples: Give this many rows in each epoch, in just the weights' proportions. A
                dataset that runs out starts again, and each epoch goes on where the last one
                ended. Every dataset then needs a length.

        Returns:
            A new dataset.

        Examples:
            >>> import orchestra.dataset as ds
            >>> web, code = ds.NumpySlicesDataset(["web"]), ds.NumpySlicesDataset(["code"])
            >>> mixture = web.mix(code, [3, 1], num_samples=256)
            >>> [text.item() for [text] in mixture].count("code")
            64
        """
        plans = _plans(self, others)
        if until not in ("all", "first"):
            raise ValueError(f"until must be 'all' or 'first', but got {until!r}.")
        mix = Mix(plans, _validation.weights(weights, len(plans)), until == "first")
        if size := _validation.sample_limit(num_samples):
            if mix.ends_with_first:
                raise ValueError("Both num_samples and until='first' say where it ends. Give one.")
            mix = Mixture(plans, mix.weights, False, size)
        for knob, check in mix.knob_uses():
            assert check is not None
            check(f"The knob {knob.name!r}", knob.value)
        return Dataset(mix)

    def project(self, columns: str | Sequence[str]) -> "Dataset":
        """Keep these columns, in this order."""
        return Dataset(Project(self._plan, _validation.required_names("columns", columns)))

    def rename(
        self, input_columns: str | Sequence[str] | Mapping[str, str], output_columns: Names = None
    ) -> "Dataset":
        """Rename columns, given as two lists or as one dict from old names to new ones."""
        if isinstance(input_columns, Mapping) and output_columns is None:
            return self.rename(list(input_columns), list(input_columns.values()))
        old = _validation.required_names("input_columns", input_columns)
        new = _validation.required_names("output_columns", output_columns)
        if len(old) != len(new):
            raise ValueError(f"Cannot rename {list(old)} to {list(new)}: their numbers differ.")
        return Dataset(Rename(self._plan, {name: new[index] for index, name in enumerate(old)}))

    def cache(self) -> "Dataset":
        """Keep the first pass in memory, and give it in every pass. Shuffle and augment after."""
        if self._plan.is_endless():
            raise ValueError("An endless dataset cannot be cached. Put cache() before repeat().")
        if self._plan.has_feedback():
            raise ValueError(
                "cache() would freeze the rows that a knob or a callback steers. Put it before "
                "the stages that have those."
            )
        return Dataset(Cache(self._plan))

    def prefetch(self, buffer_size: int = 2, *, inline: bool = False) -> "Dataset":
        """Make rows before they are asked for. The rows and their draws stay the same.

        By default a thread makes them, but only if all your code before this stage has workers.
        Otherwise it has no effect. It never has any after a knob or a dataset callback.

        Args:
            buffer_size: How many rows to keep ready. After a `batch`, a row is a batch.
            inline: Use no thread, and make that many rows at once, which speeds up cheap rows.
                Your code needs no workers for this, but it runs early, so it must not read what
                training changes. It has no effect if the source has a `state_dict`.

        Examples:
            >>> import orchestra.dataset as ds
            >>> rows = ds.GeneratorDataset(lambda: iter(range(4)), "x").batch(2)
            >>> [x.tolist() for [x] in rows.prefetch(32, inline=True)]
            [[0, 1], [2, 3]]
        """
        depth = checks.whole("buffer_size", buffer_size, 1)
        return Dataset(Prefetch(self._plan, depth, checks.flag("inline", inline)))

    def explain(self) -> None:
        """Print the plan: what is fused, where each stage runs, and what a resume costs."""
        print(explanation(self._plan))

    def head(self, n: int = 5) -> list[dict[str, Any]]:
        """Return the first *n* rows, each as `{name: array}`. No callback is called.

        They are those of the first epoch under the dataset seed, or without one, under the seed 0.
        """
        return rows_from(self._plan, 0, checks.whole("n", n, 0))

    def row(self, index: int) -> dict[str, Any]:
        """Return one row, in the order of `head`. A negative *index* counts from the end.

        It skips the rows before, which an indexable source does in constant time.
        """
        place = checks.whole("index", index)
        place += self.get_dataset_size() if place < 0 else 0
        if place < 0 or not (rows := rows_from(self._plan, place, 1)):
            raise IndexError(f"There is no row {index}: the dataset has fewer rows.")
        return rows[0]

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = True, *, bus: EventBus | None = None
    ) -> DictIterator:
        """Return an iterator of `{name: array}`, whose place can be saved and restored.

        Args:
            num_epochs: How many epochs it may read; -1 is no limit. One `for` loop reads one.
            output_numpy: Ignored, since values are always NumPy arrays.
            bus: An `EventBus` on which to publish its events.

        Examples:
            >>> import orchestra.dataset as ds
            >>> rows = ds.NumpySlicesDataset({"x": list(range(100))})
            >>> first, second = rows.create_dict_iterator(), rows.create_dict_iterator()
            >>> skipped = next(first)
            >>> second.load_state_dict(first.state_dict())
            >>> next(first) == next(second)
            True
        """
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
        """As `create_dict_iterator`, but each row is a list of the arrays of *columns*, or all."""
        epochs = _validation.count_or_endless("num_epochs", num_epochs)
        return TupleIterator(self._executor(bus), epochs, _validation.names("columns", columns))

    def to_device(self) -> Sender:
        """Return a sender, which runs this pipeline in the background."""
        return Sender(partial(self._executor, None, in_background=True))

    def get_dataset_size(self) -> int:
        """Return the number of rows in the first epoch, reading it if nothing else tells."""
        if (size := self._plan.size()) is not None:
            return size
        if self._plan.is_endless():
            raise ValueError("An endless dataset has no size. Ask before the repeat().")
        counter = Executor(without_callbacks(self._plan), config._iterator_seed(), is_helper=True)
        try:
            return sum(1 for _ in iter(counter.next_row, None))
        finally:
            counter.stop()

    def __repr__(self) -> str:
        return printable(f"<{type(self).__name__} {outline(self._plan)}>")

    def __iter__(self) -> TupleIterator:
        return self.create_tuple_iterator(num_epochs=1)

    def __len__(self) -> int:
        if (size := self._plan.size()) is None:
            raise TypeError(
                "This dataset's length is not known without reading it. "
                "get_dataset_size() counts the rows of one that ends."
            )
        return size

    def __add__(self, other: "Dataset") -> "Dataset":
        return self.concat(other) if isinstance(other, Dataset) else NotImplemented

    def __bool__(self) -> bool:
        return True

    def _executor(self, bus: EventBus | None, *, in_background: bool = False) -> Executor:
        if not isinstance(bus, EventBus | None):
            raise TypeError(f"bus must be an orchestra.EventBus, but got {bus!r}.")
        if config._seed is None and any(map(_is_shuffled_shard, self._plan.walk())):
            logger.warning(
                "This pipeline shards shuffled rows, and has no seed, so its shards will overlap. "
                "Call ds.config.set_seed() with the same seed for each."
            )
        seed, is_seeded = config._iterator_seed(), config._seed is not None
        return Executor(self._plan, seed, bus, in_background=in_background, is_seeded=is_seeded)


def _check_per_batch_map(function: Callable[..., Any], inputs: tuple[str, ...] | None) -> None:
    if not callable(function):
        raise TypeError(f"per_batch_map must be a callable, but got {function!r}.")
    if not can_take(function, len(inputs) + 1 if inputs else None):
        columns = ", ".join(inputs) if inputs else "one list for each column"
        raise ValueError(f"per_batch_map must take the arguments ({columns}, batch_info).")


def _batch_size(size: Any) -> BatchSize:
    if isinstance(size, Knob):
        check_size(f"The knob {size.name!r}", size.value)
        return size
    if not callable(size):
        return checks.whole("batch_size", size, 1)
    if not can_take(size, 1):
        raise ValueError("A callable batch_size must take one argument, a BatchInfo.")
    return size  # type: ignore[no-any-return]


def _plans(*given: Dataset | Sequence[Dataset]) -> tuple[Node, ...]:
    datasets = [d for each in given for d in (each if isinstance(each, list | tuple) else [each])]
    if odd := [each for each in datasets if not isinstance(each, Dataset)]:
        raise TypeError(f"Only datasets can be combined, but got a {type(odd[0]).__name__}.")
    return tuple(dataset._plan for dataset in datasets if isinstance(dataset, Dataset))


def _sharded(plan: Node, count: int, index: int) -> Node:
    if isinstance(plan, Map) and plan.kinds == ("decode",):  # part of its source, to the user
        return attrs.evolve(plan, input=_sharded(plan.input, count, index))
    if isinstance(plan, IndexedSource) and plan.shard == (1, 0):
        return attrs.evolve(plan, shard=(count, index))
    return Slice(plan, index, None, count)


def _is_shuffled_shard(node: Node) -> bool:
    is_shard = (isinstance(node, IndexedSource) and node.shard[0] > 1) or (
        isinstance(node, Slice) and node.step > 1
    )
    return is_shard and node.is_shuffled()
