"""`InvariantShardedBackend`: FSDP2, with the bits of one process."""

from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from orchestra.backends._protocol import Customization
from orchestra.backends._torch.invariant import refusals
from orchestra.backends._torch.invariant.backend import InvariantBackend
from orchestra.backends._torch.invariant.reduce_scatter import OrderedUnits
from orchestra.backends._torch.sharded import Sharding
from orchestra.core import TrainingArguments


class InvariantShardedBackend(InvariantBackend, Sharding):
    """It gathers in the parameters' own dtype, since one process has them so."""

    filler = Sharding.filler
    _latest_checksums: dict[str, Any]

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        super().configure(args, custom)
        self.stepper.runs_every_backward = True

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        super().begin_training(optimizer, seed, resuming=resuming)
        refusals.check_is_elementwise(optimizer)

    def clear_gradients(self, *, keep: bool = False) -> None:
        """All ranks come here after an update, and only rank 0 asks for the weights' digest."""
        super().clear_gradients(keep=keep)
        self._latest_checksums = self._checksums(self._exchange)

    def _trained_weights(self) -> dict[str, Any]:
        return self._latest_checksums

    def _ordered_sum(self, trained: list[Any]) -> Any:
        return OrderedUnits(self._model, trained, self._exchange)

    def _take_model_from_leader(self) -> None:
        """Sharding has done that."""

    def _new_mesh(self, device_type: str) -> Any:
        return DeviceMesh.from_group(self._exchange.group, device_type)
