"""The places in an object that hold values, and which objects are worth looking into."""

import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, TypeVar

from orchestra.state._kinds import FIRST_SETTINGS

T = TypeVar("T")

ABSENT: Any = object()
Step = tuple[str, Any]
"""How a value is reached from its holder, and by which name, key or index."""

_CACHES = "_orchestra_caches"
# Notes on what has been installed in this process, which a new one has yet to install.
_NO_STATE = frozenset(
    {
        _CACHES,
        "_output_capturing_hooks_installed",
        "_non_persistent_buffers_set",
        "_opt_called",
        FIRST_SETTINGS,
    }
)
_BOUND = {MethodType: ("__self__", "__func__"), functools.partial: ("func", "args", "keywords")}
_OF_MODULES = {"_modules": "attribute", "_parameters": "attribute", "_buffers": "buffer"}
# Their objects are connections, displays, compilers and data sets, and no state of a run.
_PLUMBING = (
    *("orchestra", "accelerate", "datasets", "pandas", "pyarrow", "jax", "numpy", "torch"),
    *("tqdm", "rich", "wandb", "mlflow", "tensorboard", "tensorboardX", "pytest", "_pytest"),
)
_STATEFUL_IN_TORCH = tuple(
    f"torch.{name}." for name in ("nn", "optim", "ao", "utils.data", "distributions")
)
MOST_ITEMS = 10_000


def mark_as_cache(owner: T, *names: str) -> T:
    """Tell Orchestra not to save these attributes, nor to warn when they change.

    Orchestra saves whatever has changed in a model, a loss or a collator. Mark what is only kept
    to save time, or for a look at it, so that a resume would do as well without it.

    Args:
        owner: An object, a class for all of its objects, or a function. It is returned.
        *names: The attributes, or the variables that a function has from its enclosing one.

    Examples:
        >>> import torch, orchestra
        >>> attention = orchestra.mark_as_cache(torch.nn.MultiheadAttention(8, 2), "last_weights")
    """
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"mark_as_cache needs the names of attributes, but got {names!r:.80}.")
    setattr(owner, _CACHES, frozenset({*getattr(owner, _CACHES, ()), *names}))
    return owner


def is_holder(value: Any) -> bool:
    """Tell an object whose insides may be state."""
    kind: Any = type(value)
    if kind is FunctionType:
        return bool(value.__closure__) and not is_of_library(value.__module__)
    if kind in (MethodType, functools.partial, SimpleNamespace):
        return True
    if issubclass(kind, (dict, list, tuple, deque)):
        return len(value) <= MOST_ITEMS
    return is_module(value) or not (is_plumbing(kind) or isinstance(value, type | ModuleType))


@functools.lru_cache(maxsize=4096)
def is_plumbing(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    if str(kind.__module__).startswith(_STATEFUL_IN_TORCH) or kind.__name__ == "Namespace":
        return False
    is_standard = package in sys.stdlib_module_names and package != "__main__"
    return is_standard or package in _PLUMBING or is_ours(kind)


def is_ours(kind: type) -> bool:
    return any(str(base.__module__).startswith("orchestra.") for base in kind.__mro__)


def saved_names(module: Any) -> set[str]:
    """Return those of its own tensors that its `state_dict` has."""
    # Those of a scripted module are no dicts.
    names = {*module._parameters.keys(), *module._buffers.keys()}
    return names.difference(module._non_persistent_buffers_set)


@functools.lru_cache(maxsize=4096)
def is_of_library(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    installed = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    return file.startswith(installed) or str(module).startswith(("orchestra.", "builtins"))


def slots_of(holder: Any) -> Iterator[tuple[Step, Any]]:
    if isinstance(holder, FunctionType):
        for name in holder.__code__.co_freevars:
            if name not in getattr(holder, _CACHES, ()):
                yield ("cell", name), get(holder, ("cell", name))
    elif names := _BOUND.get(type(holder)):
        yield from ((("fixed", name), getattr(holder, name)) for name in names)
    elif isinstance(holder, dict):
        for index, (key, value) in enumerate(holder.items()):
            yield ("key", key) if type(key) in (str, int) else ("entry", index), value
    elif isinstance(holder, list | tuple | deque):
        how = "index" if isinstance(holder, list) else "entry"
        yield from (((how, index), value) for index, value in enumerate(holder))
    else:
        yield from _attributes_of(holder)


def get(holder: Any, step: Step) -> Any:
    if step[0] == "cell":
        try:
            return _cell(holder, step[1]).cell_contents
        except ValueError:
            return ABSENT
    return next((value for each, value in slots_of(holder) if each == step), ABSENT)


def can_put(step: Step) -> bool:
    return step[0] not in ("fixed", "entry", "itself")


def put(holder: Any, step: Step, value: Any) -> None:
    """`ABSENT` empties the slot."""
    how, key = step
    if value is ABSENT:
        if how == "index":
            del holder[key:]
        elif how == "key":
            holder.pop(key, None)
        elif how != "cell" and hasattr(holder, key):
            delattr(holder, key)
    elif how == "cell":
        _cell(holder, key).cell_contents = value
    elif how == "flag":
        if key in holder._parameters:
            holder._parameters[key].requires_grad_(value)
    elif how == "buffer" and key not in holder._buffers:
        vars(holder).pop(key, None)
        holder.register_buffer(key, value, persistent=False)
    elif how == "index":
        holder[key : key + 1] = [value]  # it may be a further item
    elif how == "key":
        holder[key] = value
    elif is_module(holder):
        setattr(holder, key, value)
    else:
        object.__setattr__(holder, key, value)  # even a frozen class's may have been changed so


def named(step: Step) -> str:
    how, key = step
    if how in ("key", "index", "entry"):
        return f"[{key!r}]"
    return {"flag": f".{key}.requires_grad", "itself": ".state_dict()"}.get(how, f".{key}")


def _attributes_of(holder: Any) -> Iterator[tuple[Step, Any]]:
    kind: type = type(holder)
    of_torch = is_module(holder)
    attributes = dict(vars(holder)) if hasattr(kind, "__dict__") and kind.__dictoffset__ else {}
    for name in _declared_slots(kind):
        if (value := getattr(holder, name, ABSENT)) is not ABSENT:
            attributes[name] = value
    left_out = _NO_STATE.union(attributes.get(_CACHES) or getattr(kind, _CACHES, ()))
    if of_torch and kind.__name__ in ("DistributedDataParallel", "OptimizedModule"):
        attributes = {"_modules": attributes["_modules"]}  # the rest is of this process
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.optim.Optimizer):
        yield ("itself", ""), holder
        for number, group in enumerate(holder.param_groups):
            yield from _numbered(f"param_groups[{number}]['params']", group["params"])
        left_out |= {"state", "param_groups", "defaults"}
    for name, value in attributes.items():
        if of_torch and name in _OF_MODULES:
            yield from (((_OF_MODULES[name], k), v) for k, v in value.items() if k not in left_out)
        elif name.startswith("_") and "_hooks" in name and isinstance(value, dict):
            yield from _numbered(name, () if "hooks_" in name else _users_hooks(value))
        elif name not in left_out:
            yield ("attribute", name), value
    for name, parameter in attributes.get("_parameters", {}).items() if of_torch else ():
        if parameter is not None:
            yield ("flag", name), parameter.requires_grad
            if hooks := parameter._backward_hooks:
                yield from _numbered(f"{name}._backward_hooks", _users_hooks(hooks))


def _numbered(name: str, values: Iterable[Any]) -> Iterator[tuple[Step, Any]]:
    return ((("fixed", f"{name}[{index}]"), value) for index, value in enumerate(values))


def _users_hooks(hooks: dict[Any, Any]) -> tuple[Any, ...]:
    """Without their keys, which torch counts up in each process."""
    inner = (getattr(each, "hook", getattr(each, "func", each)) for each in hooks.values())
    return tuple(each for each in inner if not is_of_library(getattr(each, "__module__", None)))


@functools.lru_cache(maxsize=4096)
def _declared_slots(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if type(member).__name__ == "member_descriptor"]


def _cell(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)]


def is_module(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.nn.Module)
