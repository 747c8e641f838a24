"""Internal: `TrainerCallback`, the built-in callbacks, and the calling of hooks."""

from orchestra.callbacks._adapter import HOOKS, VALUES_KEYWORD, HookAdapter
from orchestra.callbacks._base import HOOK_NAMES, TrainerCallback
from orchestra.callbacks._early_stopping import EarlyStoppingCallback
from orchestra.callbacks._flow import DEFAULT_CALLBACKS, DefaultFlowCallback
from orchestra.callbacks._handler import CallbackHandler, CallbackOrClass
from orchestra.callbacks._hooks import Guard, ignores_keywords
from orchestra.callbacks._loss_guard import Action, LossGuardCallback
from orchestra.callbacks._progress import PrinterCallback, ProgressCallback
from orchestra.callbacks._registering import callback_named, has_hooks, register_callback
from orchestra.callbacks._run_style import RunStyleAdapter
from orchestra.callbacks._standard import standard_handler

__all__ = [
    "DEFAULT_CALLBACKS",
    "HOOKS",
    "HOOK_NAMES",
    "VALUES_KEYWORD",
    "Action",
    "CallbackHandler",
    "CallbackOrClass",
    "DefaultFlowCallback",
    "EarlyStoppingCallback",
    "Guard",
    "HookAdapter",
    "LossGuardCallback",
    "PrinterCallback",
    "ProgressCallback",
    "RunStyleAdapter",
    "TrainerCallback",
    "callback_named",
    "callback_states",
    "has_hooks",
    "ignores_keywords",
    "register_callback",
    "standard_handler",
]
