"""`Idle`, which a checkpoint names as the kind of an optimiser or a schedule that is absent."""

from typing import Any


class Idle:
    """An optimiser or a schedule that does nothing."""

    def __init__(self) -> None:
        self.param_groups: list[dict[str, Any]] = [{"params": [], "lr": 0.0}]

    def step(self, *_: object) -> None:
        pass

    def zero_grad(self) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
