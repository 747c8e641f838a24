"""The learning-rate schedules that the arguments describe, for any backend's optimiser."""

import math
from typing import Any

import attrs

from orchestra.core import Curve


class RateSchedule:
    """Has the methods and attributes of a torch scheduler that callbacks use."""

    def __init__(self, optimizer: Any, curve: Curve) -> None:
        self.optimizer = optimizer
        self.base_lrs: list[float] = []
        self.last_epoch = 0
        """The number of steps taken, under torch's name for it."""
        self._curve = curve
        self._rates: list[float] = []
        self._refresh()

    def step(self) -> None:
        self.last_epoch += 1
        self._refresh()

    def get_last_lr(self) -> list[float]:
        return [group.get("lr") or 0.0 for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": self.base_lrs, "rates": self._rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the saved step, along this schedule's own curve."""
        self.last_epoch = state["last_epoch"]
        self.base_lrs, self._rates = list(state["base_lrs"]), list(state["rates"])
        self._refresh()

    def _follow(self, curve: Curve) -> None:
        self._curve = curve
        self._refresh()

    def _refresh(self) -> None:
        if len(groups := self.optimizer.param_groups) > len(self.base_lrs):
            added = groups[len(self.base_lrs) :]
            self.base_lrs += [g.setdefault("initial_lr", float(g.get("lr") or 0.0)) for g in added]
        factor = self._curve.factor(self.last_epoch, self.base_lrs[0] if groups else 0.0)
        rates = [base * factor for base in self.base_lrs] if factor != 1 else self.base_lrs
        # Written only when they change, so under a constant schedule a callback's rate stays.
        if rates != self._rates:
            self._rates = list(rates)
            for group, rate in zip(groups, rates, strict=False):
                if group.get("lr") is not None:  # or the optimiser finds its own step sizes
                    group["lr"] = rate


@attrs.define
class PlateauSchedule:
    """Has the rule of torch's `ReduceLROnPlateau`, which takes only torch's optimisers."""

    optimizer: Any
    mode: str
    factor: float
    patience: int
    threshold: float
    cooldown: int
    min_lr: float
    best: float | None = None
    num_bad_epochs: int = 0
    cooldown_counter: int = 0

    def step(self, value: float) -> None:
        if self._is_gain(value):
            self.best, self.num_bad_epochs = value, 0
        else:
            self.num_bad_epochs += 1
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for group in self.optimizer.param_groups:
                group["lr"] = min(group["lr"], max(group["lr"] * self.factor, self.min_lr))

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {
            name: getattr(self, name) for name in ("best", "num_bad_epochs", "cooldown_counter")
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.state_dict():
            setattr(self, name, state[name])

    def _is_gain(self, value: float) -> bool:
        if self.best is None:
            return not math.isnan(value)
        gain = value - self.best if self.mode == "max" else self.best - value
        return gain > self.threshold * abs(self.best)
