"""Writes one save at a time, with every rank's files, in the foreground or in the background."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple, Self

from orchestra import events
from orchestra.checkpoint import _visibility, _writing
from orchestra.checkpoint._manifest import Manifest
from orchestra.checkpoint._staging import Stager
from orchestra.checkpoint._store import CheckpointStore
from orchestra.checkpoint._writing import Contents
from orchestra.disk import durable
from orchestra.journal import JournalWriter
from orchestra.support import logger
from orchestra.training._exporting import write_extras
from orchestra.training._snapshot import Snapshot
from orchestra.training._workbench import Workbench

Entries = dict[str, dict[str, Any]]


class _Writing(NamedTuple):
    committed: events.CheckpointCommitted
    outcome: Future[None]
    then: Callable[[], None]


class Committer:
    def __init__(
        self, bench: Workbench, store: CheckpointStore, journal: JournalWriter, run: str
    ) -> None:
        self._bench = bench
        self._store = store
        self._journal = journal
        self._run = run
        self._stager = Stager()
        self.under_way: _Writing | None = None
        """The background save that `wait` has yet to see through."""
        self.left_at = monotonic()
        """When training last went on from a save."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """After an error, let a background save land. What follows it is left to the resume."""
        if (writing := self.under_way) is None or error_type is KeyboardInterrupt:
            return
        if error := writing.outcome.exception():
            logger.warning(f"The background save failed too. {error}")
        else:
            with suppress(Exception):
                self._journal.record(writing.committed)

    def commit(
        self, name: str, snapshot: Snapshot, then: Callable[[], None], *, in_background: bool
    ) -> None:
        """Save under *name*, and `then()` go on, on the training thread."""
        began, contents = monotonic(), snapshot.contents()
        if in_background:
            contents = self._stager.staged(contents)
        aside, extras = self._bench.process_group.from_leader(partial(self._begin, name))
        write = partial(self._write, name, aside, extras, snapshot, contents)
        if in_background:
            committed = events.CheckpointCommitted(name=name, stall=monotonic() - began)
            self.under_way = _Writing(committed, self._store.in_background(write), then)
        else:
            write()
            self._bench.bus.publish(events.CheckpointCommitted(name=name))
            then()
        self.left_at = monotonic()

    def is_writing(self) -> bool:
        return self.under_way is not None and not self.under_way.outcome.done()

    def wait(self) -> None:
        """See the background save through, or raise what it failed with."""
        if writing := self.under_way:
            wait([writing.outcome])
            self.under_way = None
            writing.outcome.result()
            self._bench.bus.publish(writing.committed)
            writing.then()

    def _begin(self, name: str) -> tuple[Path, list[str]]:
        with self._store.saving(name):
            aside = self._store.draft(name, is_shared=self._bench.process_group.size > 1)
            write_extras(self._bench, aside)  # these read the live model
            return aside, _writing.names_in(aside)

    def _write(
        self, name: str, aside: Path, extras: list[str], snapshot: Snapshot, contents: Contents
    ) -> None:
        process_group = self._bench.process_group.for_saves()

        def write_own() -> Entries:
            # The journal reaches the disk first: a checkpoint must never be ahead of it.
            self._journal.sync(snapshot.bookmark)
            _visibility.appears(aside)
            contents.write(aside)
            entries = _writing.synced(
                aside, {*contents.names(), *(extras if process_group.leads else ())}
            )
            if not process_group.leads:
                durable.sync(aside)
            return entries

        def seal(reported: list[Entries]) -> None:
            # By what the ranks report, since their files may not show here yet.
            files = {file: entry for entries in reported for file, entry in entries.items()}
            manifest = Manifest(self._run, snapshot.step, snapshot.bookmark.seq, files)
            _writing.write_manifest(aside, manifest)
            self._store.publish(aside, name)

        with self._store.saving(name):
            process_group.to_leader(write_own, seal)
