"""The private parts of the reading side that tests need, so that a move changes only this file."""

from unittest import mock

from orchestra.integrations._mlflow_store import local_client
from orchestra.integrations._tracker import TrackedRun
from orchestra.integrations._wandb import earlier_rows
from orchestra.journal import _history, _segment_reader, _writer
from orchestra.report import _page
from orchestra.report._metrics import MOST_METRICS
from orchestra.report._series import Sample, Series, thinned

__all__ = [
    "MOST_METRICS",
    "Sample",
    "Series",
    "TrackedRun",
    "earlier_rows",
    "local_client",
    "thinned",
]


def as_a_long_journal():
    """In the block, only the lines that are used are checked."""
    return mock.patch.object(_history, "_CHECKED_WHOLE_BYTES", 0)


def reading_blocks_of(size):
    return mock.patch.multiple(_segment_reader, _BLOCK_BYTES=size, _NEARBY_BYTES=size)


def journal_clock(clock):
    return mock.patch.object(_writer, "time", clock)


def report_points(count):
    return mock.patch.object(_page, "_POINTS", count)
