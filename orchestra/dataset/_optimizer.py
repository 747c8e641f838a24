"""Rewrites a plan into one that gives the same rows with less work.

Little is left for it. Cursors pull, so shuffle, shard, repeat and batch over an indexed source are
index arithmetic and one gather as they stand, and stages on the same workers fuse when they open.
"""

from collections.abc import Sequence

import attrs

from orchestra.dataset._plan import Node
from orchestra.dataset._stages.map import Function, Map


def optimized(node: Node) -> Node:
    node = node.rebuilt(optimized)
    if not isinstance(node, Map):
        return node
    if isinstance(previous := node.input, Map) and _fuses_into(previous, node):
        node = attrs.evolve(
            node,
            input=previous.input,
            functions=previous.functions + node.functions,
            parallelism=node.parallelism if node.parallelism.workers else previous.parallelism,
            skips_errors=previous.skips_errors,
            kinds=previous.kinds + node.kinds,
        )
    return attrs.evolve(node, functions=_fused(node.functions))


def _fuses_into(previous: Map, node: Map) -> bool:
    """Tell whether a map is one function, such as a decoder, that fuses with the next map's first.

    This must not depend on their workers, since a saved state is valid under any.
    """
    same_column = previous.input_columns == node.input_columns or _names_first_column(
        previous, node
    )
    return (
        previous.is_builtin()
        and node.is_builtin()
        and same_column
        and not (previous.knobs or node.knobs)
        and previous.output_columns is None
        and previous.skips_errors >= node.skips_errors
        and len(_fused((*previous.functions, node.functions[0]))) == len(previous.functions) == 1
    )


def _names_first_column(previous: Map, node: Map) -> bool:
    # An image folder's own decoder names its column, which is also the first.
    return previous.kinds == ("decode",) and node.input_columns is None


def _fused(functions: Sequence[Function]) -> tuple[Function, ...]:
    fused: list[Function] = []
    for function in functions:
        fuse = getattr(fused[-1], "fused_with", None) if fused else None
        if both := fuse and fuse(function):
            fused[-1] = both
        else:
            fused.append(function)
    return tuple(fused)
