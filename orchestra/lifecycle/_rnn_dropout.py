"""Makes the dropout of cuDNN's LSTM and GRU follow from the GPU's generator.

cuDNN keeps a state of its own, which nothing can read. torch seeds it anew from the generator
whenever that has been set, as it is by an evaluation or a resume. So that those change nothing, the
generator is set to its own state at every step. A model without such dropout draws the same.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from orchestra import events
from orchestra.lifecycle._part import Draft, Part
from orchestra.lifecycle._resume import Resume

_KEY = "renews_rnn_dropout"


class RnnDropout(Part):
    def __init__(self) -> None:
        self._torch = sys.modules.get("torch")
        self._renews = True

    @contextmanager
    def renewing(self, bus: events.EventBus) -> Iterator[None]:
        has_cudnn = self._torch and self._torch.backends.cudnn.is_available()
        with ExitStack() as stack:
            for kind in (events.StepBegan, events.EpochBegan, events.EpochEnded) * bool(has_cudnn):
                stack.callback(bus.subscribe(kind, self._renew).remove)
            yield

    def save(self, draft: Draft) -> None:
        if self._renews:
            draft.record[_KEY] = True
        self._renew()  # as it will be after a resume

    def load(self, resume: Resume) -> None:
        self._renews = _KEY in resume.record  # a run of format 1 keeps its masks

    def _renew(self, _: object = None) -> None:
        if self._renews and self._torch and (cuda := self._torch.cuda).is_initialized():
            cuda.set_rng_state_all(cuda.get_rng_state_all())
