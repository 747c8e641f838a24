"""How a run was carried out. None of this is part of its history."""

from typing import Any, Literal

from orchestra.events._base import Event, builtin


@builtin("run.attempt_started", operational=True)
class AttemptStarted(Event):
    """A call of `train()` took over the folder, at *step*.

    *resumed_from* names its checkpoint. Without one, *initial_weights* is the model's checksum.
    """

    attempt: int
    step: int
    resumed_from: str | None
    initial_weights: str | None
    arguments: dict[str, Any]
    environment: dict[str, Any]


@builtin("run.attempt_ended", operational=True)
class AttemptEnded(Event):
    """`train()` is returning, or raising *error*. An attempt that was killed has no such event.

    One that left in good order has an *interruption*: a signal's name, "time limit" or "rollback".
    """

    error: str | None
    interruption: str | None = None


@builtin("run.resume_checked", operational=True)
class ResumeChecked(Event):
    """An attempt has compared the steps that it took again with those of the earlier attempts.

    If it "diverged", that was at *step*, and *reason* is what differed: "rows", "batch", "learning
    rate", "loss", "weights" or "loaded state". If it is "unchecked", *reason* says why. One that
    *departs* from the earlier attempts, on purpose or not, is no measure for later ones.
    """

    outcome: Literal["matched", "diverged", "unchecked"]
    matched_steps: int
    step: int | None
    reason: str | None
    departs: bool


@builtin("run.surroundings_changed", operational=True)
class SurroundingsChanged(Event):
    """A resume has found other versions or the like. *changes* has `[old, new]` by name."""

    changes: dict[str, list[Any]]


@builtin("run.state_restored", operational=True)
class StateRestored(Event):
    """The events before a resumed checkpoint are missing or damaged; this is their fold."""

    snapshot: dict[str, Any]


@builtin("run.checkpoint_committed", operational=True)
class CheckpointCommitted(Event):
    """The folder *name* is whole and on disk. In the background, it cost training *stall* s."""

    name: str
    stall: float | None = None


@builtin("run.checkpoint_deleted", operational=True)
class CheckpointDeleted(Event):
    """The folder *name* was rotated out."""

    name: str


@builtin("run.sources_described", operational=True)
class SourcesDescribed(Event):
    """How this attempt's positions map to the rows of each source, and where their names are."""

    sources: list[dict[str, Any]]


@builtin("run.forked", operational=True)
class Forked(Event):
    """This folder was branched at *step* from the run with the id *parent*, then in *folder*."""

    parent: str
    folder: str
    step: int
