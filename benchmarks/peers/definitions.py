"""What a workload consists of."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

SCALE_VARIABLE = "PEERS_SCALE"


def scaled(count):
    """Return a length as `--scale` has it, which reaches each turn through the environment."""
    return max(1, round(count * float(os.environ.get(SCALE_VARIABLE, "1"))))


@dataclass(frozen=True)
class Target:
    """A bound on the figure of *subject* over that of the best of *rivals*."""

    subject: str
    rivals: list[str]
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A contender takes an empty folder, and returns its figure and the work that it did.

    It may also return further numbers by name, whose medians are shown beside the figure.
    """

    description: str
    unit: str
    work: dict
    """What every contender must be seen to have done, or its figure does not count."""
    limit: dict[str, Callable] = field(default_factory=dict)
    orchestra: dict[str, Callable]
    peers: dict[str, Callable]
    targets: list[Target]
    prepare: Callable[[Path], None] = lambda folder: None
    """Writes what contenders read into the parent of their folders, which all workloads share."""

    def contenders(self):
        """Return the role and the function of each, by name."""
        roles = {"limit": self.limit, "orchestra": self.orchestra, "peer": self.peers}
        return {name: (role, run) for role, named in roles.items() for name, run in named.items()}
