"""`InvariantShardedBackend`: FSDP2, with the bits of one process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.distributed.device_mesh import DeviceMesh

from orchestra.backends._protocol import Customization
from orchestra.backends._torch.invariant import refusals
from orchestra.backends._torch.invariant.backend import InvariantBackend
from orchestra.backends._torch.invariant.reduce_scatter import OrderedUnits
from orchestra.backends._torch.invariant.routes import on_one_route
from orchestra.backends._torch.sharded import Sharding
from orchestra.backends._torch.units import units_of
from orchestra.codec import Number
from orchestra.core import TrainingArguments


class InvariantShardedBackend(InvariantBackend, Sharding):
    """It gathers in the parameters' own dtype, since one process has them so."""

    filler = Sharding.filler
    _is_first_step = True
    _latest_checksums: dict[str, Any]

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        super().configure(args, custom)
        self.stepper.runs_every_backward = True

    def accumulate(self, batch: Any, share: float) -> Number:
        with on_one_route(self._units, self.process_group, at_each_unit=self._is_first_step):
            return super().accumulate(batch, share)

    def mean_loss(self, own: Number) -> Number:
        self._is_first_step = False
        return super().mean_loss(own)

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        route = on_one_route(units_of(self._model), self.process_group, at_each_unit=False)
        with super().evaluating(seed), route:
            yield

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
