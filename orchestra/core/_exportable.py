"""`ExportableState`: how an object's state gets into checkpoints."""

from typing import Any, Self, TypeGuard


class ExportableState:
    """A mixin for callbacks whose state is saved with each checkpoint and restored on resume.

    Examples:
        >>> import orchestra
        >>> class Counter(orchestra.TrainerCallback, orchestra.ExportableState):
        ...     seen = 0
        ...     def on_evaluate(self, args, state, control):
        ...         self.seen += 1
        ...     def state(self):
        ...         return {"attributes": {"seen": self.seen}}
        >>> Counter.from_state({"attributes": {"seen": 3}}).seen
        3
    """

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


def is_exportable_base(cls: type) -> bool:
    """Transformers has a class of the same name and methods, which counts too."""
    is_theirs = cls.__name__ == "ExportableState" and cls.__module__.startswith("transformers.")
    return cls is ExportableState or is_theirs


def is_exportable(value: object) -> TypeGuard[ExportableState]:
    return any(map(is_exportable_base, type(value).__mro__))
