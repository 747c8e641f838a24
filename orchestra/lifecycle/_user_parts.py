"""The parts that the user names, in `parts.json` and `parts.safetensors`."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from orchestra.checkpoint import Checkpoint, Contents
from orchestra.codec.arrays import fingerprint
from orchestra.errors import DamagedCheckpointError, ResumeError
from orchestra.lifecycle._part import Draft, Part
from orchestra.lifecycle._resume import Resume, own_file
from orchestra.state import Parts

_NAME = "parts"


class UserParts(Part):
    """Each rank saves its own, but leaves out the arrays that equal those of rank 0."""

    def __init__(self, parts: object, rank: int, saved_elsewhere: Iterable[Any] = ()) -> None:
        if not isinstance(parts, Mapping) or not all(isinstance(name, str) for name in parts):
            raise TypeError(
                'parts must be a dict by name, such as {"model": model, "optimizer": optimizer}, '
                f"but got {parts!r:.80}."
            )
        self._names = list(parts)
        self._rank, self._file = rank, own_file(rank, _NAME)
        self.live = Parts(parts, saved_elsewhere)

    def __bool__(self) -> bool:
        return bool(self._names)

    def save(self, draft: Draft) -> None:
        packed, arrays = self.live.pack()

        def add() -> None:
            own = arrays
            if draft.ranks.size > 1:
                digests = {key: fingerprint(array) for key, array in arrays.items()}
                leaders = draft.ranks.from_leader(lambda: digests)
                own = {
                    k: a for k, a in own.items() if not self._rank or digests[k] != leaders.get(k)
                }
            draft.own |= Contents.of_packed(self._file, packed, own)

        if packed:
            draft.format = 2
            draft.later(add)

    def load(self, resume: Resume) -> None:
        self._mismatches = self._restore(resume.checkpoint)

    def reload(self, resume: Resume) -> None:
        super().reload(resume)
        resume.mismatches += self._mismatches

    def load_best(self, checkpoint: Checkpoint) -> None:
        self._restore(checkpoint)

    def _restore(self, checkpoint: Checkpoint) -> list[str]:
        file = self._file if checkpoint.has(self._file) else _NAME
        packed = checkpoint.packed(file) if checkpoint.has(file) else {}
        if packed.keys() != set(self._names):
            raise ResumeError(
                f"Cannot resume from {checkpoint.path}: it has the parts {list(packed)}, and this "
                f"run has {self._names}. Give the same parts, or start a new run."
            )
        with checkpoint.arrays(file) as own, checkpoint.arrays(_NAME) as leaders:
            try:
                return self.live.restore(packed, ChainMap(own, leaders))  # type: ignore[arg-type]
            except DamagedCheckpointError:
                raise
            except ValueError as error:
                raise ResumeError(
                    f"Cannot resume from {checkpoint.path}: {error!s:.500}. Build the parts as "
                    "they were when the run began, or start a new run."
                ) from error

    def weights(self) -> dict[str, Any]:
        return {f"{_NAME}.{key}": array for key, array in self.live.pack()[1].items()}

    def digested(self) -> dict[str, Any]:
        return self.live.weights()
