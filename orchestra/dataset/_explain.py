"""The text that `Dataset.explain` prints."""

from collections.abc import Iterator

from orchestra.dataset._columns import function_names
from orchestra.dataset._optimizer import optimized
from orchestra.dataset._plan import Node
from orchestra.dataset._stages.batch import Batch
from orchestra.dataset._stages.indexed import ArraySource
from orchestra.dataset._stages.map import Filter, Map
from orchestra.dataset._stages.repeat import Repeat
from orchestra.dataset._stages.select import Slice
from orchestra.support import printable


def explanation(plan: Node) -> str:
    size = "endless" if plan.is_endless() else plan.size()
    heading = f"Rows in an epoch: {'not known without reading' if size is None else size}"
    return "\n".join(map(printable, [heading, *_lines(optimized(plan), "")]))


def _lines(node: Node, indent: str) -> Iterator[str]:
    inputs = node.inputs()
    for number, each in enumerate(inputs, 1):
        if len(inputs) > 1:
            yield f"{indent}input {number} of the {node.op}:"
        yield from _lines(each, indent + "    " * (len(inputs) > 1))
    settings = [f"{name}={value}" for name, value in node.settings().items() if value is not None]
    if isinstance(node, Map | Filter):
        settings.insert(0, function_names(node.functions))
    yield f"{indent}{node.op}({', '.join(settings)})"
    notes = {
        "runs on": node.placement() or "the consumer's thread",
        "fused": _fusion(node),
        "a resume": node.resume_cost(),
    }
    yield from (f"{indent}    {label}: {note}" for label, note in notes.items() if note)


def _fusion(node: Node) -> str:
    if isinstance(node, Map) and len(node.kinds) > 1:
        return "with the decoder before it"
    if type(node) is Batch and node.fixed_size():
        *between, source = reversed(list(node.input.walk()))
        if isinstance(source, ArraySource) and all(isinstance(n, Repeat | Slice) for n in between):
            return "with the source, into index arithmetic and one gather for each batch"
    return ""
