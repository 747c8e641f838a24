"""The texts with which `check_callback` fails."""

from collections.abc import Collection

from orchestra.testing._callback_faults import Fault
from orchestra.testing._memory import Home
from orchestra.testing._report import report

_IGNORE = "If it is harmless, give check_callback ignore={}."


def unrepeatable(callback: str, fault: Fault, case: list[str]) -> AssertionError:
    shared = [name for name, home in fault.culprits.items() if home is not Home.INSTANCE]
    remedy = (
        f"Keep {_listed(shared)} in the instance, and export it. A new callback has to start anew."
        if shared
        else "Look for a clock, a generator without a seed, or something kept outside the "
        "callback. Draw from the global generators, which a run seeds and saves."
    )
    where = f", in {_named(fault)}" if fault.culprits else ""
    return report(
        f"Two unbroken runs of {callback} differ{where}.",
        fault.evidence,
        case,
        _with_way_out(remedy, fault),
    )


def inexact(
    callback: str, fault: Fault, exported: Collection[str] | None, case: list[str]
) -> AssertionError:
    left_out = {name: home for name, home in fault.culprits.items() if name not in (exported or ())}
    if left_out:
        fault = fault._replace(culprits=left_out)
        cause = f"{_named(fault)} {'is' if len(left_out) == 1 else 'are'} not exported"
        remedy = _how_to_export(callback, left_out, is_exportable=exported is not None)
    elif fault.culprits:
        cause = f"{_named(fault)} does not come back as it was, although state() lists it"
        remedy = "Make state() return it whole, and from_state() put it back."
    else:
        cause = "no attribute shows why"
        remedy = (
            "Look for something kept in a file or a library's object, or for a change to args or "
            "to the list of callbacks. Keep it in an attribute, and export that."
        )
    headline = f"A resume differs from the unbroken run of {callback}: {cause}."
    return report(headline, fault.evidence, case, _with_way_out(remedy, fault))


def _how_to_export(callback: str, culprits: dict[str, Home], *, is_exportable: bool) -> str:
    entries = ", ".join(f'"{name}": self.{name}' for name in culprits)
    elsewhere = [name for name, home in culprits.items() if home is not Home.INSTANCE]
    move = f"Keep {_listed(elsewhere)} in the instance. " if elsewhere else ""
    if is_exportable:
        return f'{move}Add {entries} to the "attributes" that state() returns.'
    return (
        f"{move}Make {callback} an orchestra.ExportableState, with a state() that returns "
        f'{{"attributes": {{{entries}}}}}.'
    )


def _with_way_out(remedy: str, fault: Fault) -> str:
    if any("a random generator" in line for line in fault.evidence):
        remedy = (
            "Draw from the global generators, which a run seeds and saves. A generator of your "
            "own needs a seed, and a property through which state() exports its state."
        )
    return f"{remedy} {_IGNORE.format(list(fault.culprits))}" if fault.culprits else remedy


def _named(fault: Fault) -> str:
    return " and ".join(f"the {home} {name!r}" for name, home in fault.culprits.items())


def _listed(names: list[str]) -> str:
    return " and ".join(map(repr, names))
