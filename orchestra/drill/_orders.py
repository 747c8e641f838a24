"""What the drill tells one launch of the script."""

import os
from enum import StrEnum
from functools import cache
from pathlib import Path

import msgspec

from orchestra.support.sandbox import VARIABLE


class Activity(StrEnum):
    """What the loop is busy with. Each lasts until the next begins."""

    STEP = "step"
    EVALUATION = "evaluation"
    SAVE = "save"


class Kill(msgspec.Struct, frozen=True):
    """A *rank* dies *delay* seconds into an activity. *call* counts the calls of `train()`."""

    call: int
    step: int
    activity: Activity
    delay: float
    rank: int = 0


class Visiting(msgspec.Struct, frozen=True, kw_only=True):
    """Redo the steps *first* to *last* of a *run*, in place of a drill."""

    run: str
    first: int
    last: int
    call: int | None
    """Which of the script's runs that is, from 1, if the user has said."""
    describes: bool
    saves: bool
    debugs: bool

    def link_in(self, scratch: Path) -> Path:
        """Return the path by which the script reads the run, since its own is redirected."""
        return scratch / "run"

    def calls_in(self, scratch: Path) -> Path:
        """Return the folder with a file for each of the script's runs, naming its output_dir."""
        return scratch / "calls"

    def answer_in(self, scratch: Path) -> Path:
        return scratch / "answer.json"

    def saved_in(self, scratch: Path) -> Path:
        return scratch / "saved"


class Orders(msgspec.Struct, frozen=True, kw_only=True):
    drill_pid: int
    scratch: str
    """Where this launch may write."""
    launch: int
    max_steps: int | None
    kill: Kill | None = None
    save_intervals: dict[int, float] = {}
    """For each call that needs `resume-` saves from the drill, the seconds between them."""
    resumable: frozenset[int] = frozenset()
    """The calls that have an output_dir to themselves, so that any save in it is theirs."""
    changes_ranks: bool = False
    """Whether the number of ranks differs between the drill's launches."""
    ranks: int | None = None
    """How many this launch is to have, if the drill has chosen that."""
    visit: Visiting | None = None

    @property
    def folder(self) -> Path:
        return Path(self.scratch)

    def to_environment(self) -> dict[str, str]:
        return {VARIABLE: msgspec.json.encode(self).decode()}

    @staticmethod
    @cache  # the script may clear its environment
    def from_environment() -> "Orders":
        return msgspec.json.decode(os.environ[VARIABLE], type=Orders)
