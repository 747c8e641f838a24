"""`check_dataset`."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import attrs
from hypothesis import strategies as st

from orchestra.dataset import Dataset
from orchestra.support import checks
from orchestra.testing._dataset_faults import Mismatch, first_mismatch, first_stage, telling_cuts
from orchestra.testing._dataset_reads import EPOCHS, Answer, Reader, takes_workers
from orchestra.testing._factories import check_factory
from orchestra.testing._isolation import isolated
from orchestra.testing._report import report
from orchestra.testing._search import smallest_failure

__tracebackhide__ = True  # for pytest: the message says it all

_SEEDS = 3


def check_dataset(
    factory: Callable[[], Dataset],
    *,
    workers: Collection[int] = (0, 2, 3),
    rows: int = 200,
    examples: int = 15,
    seed: int = 0,
) -> None:
    """Check that a pipeline gives the same rows on a rerun, after a resume and on workers.

    Args:
        factory: A function without arguments that builds the pipeline, with all that it uses.
        workers: The counts to try on each stage that can take workers. `[0]` tries none.
        rows: Read three epochs, but no more than this many rows or batches.
        examples: How many places to stop and resume at: without workers, and again with them.
        seed: Decides which cases are drawn.

    Raises:
        AssertionError: The rows differ. The message names the cause, the first row and the stage.

    Examples:
        >>> import orchestra.dataset as ds
        >>> from orchestra.testing import check_dataset
        >>> def noisy():
        ...     return ds.NumpySlicesDataset([1.0, 2.0]).map(lambda x, *, rng: x + rng.normal())
        >>> check_dataset(noisy, workers=[0], examples=3)
    """
    if not isinstance(workers, Collection) or not workers:
        raise TypeError(f"workers must be a list of counts, as in [0, 2], but got {workers!r}.")
    counts = sorted({checks.whole("Each of workers", count, 0) for count in workers})
    most_rows, seed = checks.whole("rows", rows, 1), checks.whole("seed", seed, 0)
    with isolated():
        example = "lambda: ds.NumpySlicesDataset(x).map(augment)"
        check_factory(factory, "pipeline", lambda value: isinstance(value, Dataset), example)
        check = _Check(factory, most_rows)
        # Without workers first: they would take the blame for a function that remembers.
        for drawn in [[0], counts] if max(counts) > 1 and takes_workers(factory()._plan) else [[0]]:
            cases = _cases(drawn, most_rows, seed)
            if failure := smallest_failure(cases, check, examples=examples, seed=seed):
                raise failure


class _Case(NamedTuple):
    seed: int
    epoch: int
    row: int
    before: int
    """The number of workers up to the stop."""
    after: int


def _cases(counts: list[int], most_rows: int, seed: int) -> st.SearchStrategy[_Case]:
    return st.builds(
        _Case,
        seed=st.integers(0, _SEEDS - 1).map(lambda offset: (seed + offset) % checks.MAX_SEED),
        epoch=st.integers(0, EPOCHS - 1),
        row=st.integers(0, most_rows),
        before=st.sampled_from(counts),
        after=st.sampled_from(counts),
    )


@attrs.frozen
class _Check:
    factory: Callable[[], Dataset]
    most_rows: int
    _expected_by_seed: dict[int, list[Answer]] = attrs.Factory(dict)

    def __call__(self, case: _Case) -> None:
        reader = Reader(self.factory, self.most_rows, case.seed)
        if case.seed not in self._expected_by_seed:
            self._expected_by_seed[case.seed] = _repeatable_read(reader)
        expected = self._expected_by_seed[case.seed]
        cut = _cut(case, expected)
        found = reader.read_with_resume(cut, case.before, case.after)
        if mismatch := first_mismatch(expected, found, ("the unbroken read", "the resumed one")):
            # The simplest explanation is the one to give.
            _repeatable_read(reader)
            _require_same_after_resume(reader, expected, cut)
            for count in sorted({case.before, case.after} - {0}):
                _require_same_on_workers(reader, expected, count)
            raise _inexact(reader, mismatch, expected, cut, case.before, case.after)


def _cut(case: _Case, expected: list[Answer]) -> int:
    """Return how many requests come before the stop. Row 0 is after an epoch's first."""
    epoch = case.epoch % (expected[-1].epoch + 1)
    indices = [index for index, answer in enumerate(expected) if answer.epoch == epoch]
    return indices[case.row % len(indices)] + 1


def _repeatable_read(reader: Reader) -> list[Answer]:
    expected = reader.read()
    if error := expected[-1].error:
        error.add_note("check_dataset met this in a plain read, without workers or a resume.")
        raise error
    if all(answer.row is None for answer in expected):
        raise ValueError("The pipeline gave no row, so there is nothing to check.")
    if mismatch := first_mismatch(expected, reader.read(), ("one read", "the next")):
        stage = first_stage(reader, lambda part: bool(first_mismatch(part.read(), part.read())))
        raise report(
            f"Two unbroken reads of the pipeline differ, from {stage}.",
            [mismatch.text],
            [f"Build it twice under the seed {reader.seed}, and read it without workers"],
            "Look for a clock, a generator without a seed, or something that outlives the "
            "pipeline. Draw from a keyword-only rng parameter, or from the global generators.",
        ) from mismatch.error
    return expected


def _require_same_on_workers(reader: Reader, expected: list[Answer], count: int) -> None:
    names = ("the serial read", "the one on workers")
    if mismatch := first_mismatch(expected, reader.read(count), names):
        stage = first_stage(
            reader, lambda part: bool(first_mismatch(part.read(), part.read(count)))
        )
        raise report(
            f"Workers change the rows of the pipeline, from {stage}.",
            [mismatch.text],
            [f"Read it under the seed {reader.seed}, {_on(count)}"],
            "Each worker process has its own copy of a function and of its open files, and "
            "threads share the global generators. If it is never to run on workers, give "
            "check_dataset workers=[0].",
        ) from mismatch.error


def _require_same_after_resume(reader: Reader, expected: list[Answer], cut: int) -> None:
    found = reader.read_with_resume(cut, 0, 0)
    if mismatch := first_mismatch(expected, found, ("the unbroken read", "the resumed one")):
        raise _inexact(reader, mismatch, expected, cut, 0, 0) from mismatch.error


def _inexact(
    reader: Reader, mismatch: Mismatch, expected: list[Answer], cut: int, before: int, after: int
) -> AssertionError:
    def differs(part: Reader) -> bool:
        whole = part.read()
        resumes = (part.read_with_resume(each, before, after) for each in telling_cuts(whole, cut))
        return any(first_mismatch(whole, found) for found in resumes)

    last = expected[cut - 1]
    row = "the end" if last.row is None else f"row {last.index_in_epoch}"
    stop = f"{row} of epoch {last.epoch}"
    return report(
        f"A resume changes the rows of the pipeline, from {first_stage(reader, differs)}.",
        [mismatch.text],
        [
            f"Read it under the seed {reader.seed}, {_on(before)}, up to {stop}",
            f"Load its state into a new one, and go on {_on(after)}",
        ],
        "Something remembers its earlier calls, such as a counter. Draw "
        "from a keyword-only rng parameter, and keep other state in an exportable DSCallback or "
        "a stream's state_dict().",
    )


def _on(workers: int) -> str:
    return f"on {workers} workers" if workers > 1 else "without workers"
