"""`ExportableState`: how an object's state gets into checkpoints."""

from typing import Any, Self


class ExportableState:
    """A mixin for callbacks whose state is saved with each checkpoint and restored on resume."""

    def state(self) -> dict[str, Any]:
        """Return `{"args": {constructor keywords}, "attributes": {name: value}}`.

        Either key may be left out.
        """
        raise NotImplementedError(
            f"{type(self).__name__} is an ExportableState, so it needs a state() method that "
            'returns {"args": {...}, "attributes": {...}}.'
        )

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Build an instance from what `state` returned."""
        instance = cls(**state.get("args", {}))
        for name, value in state.get("attributes", {}).items():
            setattr(instance, name, value)
        return instance
