"""The list of callbacks that a run has: the flow, the trackers, the user's, and a display."""

from collections.abc import Iterable

from orchestra.callbacks._flow import DEFAULT_CALLBACKS
from orchestra.callbacks._handler import CallbackHandler, CallbackOrClass
from orchestra.callbacks._progress import PrinterCallback, ProgressCallback
from orchestra.callbacks._registering import callback_named
from orchestra.core import TrainingArguments, tracker_names


def standard_handler(
    args: TrainingArguments, callbacks: Iterable[CallbackOrClass] | None, *keywords: object
) -> CallbackHandler:
    """*keywords* are the model, the processing class, the optimiser and the scheduler."""
    if not isinstance(callbacks, Iterable | None) or isinstance(callbacks, str):
        raise TypeError(f"callbacks must be a list. Write callbacks=[{callbacks!r}].")
    names = tracker_names(args) if args.should_log else []
    trackers = [callback_named(name, "report_to") for name in names]
    display = PrinterCallback if args.disable_tqdm else ProgressCallback
    handler = CallbackHandler(
        [*DEFAULT_CALLBACKS, *trackers, *(callbacks or ()), display], *keywords
    )
    handler._guard.trackers += trackers
    return handler
