"""Finds the checkpoints that a resumed run will need, and that its folder lacks."""

from pathlib import Path

from orchestra.checkpoint import _manifest, _visibility
from orchestra.checkpoint._store import CheckpointStore, checkpoint_name
from orchestra.core import CHECKPOINT_NAME
from orchestra.errors import DamagedCheckpointError, ResumeError
from orchestra.training._guarding import guard_of
from orchestra.training._job import Job
from orchestra.training._start import Start


def checkpoints_to_copy(
    job: Job, start: Start, store: CheckpointStore, *, keeps_best: bool
) -> dict[str, Path]:
    """Return them by name. Raise if the best model will be missed."""
    assert start.checkpoint
    state, copies = start.record["fold"]["state"], {}
    own, best = checkpoint_name(state["global_step"]), state["best_model_checkpoint"]

    def stays(name: str) -> bool:
        path = store.folder / name
        return (
            bool(CHECKPOINT_NAME.fullmatch(name)) and path.is_dir() and path not in start.displaced
        )

    guard = guard_of(job)
    if guard and guard.action == "rollback" and start.record["save_is_pending"] and not stays(own):
        copies[own] = start.checkpoint
    is_loaded_at_end = job.bench.args.load_best_model_at_end
    if best is None or not keeps_best or (stays(best) and not is_loaded_at_end):
        return copies
    beside = start.checkpoint if best == own else start.checkpoint.resolve().parent / best
    try:
        _check_best(best, store.folder / best if stays(best) else beside, start.checkpoint)
    except ResumeError:
        if is_loaded_at_end:
            raise
        return copies
    return copies if stays(best) else {**copies, best: beside}


def _check_best(name: str, path: Path, resumed: Path) -> None:
    if not CHECKPOINT_NAME.fullmatch(name):
        raise ResumeError(
            f"Cannot resume from {resumed}: its best model, {name!r}, is not a checkpoint of the "
            "run. Turn load_best_model_at_end off, and load it yourself."
        )
    try:
        if _visibility.verify(path).run != _manifest.read(resumed).run:
            raise _manifest.damaged(path, "it is of another run")
    except DamagedCheckpointError as error:
        raise ResumeError(
            f"Cannot resume from {resumed}: load_best_model_at_end will need the best model, "
            f"{name}. {error} Put a copy of it beside the checkpoint, or turn "
            "load_best_model_at_end off."
        ) from error
