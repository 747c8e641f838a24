"""Chooses the backend for a model, without importing a framework that is not in use."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from orchestra.backends._jax.model import JaxModel
from orchestra.backends._numpy import NumpyBackend, NumpyModel
from orchestra.backends._protocol import Backend
from orchestra.codec import is_sharded
from orchestra.core import TrainingArguments
from orchestra.distributed import ProcessGroup
from orchestra.support import plugins

T = TypeVar("T")

# By whether the run is rank-invariant, and sharded. FSDP takes a second to import.
_OF_RANKS = {
    (False, False): "replicated.ReplicatedBackend",
    (False, True): "sharded.ShardedBackend",
    (True, False): "invariant.backend.InvariantBackend",
    (True, True): "invariant.sharded.InvariantShardedBackend",
}


def register_backend(name: str) -> Callable[[T], T]:
    """Let `Trainer(model, backend=name)` call a class or function with the model.

    That returns a `Backend`, or a model of a kind that Orchestra knows.
    """

    def check(value: Any) -> None:
        if not callable(value):
            raise TypeError(f"Cannot register {value!r} as {name!r}: give a class or a function.")

    return plugins.registrar("backend", name, check)


def apply_determinism(args: TrainingArguments) -> None:
    if args.full_determinism and "torch" in sys.modules:
        from orchestra.backends._torch.device import use_deterministic_kernels

        use_deterministic_kernels()


def trainer_backend_for(model: Any, name: str | None, args: TrainingArguments) -> Backend:
    """As `backend_for`, but under a launcher this joins the other ranks."""
    backend = backend_for(model, name)
    module: Any = backend._given if type(backend).__name__ == "TorchBackend" else None  # type: ignore[attr-defined]
    # A script may call fully_shard on a single rank too, and its tensors then load only as shards.
    has_shards = module is not None and any(map(is_sharded, module.parameters()))
    is_alone = args.world_size == 1 and not has_shards
    if is_alone and not args.rank_invariant:
        return backend
    if module is None:
        raise ValueError(
            "rank_invariant is for a torch.nn.Module. Remove it."
            if is_alone
            else f"This is one of {args.world_size} ranks, but only a torch.nn.Module can be "
            "trained on several. Run the script without torchrun."
        )
    from orchestra.distributed.torch_group import join

    if type(module).__name__ == "DistributedDataParallel":
        raise ValueError("The Trainer sets up DDP itself. Give it the plain model.")
    is_split = not is_alone and (args.fsdp or has_shards)
    path, kind = _OF_RANKS[args.rank_invariant, is_split].rsplit(".", 1)
    parallel: type[Any] = getattr(import_module(f"orchestra.backends._torch.{path}"), kind)
    return parallel(module, ProcessGroup() if is_alone else join(args))  # type: ignore[no-any-return]


def backend_for(model: Any, name: str | None = None) -> Backend:
    if name is not None:
        made = plugins.load(name, "backend", "backend")(model)
        return made if isinstance(made, Backend) else backend_for(made)
    if isinstance(model, NumpyModel):
        return NumpyBackend(model)
    if isinstance(model, JaxModel):
        from orchestra.backends._jax.backend import JaxBackend

        return JaxBackend(model)
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from orchestra.backends._torch.backend import TorchBackend

        return TorchBackend(model)
    found = f"the class {model.__name__}" if isinstance(model, type) else type(model).__name__
    raise TypeError(
        "model must be an instance of torch.nn.Module, orchestra.NumpyModel or orchestra.JaxModel, "
        f"but got {found}. For another kind, name a plugin in backend=."
    )
