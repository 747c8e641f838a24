"""Where a journal folder keeps the commands to its run. A bucket's mirror delivers them there."""

from pathlib import Path

INBOX, RECORD_PREFIX = "inbox", "command-"
MOST_BYTES = 1 << 20


def waiting(journal: Path, name: str) -> Path:
    return journal / INBOX / f"{name}.json"


def recorded(journal: Path, name: str) -> Path:
    return journal / f"{RECORD_PREFIX}{name}.json"
