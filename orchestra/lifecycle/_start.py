"""Decides where an attempt starts, and what in its folder has to make way. It writes nothing."""

import os
import secrets
from pathlib import Path

import attrs

from orchestra import events
from orchestra.checkpoint import Checkpoint, CheckpointStore, Manifest, checkpoint_name
from orchestra.core import CHECKPOINT_NAME, TrainingArguments
from orchestra.errors import DamagedCheckpointError, ResumeError
from orchestra.journal import JOURNAL_NAME, Opening, fork_point, survey
from orchestra.lifecycle._part import Driver
from orchestra.lifecycle._resume import Resume
from orchestra.support import logger, urls

AUTO = "auto"
ResumeRequest = str | os.PathLike[str] | bool | None


@attrs.frozen(kw_only=True)
class Start:
    opening: Opening
    displaced: list[Path] = attrs.Factory(list)
    """What goes to `previous/`."""
    checkpoint: Checkpoint | None = None
    is_new_run: bool = False
    """Whether the folder's journal, if it has one, is among the displaced."""
    initial_weights: str | None = None
    """Their checksum in the last attempt, if this one repeats it from step 0."""
    of_transformers: Path | None = None
    """The checkpoint of Transformers' own Trainer that the run begins with."""


def check_request(resume: ResumeRequest, run_folder: Path) -> None:
    """Refuse what is wrong already, before the run folder is so much as created."""
    if not isinstance(resume, str | os.PathLike | bool | None):
        raise TypeError(
            f'resume_from_checkpoint must be a folder, True or "auto", but got {resume!r}.'
        )
    is_restored_later = urls.url_of(run_folder) is not None
    if resume is True and not (is_restored_later or run_folder.is_dir()):
        raise _no_checkpoint(run_folder)
    if isinstance(resume, bool | None) or resume == AUTO:
        return
    if not (is_restored_later and Path(resume).parent == run_folder):
        _require_folder(Path(resume))


def choose_start(resume: ResumeRequest, store: CheckpointStore) -> Start:
    if resume is None or resume is False:
        return _new_run(store)
    if resume is not True and resume != AUTO:
        _require_folder(Path(resume))
        if Checkpoint(Path(resume)).is_of_transformers:
            return _from_transformers(Path(resume), store, _new_run(store))
        return _from_checkpoint(store, _verified(Path(resume)), store.saves())
    run, saves = survey.run_id(store.folder), store.saves()
    theirs = [save.path for save in saves if save.is_of_transformers]
    if theirs and not any(save.is_ours for save in saves):
        return _from_transformers(theirs[-1], store, _again(store, run))
    if newest := _newest_intact(saves, run, store.rejected):
        return _from_checkpoint(store, newest, saves)
    if resume is True:
        raise _no_checkpoint(store.folder)
    if not (start := _again(store, run)).is_new_run:
        logger.info(f"The run in {store.folder} has no checkpoint yet, so it goes on from step 0.")
    return start


def checkpoints_to_copy(
    start: Start,
    store: CheckpointStore,
    resume: Resume | None,
    args: TrainingArguments,
    driver: Driver,
) -> dict[str, Path]:
    """Return by name what a resumed run needs and its folder lacks. Raise if that is nowhere."""
    if resume is None:
        return {}
    resumed, copies = resume.checkpoint, {}
    own, best = (
        checkpoint_name(resumed.step),
        resume.record["fold"]["state"]["best_model_checkpoint"],
    )

    def stays(name: str) -> bool:
        path = store.folder / name
        return (
            bool(CHECKPOINT_NAME.fullmatch(name)) and path.is_dir() and path not in start.displaced
        )

    if driver.may_roll_back and resume.record["save_is_pending"] and not stays(own):
        copies[own] = resumed.path
    if best is None or resume.judges_anew or (stays(best) and not args.load_best_model_at_end):
        return copies
    beside = resumed.path if best == own else resumed.path.resolve().parent / best
    try:
        _check_best(best, store.folder / best if stays(best) else beside, resumed)
    except ResumeError:
        if args.load_best_model_at_end:
            raise
        return copies
    is_in_place = stays(best) or not CHECKPOINT_NAME.fullmatch(best)
    return copies if is_in_place else {**copies, best: beside}


def _check_best(name: str, path: Path, resumed: Checkpoint) -> None:
    if Checkpoint(path).is_of_transformers:
        return
    if not CHECKPOINT_NAME.fullmatch(name):
        raise ResumeError(
            f"Cannot resume from {resumed.path}: its best model, {name!r}, is not a checkpoint of "
            "the run. Turn load_best_model_at_end off, and load it yourself."
        )
    try:
        best = resumed if path == resumed.path else Checkpoint(path).verify(rank=0)
        if best.manifest.run != resumed.manifest.run:
            raise DamagedCheckpointError(f"{path} is of another run.")
    except DamagedCheckpointError as error:
        raise ResumeError(
            f"Cannot resume from {resumed.path}: load_best_model_at_end will need the best model, "
            f"{name}. {error} Put a copy of it beside the checkpoint, or turn "
            "load_best_model_at_end off."
        ) from error


def _new_run(store: CheckpointStore) -> Start:
    displaced = [*_journal_if_any(store), *(save.path for save in store.saves())]
    opening = Opening(run=_new_id(), origin=_new_id())
    return Start(opening=opening, displaced=displaced, is_new_run=True)


def _again(store: CheckpointStore, run: str | None) -> Start:
    """Begin the folder's *run* again, which has no save of its own."""
    if run is None:
        return _new_run(store)
    initial_weights = saved = None
    for event in survey.operational_events(store.folder):
        if isinstance(event, events.AttemptStarted):
            initial_weights = event.initial_weights or initial_weights
        elif isinstance(event, events.CheckpointCommitted):
            saved = saved or event.name
        elif isinstance(event, events.Forked) and fork_point.read(store.folder):
            saved = None  # that was the parent's
    if saved and not store.mirror:  # a bucket's journal may be ahead of its first save
        logger.warning(
            f"The run in {store.folder} had saved {saved}, but its checkpoints have been deleted. "
            "A new run starts."
        )
        return _new_run(store)
    return Start(
        opening=Opening(run=run, origin=_new_id()),
        displaced=[save.path for save in store.saves()],
        initial_weights=initial_weights,
    )


def _from_transformers(path: Path, store: CheckpointStore, start: Start) -> Start:
    """It stays in the folder, with those before it, for rotation to delete."""
    saves = store.saves()
    last = next((save.step for save in saves if save.path.samefile(path)), -1)
    kept = [save.path for save in saves if save.is_of_transformers and save.step <= last]
    displaced = [each for each in start.displaced if each not in kept]
    return attrs.evolve(start, displaced=displaced, of_transformers=path)


def _from_checkpoint(
    store: CheckpointStore, checkpoint: Checkpoint, saves: list[Checkpoint]
) -> Start:
    folder, manifest, bookmark = store.folder, checkpoint.manifest, checkpoint.bookmark
    journal_run = survey.run_id(folder)
    others = [save for save in saves if not save.path.samefile(checkpoint.path)]
    is_local = len(others) < len(saves)
    # Every save in a run folder lies on that folder's history. One from elsewhere may not.
    belongs = is_local or (journal_run == manifest.run and survey.is_on_history(folder, bookmark))
    keeps_journal = belongs and journal_run in (None, manifest.run)
    displaced = [s.path for s in others if not (belongs and _leads_to(s, manifest))]
    snapshot = checkpoint.record["fold"]
    if keeps_journal and survey.holds_origin_of(folder, bookmark):
        damage = survey.damage_before(folder, bookmark, is_quick=True)
        if noticed := damage or survey.lost_end(folder):
            logger.warning(f"Resuming in spite of damage to the journal. {noticed}")
        origin, follows = bookmark.origin, bookmark.spans
        snapshot = snapshot if damage else None
    else:
        origin, follows = _new_id(), ()
    return Start(
        opening=Opening(
            run=manifest.run, origin=origin, follows=follows, seq=bookmark.seq, snapshot=snapshot
        ),
        displaced=displaced if keeps_journal else [*_journal_if_any(store), *displaced],
        checkpoint=checkpoint,
        is_new_run=not belongs,
    )


def _leads_to(save: Checkpoint, resumed: Manifest) -> bool:
    manifest = save.intact_manifest()
    if manifest is None:
        return save.step < resumed.step
    return manifest.run == resumed.run and manifest.seq <= resumed.seq


def _newest_intact(
    saves: list[Checkpoint], run: str | None, rejected: dict[str, str]
) -> Checkpoint | None:
    manifests = {save: save.intact_manifest() for save in saves}
    places = {
        save: (save.step, manifest.seq if manifest else 0, save.path)
        for save, manifest in manifests.items()
        if manifest is None or run in (None, manifest.run)
    }
    problems: list[str] = []
    for save in sorted(places, key=places.__getitem__, reverse=True):
        try:
            if save.path.name in rejected:
                raise DamagedCheckpointError(rejected[save.path.name])
            save.verify(rank=0)
        except DamagedCheckpointError as error:
            problems.append(rejected.setdefault(save.path.name, str(error)))
            continue
        if problems:
            logger.warning(f"{' '.join(problems)} Falling back to {save.path.name}.")
        return save
    if problems:
        raise DamagedCheckpointError(
            f"Cannot resume: every checkpoint is damaged. {' '.join(problems)} Restore one from "
            "a copy, or leave out resume_from_checkpoint to start a new run."
        )
    return None


def _verified(path: Path) -> Checkpoint:
    if saves := CheckpointStore(path).saves():
        raise ResumeError(
            f"Cannot resume from {path}: it is a run folder, not a checkpoint. Give one of its "
            f'checkpoints, such as {saves[-1].path}, or make it the output_dir and use "auto".'
        )
    try:
        return Checkpoint(path).verify(rank=0)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f'Cannot resume: {error} Give another checkpoint\'s folder, or "auto" for the newest '
            "intact one in output_dir."
        ) from error


def _journal_if_any(store: CheckpointStore) -> list[Path]:
    journal = store.folder / JOURNAL_NAME
    return [journal] if os.path.lexists(journal) else []


def _no_checkpoint(run_folder: Path) -> ResumeError:
    return ResumeError(
        f"Cannot resume: there is no checkpoint in {urls.url_of(run_folder) or run_folder}. "
        "Check output_dir, or use "
        'resume_from_checkpoint="auto", which starts afresh when there is none.'
    )


def _require_folder(path: Path) -> None:
    if not path.is_dir():
        raise ResumeError(
            f"Cannot resume from {urls.with_urls(str(path))!r}: there is no such folder. Give a "
            'checkpoint\'s folder, or "auto" for the newest one in output_dir.'
        )


def _new_id() -> str:
    return secrets.token_hex(8)
