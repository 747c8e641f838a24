"""Compares the reads of a pipeline, and says in which row, column and stage they part."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import attrs

from orchestra.dataset.internal import Node, function_names
from orchestra.testing._dataset_reads import Answer, Reader
from orchestra.testing._snapshots import Difference, differences

# A batch's rows are many more at an earlier stage.
_MORE_ROWS_UPSTREAM = 10


class Mismatch(NamedTuple):
    text: str
    error: Exception | None


def first_mismatch(
    expected: list[Answer], found: list[Answer], names: tuple[str, str] = ("", "")
) -> Mismatch | None:
    for one, other in zip(expected, found, strict=False):
        place = f"At row {one.index_in_epoch} of epoch {one.epoch}"
        if other.error and not one.error:
            raised = f"{type(other.error).__name__}: {other.error}".rstrip(".")
            return Mismatch(f"{place}, only {names[1]} raised {raised}", other.error)
        if difference := next(_row_differences(one, other), None):
            return Mismatch(f"{place}, {difference.told(*names)}", None)
    return None


def first_stage(reader: Reader, differs: Callable[[Reader], bool]) -> str:
    """Return the name of the earliest stage whose own rows show the fault."""
    stages = list(reader.plan().walk())
    upstream = attrs.evolve(reader, most_rows=reader.most_rows * _MORE_ROWS_UPSTREAM)
    earlier = (
        index for index in range(len(stages) - 1) if differs(attrs.evolve(upstream, stage=index))
    )
    index = next(earlier, len(stages) - 1)
    return f"stage {index + 1} of {len(stages)}, {_title(stages[index])}"


def telling_cuts(answers: list[Answer], cut: int) -> list[int]:
    """Return where to resume an earlier stage, whose rows do not line up with the pipeline's."""
    second_rows = [index for index, each in enumerate(answers) if each.index_in_epoch == 1]
    return sorted({min(cut, len(answers)), len(answers) // 2, *second_rows})


def _row_differences(one: Answer, other: Answer) -> Iterator[Difference]:
    if one.row is None or other.row is None or list(one.row) != list(other.row):
        mine, theirs = (
            "the epoch's end" if each.row is None else f"a row of {list(each.row)}"
            for each in (one, other)
        )
        if mine != theirs:
            yield Difference("there", mine, theirs)
        return
    for name, value in one.row.items():
        yield from differences(value, other.row[name], f"row[{name!r}]")


def _title(stage: Node) -> str:
    if not stage.inputs():
        return "the source"
    functions = getattr(stage, "functions", None) or filter(
        None, [getattr(stage, "function", None)]
    )
    return f"{stage.op}({function_names(list(functions))})"
