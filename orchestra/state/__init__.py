"""Internal: takes the state out of live objects, and puts it back in place."""

from orchestra.state._exporting import arguments_of, assign, state_of
from orchestra.state._kinds import load_optimizer, overwritten
from orchestra.state._parts import Parts

__all__ = [
    "Parts",
    "arguments_of",
    "assign",
    "load_optimizer",
    "overwritten",
    "state_of",
    "torch_modules",
]
