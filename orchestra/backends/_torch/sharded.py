"""FSDP2: every rank has a part of each parameter, gradient and optimiser state."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_leaves

from orchestra.backends._protocol import Customization, uncompiled_name
from orchestra.backends._torch import device, fillers, pretrained, units
from orchestra.backends._torch.gathering import Gathering
from orchestra.backends._torch.parallel import ParallelBackend
from orchestra.codec import Number
from orchestra.core import TrainingArguments


class Sharding(ParallelBackend):
    """Splits, loads and gathers the model. A subclass adds up the gradients."""

    _mesh: Any = None
    _whole: dict[str, Any] | None = None
    _replaced: dict[int, tuple[Any, Any]]
    """By the id of each parameter from before: a weak hold on it, and its sharded successor."""

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        if self._mesh is None:
            self._shard(args)
        super().configure(args, custom)

    def adopt(self, optimizer: Any) -> Any:
        """It was built before the model was sharded, and so has parameters that are gone."""
        for group in getattr(optimizer, "param_groups", ()):
            group["params"] = [self._successor(each) for each in group["params"]]
        state = getattr(optimizer, "state", {})
        for parameter in list(state):
            state[self._successor(parameter)] = state.pop(parameter)
        return self._with_sharded_state(optimizer)

    def begin_training(self, optimizer: Any, seed: int, *, resuming: bool) -> None:
        super().begin_training(optimizer, seed, resuming=resuming)
        if self._foreign_parameters:
            raise ValueError(
                "The optimiser has parameters that are not the model's, which FSDP would not keep "
                "alike among the ranks. Make them part of the model."
            )

    def apply_keeps_gradients(self) -> bool:
        return False  # their norm takes every rank, so it cannot wait for one rank's log

    @contextmanager
    def evaluating(self, seed: int) -> Iterator[None]:
        try:
            with super().evaluating(seed):
                yield
        finally:
            for module in self._model.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def load_weights(self, weights: dict[str, Any]) -> None:
        own = self.weights_like(weights)
        super().load_weights({name: self._like(own.get(name), v) for name, v in weights.items()})

    def _restore_optimizer(self, optimizer: Any, state: dict[str, Any]) -> None:
        super()._restore_optimizer(optimizer, state)
        self._with_sharded_state(optimizer)

    def place(self, shape: list[int], read_rows: Callable[[int, int], Any]) -> Any:
        size = -(-shape[0] // self.process_group.size)  # as torch.chunk cuts
        start, stop = (min(shape[0], size * (self.process_group.rank + end)) for end in (0, 1))
        local = read_rows(start, stop).to(self._mover.device)
        stride = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(
            local, self._mesh, [Shard(0)], shape=torch.Size(shape), stride=stride
        )

    @contextmanager
    def unsharded(self) -> Iterator[None]:
        self._whole = self._gathered()
        try:
            yield
        finally:
            self._whole = None

    def weights(self) -> dict[str, Any]:
        return self._whole or super().weights()

    def _gathered(self) -> dict[str, Any]:
        """One at a time, so that no device ever has them all."""
        gathered: dict[int, Any] = {}
        whole = {}
        for name, value in self._model.state_dict(keep_vars=True).items():
            if isinstance(value, DTensor) and id(value) not in gathered:  # tied ones stay tied
                with self.process_group.talking():
                    full = cast(DTensor, value.detach()).full_tensor()
                gathered[id(value)] = full.cpu() if self.process_group.leads else None
            whole[uncompiled_name(name)] = gathered.get(id(value), value)
        return whole

    def save_natively(self, folder: Path) -> bool:
        if self._signature.is_pretrained:
            pretrained.save(self._model, folder, state_dict=self._whole)
        return self._signature.is_pretrained

    def write_extras(self, folder: Path) -> None:
        """`from_pretrained` could not open the shards anyway."""

    def _to_send(self, batch: Any, dealt: int) -> bytes | None:
        """A rank that has a batch repeats that, as format 1 did. No rank can do without one."""
        return fillers.pickled(batch) if dealt < self.process_group.size else None

    def _shard(self, args: TrainingArguments) -> None:
        if torch.__version__ < "2.9":  # it compares as a version
            raise RuntimeError(
                f"FSDP needs torch 2.9 or later, and this is {torch.__version__}. Upgrade torch, "
                "or leave fsdp off."
            )
        model = self._model
        self._gathering = Gathering(model, is_pretrained=self._signature.is_pretrained)
        before = dict(model.named_parameters())
        if not any(isinstance(each, DTensor) for each in before.values()):
            if scalars := [name for name, each in before.items() if not each.ndim]:
                raise ValueError(
                    f"FSDP cannot split {scalars[0]}, which has no axis. Give it the shape (1,), "
                    "or leave fsdp off."
                )
            mesh = self._new_mesh(args.device.type)
            for unit in units.units_of(model):
                # A unit at a time, since the whole model may not fit on the device.
                device.place_unsharded(unit, args)
                self._take_from_leader(p for p in unit.parameters() if not isinstance(p, DTensor))
                unit.register_forward_hook(units.without_view)
                fully_shard(unit, mesh=mesh, mp_policy=self._gathering.policy_for(unit))
            self._take_buffers_from_leader()
        for module in model.modules():
            if isinstance(module, FSDPModule):
                _reduce_unused_parameters(module)
        after: dict[str, Any] = dict(model.named_parameters())
        for name, parameter in after.items():
            if getattr(parameter, "placements", None) != (Shard(0),):
                raise ValueError(
                    f"{name} is not split by its first axis over all ranks, which is the only "
                    "layout that checkpoints have. Use fully_shard() with its defaults, or leave "
                    "that to fsdp=True."
                )
            self._mesh = parameter.device_mesh
        self._replaced = {id(old): (weakref.ref(old), after[name]) for name, old in before.items()}
        self._saved = pretrained.SavedWeights(model)

    def _new_mesh(self, device_type: str) -> Any:
        return init_device_mesh(device_type, (self.process_group.size,))

    def _successor(self, parameter: Any) -> Any:
        old, new = self._replaced.get(id(parameter), (lambda: None, None))
        return new if old() is parameter else parameter

    def _with_sharded_state(self, optimizer: Any) -> Any:
        for parameter, state in getattr(optimizer, "state", {}).items():
            state.update({name: self._like(parameter, value) for name, value in state.items()})
        return optimizer

    def _like(self, own: Any, value: Any) -> Any:
        """Shard a whole tensor, as from a checkpoint of DDP, if its counterpart is sharded."""
        is_whole = (
            type(value) is torch.Tensor and isinstance(own, DTensor) and value.shape == own.shape
        )
        return self.place(list(value.shape), lambda a, b: value[a:b].clone()) if is_whole else value


class ShardedBackend(Sharding):
    """The ranks' gradients are averaged, so a batch's share is of one rank's part of the step."""

    def configure(self, args: TrainingArguments, custom: Customization) -> None:
        super().configure(args, custom)
        self.stepper.runs_every_backward = True
        self.stepper.before_backward = self._before_backward
        self._gathering.choose(bfloat16=args.bf16 and not self._is_of_format_1)

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        if self._is_of_format_1:
            self._gathering.choose(bfloat16=False)

    def begin_step(self, step: int) -> None:
        super().begin_step(step)
        self._tally = torch.zeros(1, dtype=torch.float64, device=self._mover.device)

    def accumulate(self, batch: Any, share: float) -> Number:
        if share:
            return super().accumulate(batch, share)
        put_back = self.hold_buffers()
        self.stepper.before_backward = fillers.times_zero
        # A step of the user's own may call backward() itself.
        silencing = self._model.register_forward_hook(_without_gradients)
        try:
            super().accumulate(batch, share)
        finally:
            silencing.remove()
            self.stepper.before_backward = self._before_backward
            put_back()
        return 0.0

    def mean_loss(self, own: Number) -> Number:
        self._take_buffers_from_leader()
        if self.stepper.own_step or self._is_of_format_1:
            return self.process_group.sums([float(own)])[0] / self.process_group.size
        with self.process_group.talking():  # on the device, so that nothing waits for it
            dist.all_reduce(self._tally)
        return device.read(self._tally / self.process_group.size)

    def _before_backward(self, weighted_loss: torch.Tensor) -> torch.Tensor:
        self._tally.add_(weighted_loss.detach().sum())
        return weighted_loss


def _reduce_unused_parameters(unit: Any) -> None:
    """Or ranks that use different parameters of one shape would add up each other's gradients."""
    if hasattr(unit, "set_reduce_scatter_unused_params"):  # from torch 2.13
        unit.set_reduce_scatter_unused_params(True, recurse=False)
    else:  # before FSDP's own hook, which puts the shards back
        unit.register_forward_hook(_with_every_gradient, prepend=True)


def _with_every_gradient(unit: torch.nn.Module, inputs: Any, output: Any) -> None:
    gathered = [each for each in unit.parameters() if not isinstance(each, DTensor)]

    def start_from_zero(_: torch.Tensor) -> None:
        for parameter in gathered:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)

    for tensor in tree_leaves(output):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            tensor.register_hook(start_from_zero)  # type: ignore[no-untyped-call]


def _without_gradients(module: Any, inputs: Any, output: Any) -> None:
    for tensor in tree_leaves(output):
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            tensor.register_hook(torch.zeros_like)  # type: ignore[no-untyped-call]
