"""Gets the state of a loss into checkpoints, since the network's weights do not cover it."""

from typing import Any

from orchestra.core import ExportableState


def exportables_of(loss: Any) -> list[ExportableState]:
    if isinstance(loss, ExportableState):
        return [loss]
    return [LossState(loss)] if hasattr(loss, "state_dict") and loss.state_dict() else []


class LossState(ExportableState):
    """The parameters and buffers of a loss module. Checkpoints hold this class's name."""

    def __init__(self, loss: Any) -> None:
        self._loss = loss

    @property
    def weights(self) -> dict[str, Any]:
        return dict(self._loss.state_dict())

    @weights.setter
    def weights(self, saved: dict[str, Any]) -> None:
        self._loss.load_state_dict(saved)

    def state(self) -> dict[str, Any]:
        return {"attributes": {"weights": self.weights}}
