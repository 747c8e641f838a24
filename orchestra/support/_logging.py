"""The `orchestra` logger, which reaches stderr however the root logger is set up."""

import logging
import sys

logger = logging.getLogger("orchestra")


class _CurrentStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if logger.propagate and any(_prints(each, record) for each in logging.root.handlers):
            return
        try:
            print(f"orchestra: {printable(record.getMessage())}", file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


OF_THIS_RANK = {"is_of_this_rank": True}
"""The `extra` for a message that rank 0 does not give too."""


def speak_as(rank: int) -> None:
    """On any rank but 0, keep only the messages that concern that rank, and name it in them."""

    def is_kept(record: logging.LogRecord) -> bool:
        record.msg = f"Rank {rank}: {record.msg}"
        return hasattr(record, "is_of_this_rank")

    if rank and not logger.filters:
        logger.addFilter(is_kept)


def printable(text: str) -> str:
    """Escape what a terminal would obey rather than show."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _prints(handler: logging.Handler, record: logging.LogRecord) -> bool:
    return getattr(handler, "stream", None) is sys.stderr and record.levelno >= handler.level


logger.addHandler(_CurrentStderr())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
