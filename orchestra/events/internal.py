"""What other packages of Orchestra use of the events. None of this is public."""

from orchestra.events._base import SEGMENT_KIND, STEP_LINE_KIND, class_of, is_builtin
from orchestra.events._bus import Turn
from orchestra.events._comparing import comparable, is_timing, mark_as_timing, timing_keys

__all__ = [
    "SEGMENT_KIND",
    "STEP_LINE_KIND",
    "Turn",
    "class_of",
    "comparable",
    "is_builtin",
    "is_timing",
    "mark_as_timing",
    "timing_keys",
]
