"""The learning-rate schedule that the arguments describe, for any backend's optimiser."""

from typing import Any


class RateSchedule:
    """Has the methods and attributes of a torch scheduler that callbacks use."""

    def __init__(self, optimizer: Any, kind: str, warmup_steps: int, max_steps: int) -> None:
        self.optimizer = optimizer
        self.base_lrs: list[float] = []
        self.last_epoch = 0
        """The number of steps taken, under torch's name for it."""
        self._kind = kind
        self._warmup_steps = warmup_steps
        self._max_steps = max_steps
        self._rates: list[float] = []
        self._refresh()

    def step(self) -> None:
        self.last_epoch += 1
        self._refresh()

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": self.base_lrs, "rates": self._rates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from the saved step, along this schedule's own curve."""
        self.last_epoch = state["last_epoch"]
        self.base_lrs, self._rates = list(state["base_lrs"]), list(state["rates"])
        self._refresh()

    def _refresh(self) -> None:
        if len(groups := self.optimizer.param_groups) > len(self.base_lrs):
            added = groups[len(self.base_lrs) :]
            self.base_lrs += [group.setdefault("initial_lr", float(group["lr"])) for group in added]
        factor = self._factor(self.last_epoch)
        rates = [base * factor for base in self.base_lrs] if factor != 1 else self.base_lrs
        # Written only when they change, so under a constant schedule a callback's rate stays.
        if rates != self._rates:
            self._rates = list(rates)
            for group, rate in zip(groups, rates, strict=False):
                group["lr"] = rate

    def _factor(self, steps: int) -> float:
        if self._kind == "constant":
            return 1.0
        if steps < self._warmup_steps:
            return steps / self._warmup_steps
        return max(0.0, (self._max_steps - steps) / max(1, self._max_steps - self._warmup_steps))
