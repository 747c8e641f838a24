"""Finds the methods of a callback, and the attributes of a control, that nothing would heed.

They are only warned of, since code that this cannot see may use them.
"""

import difflib
import dis
import inspect
import re
import weakref
from collections.abc import Collection, Iterable, Iterator
from types import CodeType
from typing import Any, NamedTuple

from orchestra.core._control import TrainerControl
from orchestra.support import logger

# What the frameworks' words mean. The first of each row stands for the others.
_MEANINGS = {
    word: row.split()[0]
    for row in (
        "begin began beginning start started before pre setup backward",
        "end ended after post complete completed finish finished done teardown",
        "train training fit",
        "eval evaluate evaluation validate validation valid val",
        "test",
        "predict prediction",
        "load resume restore",
        "exception error interrupt",
        "optimizer optimiser optim grad gradient gradients",
        "save saved saving checkpoint ckpt",
        "log logged logging",
        "init initialize",
        "substep microbatch",
        "step batch iteration iter",
        "epoch",
        "stop terminate abort halt break exit quit cancel",
    )
    for word in row.split()
}
_UNITS = ("load", "exception", "optimizer", "save", "log", "init", "substep", "step", "epoch")
_PREFIXES = {"on", "ds", "sync"}
_FILLERS = {"should", "do", "force", "request", "early", "now", "model", "single"}
_FRAMEWORKS = {"orchestra", "transformers", "lightning", "pytorch_lightning", "keras", "paddle"}
# Transformers itself calls this only to upload to a hub, which no argument here asks for.
_NEVER_DUE = {"on_push_begin"}

_judged: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


class _Moment(NamedTuple):
    phase: str
    unit: str | None
    is_begin: bool


def warn_of_dead_hooks(callback: object, hooks: Collection[str], *, strict: bool = False) -> None:
    """Name each method that looks like one of *hooks*, but that neither they nor its class call.

    *callback* may be a class. Under *strict*, every `on_` method looks like a hook.
    """
    cls = callback if isinstance(callback, type) else type(callback)
    members = {name: value for owner in _owners(callback) for name, value in vars(owner).items()}
    inherited = {
        name for base in cls.__mro__ if _package(base) == "orchestra" for name in vars(base)
    }
    own = {
        name
        for owner in _owners(callback)
        if not isinstance(owner, type) or _package(owner) not in _FRAMEWORKS
        for name in vars(owner)
    }
    judged = _judged.setdefault(cls, set())
    for name in sorted(own - inherited - judged - _NEVER_DUE - set(hooks)):
        method = members[name]
        if name.startswith("_") or not (inspect.isroutine(method) or _is_plain_callable(method)):
            continue
        judged.add(name)
        is_alias = any(method is members.get(hook) for hook in hooks)
        is_suspect = (strict and name.startswith("on_")) or _looks_like_hook(name, method, hooks)
        if is_suspect and not is_alias and not _is_used(name, [callback]):
            nearest = _nearest_hook(name, hooks)
            hint = f"Did you mean {nearest!r}?" if nearest else f"The hooks are {', '.join(hooks)}."
            logger.warning(f"{cls.__name__}.{name} is not a hook, so it is never called. {hint}")


def warn_of_dead_flag(name: str, value: object, callbacks: Iterable[object]) -> None:
    """Say so if this attribute of a control looks like a flag. Any other is the user's own."""
    is_named_so = name.startswith("should")
    is_switch = type(value) is bool or "bool" in str(getattr(value, "dtype", ""))
    if name.startswith("_") or not (is_named_so or is_switch):
        return
    if nearest := _nearest_flag(name):
        hint = f"Did you mean {nearest!r}?"
    elif is_named_so and not _is_used(name, callbacks, only_reads=True):
        hint = f"The flags are {', '.join(TrainerControl.__dataclass_fields__)}."
    else:
        return
    logger.warning(f"control.{name} is not a flag, so the loop ignores it. {hint}")


def _owners(callback: object) -> list[object]:
    """Return whatever gives *callback* its attributes, the one that prevails last."""
    if isinstance(callback, type):
        return list(reversed(callback.__mro__))
    return [*_owners(type(callback)), *[callback] * hasattr(callback, "__dict__")]


def _package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_plain_callable(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _words(name: str) -> list[str]:
    """Split a name in either case style, and put each word's meaning in its place."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+", name)]
    return [_MEANINGS.get(word, word) for word in map(_respelt, words)]


def _respelt(word: str) -> str:
    known = [*_MEANINGS, *_FILLERS]
    swapped = (word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1))
    exact = [each for each in (word, *swapped) if each in known]
    return (exact or difflib.get_close_matches(word, known, cutoff=0.8) or [word])[0]


def _looks_like_hook(name: str, method: Any, hooks: Collection[str]) -> bool:
    words, meanings = set(_words(name)), set(_MEANINGS.values())
    if re.match("on[_A-Z]", name):
        return bool(words & meanings or difflib.get_close_matches(name, hooks, cutoff=0.8))
    # Without that prefix, it has to be nothing but a moment, such as `after_train_iter`.
    is_moment = len(words) > 1 and words <= meanings | _PREFIXES and bool(words & {"begin", "end"})
    is_misspelt = len(name) > len("send") and difflib.get_close_matches(name, hooks, cutoff=0.85)
    code = getattr(method, "__code__", None)
    is_lightnings = code and "pl_module" in code.co_varnames[: code.co_argcount]
    return bool(is_moment or is_misspelt or is_lightnings)


def _moment(name: str, hooks: Collection[str]) -> _Moment:
    test_means = "predict" if "on_test_end" in hooks else "eval"
    words = [test_means if word == "test" else word for word in _words(name)]
    phase = next((each for each in ("eval", "predict") if each in words), "train")
    unit = "optimizer" if "backward" in name else next((u for u in _UNITS if u in words), None)
    # An evaluation or a prediction is one epoch.
    return _Moment(phase, None if phase != "train" and unit == "epoch" else unit, "begin" in words)


def _nearest_hook(name: str, hooks: Collection[str]) -> str | None:
    wanted = _moment(name, hooks)

    def likeness(hook: str) -> tuple[bool, bool, float]:
        moment, spelling = _moment(hook, hooks), difflib.SequenceMatcher(None, name, hook).ratio()
        return moment.phase == wanted.phase, moment.is_begin == wanted.is_begin, spelling

    is_understood = all(word in _MEANINGS or word in _PREFIXES for word in _words(name))
    if not is_understood and (spelt := difflib.get_close_matches(name, hooks, cutoff=0.8)):
        return spelt[0]
    alike = [
        hook
        for hook in hooks
        if (moment := _moment(hook, hooks)).unit == wanted.unit
        and (moment.phase == "train") == (wanted.phase == "train")
    ]
    has_meaning = is_understood or wanted.unit or wanted.phase != "train"
    return max(alike, key=likeness) if alike and has_meaning else None


def _nearest_flag(name: str) -> str | None:
    words = set(_words(name))
    if name.startswith("should") and words & {"end", "skip"}:  # or it is a note, as `epoch_ended`
        words = {"stop"} | words - {"end", "skip"}
    elif name.endswith("ed") and not words & {"request"}:  # a note, such as `saved`
        return None
    flags = {
        "stop": "should_training_stop",
        "epoch stop": "should_epoch_stop",
        "save": "should_save",
        "eval": "should_evaluate",
        "log": "should_log",
    }
    if flag := flags.get(" ".join(sorted(words - _FILLERS - {"train"}))):
        return flag
    return next(iter(difflib.get_close_matches(name, flags.values(), cutoff=0.9)), None)


def _is_used(name: str, callbacks: Iterable[object], *, only_reads: bool = False) -> bool:
    """Tell whether their code has this attribute, or a string from which to build its name."""
    for owner in (owner for callback in callbacks for owner in _owners(callback)):
        for key, member in list(vars(owner).items()):
            # In a method of that very name, it is a call of `super()`.
            for each in _instructions(_code_of(member)) if key != name else ():
                text = each.argval
                is_string = each.opname == "LOAD_CONST"
                if not isinstance(text, str) or (only_reads and "STORE" in each.opname):
                    continue
                if text == name or (is_string and text.endswith("_") and name.startswith(text)):
                    return True
    return False


def _code_of(member: Any) -> CodeType | None:
    function = member.fget if isinstance(member, property) else member
    if not inspect.isroutine(function):
        return None
    return getattr(inspect.unwrap(function), "__code__", None)


def _instructions(code: CodeType | None) -> Iterator[dis.Instruction]:
    if code:
        yield from dis.get_instructions(code)
        for inner in code.co_consts:
            if isinstance(inner, CodeType):
                yield from _instructions(inner)
