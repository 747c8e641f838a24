"""How many cores this process may keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from orchestra.support import launcher


def available_cores(root: Path = Path("/")) -> float:
    """Return this rank's part of the affinity or of the least cgroup quota, perhaps a fraction."""
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    return min([count, *_quotas(root)]) / launcher.on_this_machine()


def _quotas(root: Path) -> Iterator[float]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # A parent's quota binds too, and in a container only the top of the path is mounted.
        group = Path(path.lstrip("/"))
        for each in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                if (quota := _quota(root / "sys/fs/cgroup" / controllers / each, controllers)) > 0:
                    yield quota


def _quota(folder: Path, controllers: str) -> float:
    names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
    quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
    return quota / period
