"""Which pipeline has the profiler, and which has autotune. They exclude each other."""

import threading
import weakref
from typing import NamedTuple

from orchestra.dataset import config
from orchestra.dataset._tuning.profile import Profile, Recording
from orchestra.support import logger

_REFUSAL = "Cannot enable AutoTune for the current data pipeline as "


class Feature:
    """Has at most one owner, which it does not keep alive."""

    def __init__(self) -> None:
        self._owner: weakref.ref[object] | None = None

    def has_owner(self) -> bool:
        return self._owner is not None and self._owner() is not None

    def give_to(self, owner: object | None) -> None:
        self._owner = None if owner is None else weakref.ref(owner)

    def take_from(self, owner: object) -> None:
        if self._owner is not None and self._owner() is owner:
            self._owner = None


class Claim(NamedTuple):
    profile: Profile | None = None
    owns_autotune: bool = False


class Ownership:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.autotune = Feature()
        self.profiler = Feature()
        self.profiler_is_active = False
        self.recording = Recording()
        self.profiles: list[Profile] = []

    def claim(self, pipeline: object) -> Claim:
        """Settle what a new pipeline gets, from the settings of this moment."""
        wants_autotune = config.get_enable_autotune()
        with self.lock:
            if self.profiler_is_active:
                return Claim(profile=self._claim_profiler(pipeline, wants_autotune))
            if wants_autotune and self.autotune.has_owner():
                logger.warning(f"{_REFUSAL}it is already enabled for another data pipeline.")
            elif wants_autotune:
                self.autotune.give_to(pipeline)
                return Claim(owns_autotune=True)
        return Claim()

    def release(self, pipeline: object) -> None:
        with self.lock:
            self.autotune.take_from(pipeline)
            self.profiler.take_from(pipeline)

    def _claim_profiler(self, pipeline: object, wants_autotune: bool) -> Profile | None:
        if self.profiler.has_owner():
            logger.warning("Dataset Profiling is already enabled for a different data pipeline.")
            if wants_autotune:
                logger.warning(f"{_REFUSAL}Dataset Profiling is enabled for another data pipeline.")
            return None
        if wants_autotune:
            logger.warning(
                f"{_REFUSAL}Dataset Profiling is already enabled for the current data pipeline."
            )
        self.profiler.give_to(pipeline)
        self.profiles.append(Profile(self.recording))
        return self.profiles[-1]


OWNERSHIP = Ownership()
