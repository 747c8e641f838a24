"""Internal: takes the state out of live objects, and puts it back in place."""

from orchestra.state._exporting import arguments_of, assign, state_of

__all__ = ["arguments_of", "assign", "state_of"]
