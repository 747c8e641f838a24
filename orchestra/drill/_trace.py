"""Folds the records of a run's launches into what each call of `train()` came to."""

import attrs

from orchestra.drill._records import Began, Inputs, Record, Spent, Updated


@attrs.define
class Trace:
    """A call of `train()` or a `LiveRun`, on one rank, over all launches.

    A step's last taking counts.
    """

    attempts: list[Began] = attrs.Factory(list)
    inputs: dict[int, Inputs] = attrs.Factory(dict)
    updated: dict[int, str] = attrs.Factory(dict)
    spent: list[Spent] = attrs.Factory(list)

    def add(self, record: Record) -> None:
        match record:
            case Began():
                self.attempts.append(record)
            case Inputs(step=step):
                self._forget_from(step)
                self.inputs[step] = record
            case Updated(step=step, weights=weights):
                self.updated[step] = weights
            case Spent():
                self.spent.append(record)

    @property
    def is_own_loop(self) -> bool:
        return any(each.is_own_loop for each in self.attempts)

    @property
    def ranks(self) -> int:
        """How many the latest launch had."""
        return self.attempts[-1].ranks if self.attempts else 1

    @property
    def resumes(self) -> list[int]:
        """The steps of the saves by which one launch took over from another."""
        return [each.step for each in self.attempts if each.step > self.attempts[0].step]

    @property
    def has_trained_on(self) -> bool:
        """Whether a step followed any of the resumes."""
        return any(step + 1 in self.updated for step in self.resumes)

    def _forget_from(self, step: int) -> None:
        for by_step in (self.inputs, self.updated):
            while by_step and next(reversed(by_step)) >= step:
                by_step.popitem()
