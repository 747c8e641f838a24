"""The learning-rate schedules by name: their settings, and the factor after each step."""

import math
from typing import Any

import attrs

from orchestra.support import checks

PLATEAU = "reduce_lr_on_plateau"

KINDS: dict[str, dict[str, Any]] = {
    "linear": {},
    "constant": {},
    "constant_with_warmup": {},
    "cosine": {"num_cycles": 0.5},
    "cosine_with_min_lr": {"num_cycles": 0.5, "min_lr": None, "min_lr_rate": None},
    "cosine_with_restarts": {"num_cycles": 1},
    "polynomial": {"lr_end": 1e-7, "power": 1.0},
    "inverse_sqrt": {"timescale": None},
    PLATEAU: {
        "mode": None,
        "factor": 0.1,
        "patience": 10,
        "threshold": 1e-4,
        "cooldown": 0,
        "min_lr": 0.0,
    },
}
"""Each one's `lr_scheduler_kwargs`, with their defaults."""


def settings_for(kind: str, given: dict[str, Any] | None) -> dict[str, Any]:
    for name, value in (given or {}).items():
        if name not in KINDS[kind]:
            takes = ", ".join(KINDS[kind]) or "none"
            raise ValueError(f"lr_scheduler_kwargs has {name!r}, but {kind} takes {takes}.")
        if name != "mode":
            checks.number(
                f"lr_scheduler_kwargs[{name!r}]", value, 0, 1 if name == "factor" else math.inf
            )
        elif value not in ("min", "max"):
            raise ValueError(f"lr_scheduler_kwargs['mode'] must be 'min' or 'max', not {value!r}.")
    settings = {**KINDS[kind], **(given or {})}
    if kind == "cosine_with_min_lr" and (settings["min_lr"] is None) == (
        settings["min_lr_rate"] is None
    ):
        raise ValueError(f"{kind} needs one of min_lr and min_lr_rate in lr_scheduler_kwargs.")
    return settings


@attrs.frozen
class Curve:
    kind: str
    warmup_steps: int
    max_steps: int
    settings: dict[str, Any]

    def factor(self, steps: int, base_rate: float) -> float:
        """Return the share of *base_rate* for the step that has *steps* before it."""
        kind, warmup, settings = self.kind, self.warmup_steps, self.settings
        if kind == "constant":
            return 1.0
        if steps < warmup:
            return steps / warmup
        left = max(0.0, (self.max_steps - steps) / max(1, self.max_steps - warmup))
        if kind == "linear":
            return left
        if kind == "inverse_sqrt":
            timescale = settings["timescale"] or warmup or 10_000
            return 1 / math.sqrt((steps - warmup + timescale) / timescale)
        if kind == "cosine_with_restarts":
            return _half_cosine(settings["num_cycles"] * (1 - left) % 1) if left else 0.0
        if kind == "constant_with_warmup":
            return 1.0
        if kind == "polynomial":
            share, floor = left ** settings["power"], settings["lr_end"] / (base_rate or 1)
        else:
            share = _half_cosine(2 * settings["num_cycles"] * (1 - left))
            floor = settings.get("min_lr_rate") or (settings.get("min_lr") or 0) / (base_rate or 1)
        return float(share * (1 - floor) + floor)


def _half_cosine(progress: float) -> float:
    return 0.5 * (1 + math.cos(math.pi * progress))
