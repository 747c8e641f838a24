"""Takes over a run folder for one attempt: its lock, its leftovers and its journal."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from orchestra import events
from orchestra.checkpoint import _previous
from orchestra.checkpoint._store import CheckpointStore
from orchestra.core import _files
from orchestra.core._logging import logger
from orchestra.events._bus import Turn
from orchestra.journal import _endings
from orchestra.journal._lock import locked
from orchestra.journal._segments import JOURNAL_NAME
from orchestra.journal._writer import JournalWriter
from orchestra.training._interruption import Interruption
from orchestra.training._start import Start
from orchestra.training._workbench import Workbench


@contextmanager
def claimed(run_folder: Path) -> Iterator[CheckpointStore]:
    store = CheckpointStore(run_folder)
    with ExitStack() as lock:
        lock.enter_context(locked(run_folder))
        with _files.writing(run_folder):
            _previous.recover(run_folder)
            store.recover()
        try:
            yield store
        finally:
            if store.background and not store.background.done():  # left behind by a Ctrl-C
                release = lock.pop_all().close
                store.background.add_done_callback(lambda _: release())


def set_aside(store: CheckpointStore, start: Start) -> Path | None:
    """Move what the start displaces, if anything, and return where it is now."""
    if not start.displaced:
        return None
    with _files.writing(store.folder):
        kept_in = _previous.set_aside(store.folder, start.displaced)
    what = "the run that was there" if start.is_new_run else "what does not lead to this start"
    names = ", ".join(path.name for path in start.displaced)
    logger.warning(f"Moved {what} ({names}) from {store.folder} to {kept_in}.")
    return kept_in


@contextmanager
def making_way(store: CheckpointStore, start: Start, bench: Workbench) -> Iterator[None]:
    """Set aside what the start displaces. A new run that fails before a step puts it back."""
    first_step, kept_in = bench.fold.state.global_step, set_aside(store, start)
    try:
        yield
    except Exception:
        if kept_in and start.is_new_run and bench.fold.state.global_step == first_step:
            with suppress(OSError):  # the error under way matters more
                _swap_back(store, kept_in)
        raise


@contextmanager
def journaling(store: CheckpointStore, start: Start, bench: Workbench) -> Iterator[JournalWriter]:
    journal = JournalWriter(store.folder, start.opening)
    subscription = bench.bus._subscribe(events.Event, journal.record, Turn.JOURNAL)
    try:
        _endings.note(store.folder, live=journal.attempt)
        yield journal
        bench.bus.publish(events.AttemptEnded(error=None))
        journal.sync()
    except Interruption as interruption:
        bench.bus.publish(events.AttemptEnded(error=None, interruption=interruption.cause))
        journal.sync()
        raise
    except BaseException as error:
        # Straight to the journal: the handlers have just failed, and so may the disk or the device.
        with suppress(Exception):
            journal.record(events.AttemptEnded(error=f"{type(error).__name__}: {error}"))
            if not isinstance(error, KeyboardInterrupt):  # that one is in a hurry
                journal.sync()
        raise
    finally:
        subscription.remove()
        journal.close()
        if not isinstance(under_way := sys.exception(), KeyboardInterrupt):
            with nullcontext() if isinstance(under_way, Interruption | None) else suppress(OSError):
                _endings.note(store.folder)


def copy_in(store: CheckpointStore, checkpoint: Path, name: str) -> None:
    def write(folder: Path) -> None:
        for file in sorted(filter(Path.is_file, checkpoint.iterdir())):
            if not file.is_symlink():
                _files.copy(file, folder / file.name)
        _files.sync(folder)

    store.commit(name, write)


def _swap_back(store: CheckpointStore, kept_in: Path) -> None:
    failed = [store.folder / JOURNAL_NAME, *(save.path for save in store.saves())]
    _previous.set_aside(store.folder, [path for path in failed if path.exists()])
    _previous.put_back(store.folder, kept_in)
    logger.warning(f"No step was taken, so the earlier run is back in {store.folder}.")
