"""Internal: the HTML page of `orchestra report`."""

from orchestra.report._page import write_report

__all__ = ["write_report"]
