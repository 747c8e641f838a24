"""Internal: the ranks of a run. Only `torch_group` loads torch."""

from orchestra.distributed._process_group import ProcessGroup

__all__ = ["ProcessGroup", "torch_group"]
