"""Warns of state that other libraries keep, and that the parts do not have."""

import gc
import sys
from typing import Any

from orchestra.distributed import ProcessGroup
from orchestra.support import logger


def warn_of_hidden_state(objects: list[Any], ranks: ProcessGroup) -> None:
    if _accumulates_unseen(objects):
        logger.warning(
            "Accelerate accumulates gradients, but the Accelerator is not among the parts, so a "
            "resume would lose count of the batches. Add it to the parts."
        )
    if ranks.size > 2 and _rearranges_buckets():  # a sum of two is the same in either order
        logger.warning(
            "DistributedDataParallel rearranges its buckets after its first step, so a resume on "
            f"{ranks.size} ranks would round that step's gradients in another way. For an exact "
            "one, give it find_unused_parameters=True, and no static_graph."
        )


def _accumulates_unseen(objects: list[Any]) -> bool:
    module = sys.modules.get("accelerate.accelerator")
    if module is None or any(isinstance(each, module.Accelerator) for each in objects):
        return False
    return bool(module.GradientState().num_steps > 1)


def _rearranges_buckets() -> bool:
    """The parts may hold only the module, which does not know of its wrapper."""
    from torch.nn.parallel import DistributedDataParallel

    wrappers = [o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)]
    return any(each.static_graph or not each.find_unused_parameters for each in wrappers)
