"""Checks that your own callbacks and pipelines resume exactly, and strategies for your tests."""

from orchestra.support import require

require("hypothesis", extra="testing", needed_by="orchestra.testing")

from orchestra.testing import strategies  # noqa: E402
from orchestra.testing._callback_check import check_callback  # noqa: E402
from orchestra.testing._dataset_check import check_dataset  # noqa: E402

__all__ = ["check_callback", "check_dataset", "strategies"]
