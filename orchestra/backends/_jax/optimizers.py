"""The optimisers that `args.optim` names, with the arithmetic of torch's, from optax parts."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import optax

from orchestra.backends._jax import trees
from orchestra.backends._protocol import is_decayed, optimizer_settings
from orchestra.core import TrainingArguments


class JaxOptimizer(ABC):
    """Keeps an optax `state`, behind the methods and attributes of a torch optimiser."""

    param_groups: list[dict[str, Any]]
    state: Any

    def __init__(self, params: Any) -> None:
        self._shapes = _shapes(trees.trained_part(params))
        if not self._shapes:
            raise ValueError(
                "params has no floating-point leaf, so nothing would be trained. "
                "Write 0.0 for 0, or give the arrays a dtype such as float32."
            )

    @abstractmethod
    def updated(self, params: Any, grads: Any, loss: Callable[[], Any]) -> Any:
        """Take a step, and return the new parameters. `loss()` gives the step's loss."""

    def rate(self, params: Any, grads: Any, loss: Callable[[], Any]) -> float:
        """Return the rate of the step that `updated` would take."""
        return float(self.param_groups[0]["lr"])

    def check_fits(self, params: Any) -> None:
        if difference := _difference(self._shapes, _shapes(trees.trained_part(params))):
            raise ValueError(
                f"model.params no longer fits the optimiser: {difference}. Assign a tree with "
                "the same leaves and shapes, or start anew with another optimiser."
            )

    def state_dict(self) -> dict[str, Any]:
        return {"state": trees.named(self.state), "param_groups": self.param_groups}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = {name: np.shape(leaf) for name, leaf in state["state"].items()}
        if difference := _difference(saved, _shapes(self.state)):
            raise ValueError(f"its optax state is not like the saved one: {difference}")
        self.state = trees.refilled(self.state, state["state"])
        self.param_groups = copy.deepcopy(state["param_groups"])


class _GroupedOptimizer(JaxOptimizer):
    """Each of `param_groups` lists its names. Its settings are traced, so they may change."""

    def __init__(self, params: Any, settings: dict[str, Any]) -> None:
        super().__init__(params)
        leaves = trees.named(trees.trained_part(params))
        decayed = list(filter(_is_decayed, leaves))
        others = [name for name in leaves if not _is_decayed(name)]
        self.param_groups = [
            {"params": decayed, **settings},
            {"params": others, **settings, "weight_decay": 0.0},
        ]
        self._setting_names = list(settings)
        self.state = jax.tree.map(self.rule(**settings).init, leaves)

    @staticmethod
    @abstractmethod
    def rule(*args: Any, **settings: Any) -> Any:
        """Return the transformation for a group's settings."""

    def updated(self, params: Any, grads: Any, loss: Callable[[], Any]) -> Any:
        groups = self.param_groups
        members = tuple(tuple(group["params"]) for group in groups)
        settings = [{name: _floats(g[name]) for name in self._setting_names} for g in groups]
        params, self.state = _step(self.rule, members, settings, params, grads, self.state)
        return params


class AdamW(_GroupedOptimizer):
    @staticmethod
    def rule(lr: float, weight_decay: float, betas: tuple[float, float], eps: float) -> Any:
        adam = optax.scale_by_adam(*betas, eps)
        return optax.chain(adam, optax.add_decayed_weights(weight_decay), optax.scale(-lr))


class SGD(_GroupedOptimizer):
    @staticmethod
    def rule(lr: float, weight_decay: float) -> Any:
        return optax.chain(optax.add_decayed_weights(weight_decay), optax.scale(-lr))


class RMSprop(_GroupedOptimizer):
    @staticmethod
    def rule(lr: float, weight_decay: float) -> Any:
        rms = optax.scale_by_rms(decay=0.99, eps=1e-8, eps_in_sqrt=False)
        return optax.chain(optax.add_decayed_weights(weight_decay), rms, optax.scale(-lr))


_KINDS: dict[str, Callable[..., JaxOptimizer]] = {
    "adamw_torch": AdamW,
    "adamw_torch_fused": AdamW,
    "sgd": SGD,
    "rmsprop": RMSprop,
}


def default_optimizer(params: Any, args: TrainingArguments) -> JaxOptimizer:
    if args.optim not in _KINDS:
        raise ValueError(
            f"A JaxModel has no optim={args.optim!r}, since optax's differs from torch's. Use "
            f"one of {', '.join(_KINDS)}, or give the Trainer optimizers=(transformation, None)."
        )
    return _KINDS[args.optim](params, optimizer_settings(args))


@partial(jax.jit, static_argnums=(0, 1))
def _step(
    rule: Callable[..., Any],
    members: tuple[tuple[str, ...], ...],
    settings: list[dict[str, Any]],
    params: Any,
    grads: Any,
    state: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    leaves, grads, state = trees.named(params), trees.named(grads), dict(state)
    for names, group in zip(members, settings, strict=True):
        for name in names:
            update, state[name] = rule(**group).update(grads[name], state[name], leaves[name])
            leaves[name] = optax.apply_updates(leaves[name], update)
    return jax.tree.unflatten(jax.tree.structure(params), leaves.values()), state


def _is_decayed(name: str) -> bool:
    # Haiku and flattened Flax trees join names with slashes, and NNX boxes each array.
    return is_decayed(name.replace("/", ".").removesuffix(".value"))


def _floats(setting: Any) -> Any:
    """Another type would be compiled anew, and a NumPy number would widen half precision."""
    return tuple(map(float, setting)) if isinstance(setting, tuple | list) else float(setting)


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    return {name: np.shape(leaf) for name, leaf in trees.named(tree).items()}


def _difference(before: dict[str, Any], now: dict[str, Any]) -> str | None:
    for name in sorted(before.keys() | now.keys()):
        if name not in before or name not in now:
            return f"{name} is {'new' if name in now else 'missing'}"
        if before[name] != now[name]:
            return f"{name} had shape {before[name]}, and now has shape {now[name]}"
    return None
