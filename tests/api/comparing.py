"""What would break code that was written for a released API. Additions do not."""

POSITIONAL = ("positional_only", "positional_or_keyword")
VARIADIC = ("var_positional", "var_keyword")


def breaks(released, current):
    return [
        f"{path}: {problem}"
        for path, entry in released.items()
        for problem in (_of_entry(entry, current[path]) if path in current else ["is gone"])
    ]


def _of_entry(old, new):
    if old["is"] != new["is"]:
        yield f"was {old['is']}, and is {new['is']}"
        return
    if "value" in old and old["value"] != new.get("value"):
        yield f"was {old['value']}, and is {new.get('value')}"
    yield from (f"is no longer a {name}" for name in _only_in(old, new, "bases"))
    yield from (f"no longer allows {name}" for name in _only_in(old, new, "allows"))
    yield from (f"subclasses now need {name}" for name in _only_in(new, old, "abstract"))
    if "parameters" in old:
        yield from _of_parameters(old["parameters"], new.get("parameters", []))


def _only_in(one, other, key):
    return [each for each in one.get(key, ()) if each not in other.get(key, ())]


def _of_parameters(old, new):
    before, now = _by_name(old), _by_name(new)
    for name, (position, kind, default) in before.items():
        if name not in now:
            yield f"{name} is gone"
            continue
        new_position, new_kind, new_default = now[name]
        if new_kind not in (kind, "positional_or_keyword"):
            yield f"{name} was {kind}, and is {new_kind}"
        elif kind in (*POSITIONAL, "var_positional") and position != new_position:
            yield f"{name} has moved"
        if default and default != new_default:
            yield f"{name} had the default {default[0]}, and has {(new_default or ['none'])[0]}"
    for name, (_, kind, default) in now.items():
        if name not in before and not default and kind not in VARIADIC:
            yield f"{name} is new and required"


def _by_name(parameters):
    """No caller sees the name of `*args` or `**keywords`, so those go by their kind."""
    return {
        kind if kind in VARIADIC else name: (position, kind, default)
        for position, (name, kind, *default) in enumerate(parameters)
    }
