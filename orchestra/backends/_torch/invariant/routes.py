"""Checks that the ranks run the same units, since FSDP gathers each of them from all ranks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch

from orchestra.backends._torch.invariant.refusals import refusal
from orchestra.distributed import ProcessGroup

_END = -1


@contextmanager
def on_one_route(
    units: Sequence[torch.nn.Module], process_group: ProcessGroup, *, at_each_unit: bool
) -> Iterator[None]:
    """The ranks compare when the model, the last of the *units*, returns.

    Only *at_each_unit* do they find out before one waits for a unit that the others leave out.
    """
    route: list[int] = []

    def note(number: int, *_: object) -> None:
        route.append(number)
        if not (at_each_unit or number == _END):
            return
        digest = abs(hash(tuple(route)))
        route.clear()
        if process_group.maxima([digest, -digest]) != [digest, -digest]:
            raise refusal(
                "the ranks have run different parts of the model, as with LayerDrop, or with "
                "experts or heads that a batch chooses. FSDP would mix up their parameters. Run "
                "every part for every batch, or leave fsdp off."
            )

    with ExitStack() as hooks:
        for number, unit in enumerate(units):
            hooks.enter_context(unit.register_forward_pre_hook(partial(note, number), prepend=True))
        hooks.enter_context(units[-1].register_forward_hook(partial(note, _END)))
        yield
