"""Writes a checkpoint when the trainer's own flow asks for one."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from orchestra.checkpoint import array_files, begin_amending, checkpoint_name, end_amending
from orchestra.disk import durable
from orchestra.integrations._transformers import private, refusals
from orchestra.integrations._transformers.model import AdoptedModel
from orchestra.lifecycle import LiveRun
from orchestra.state import is_of_library
from orchestra.support import logger


class Checkpoints:
    """The trainer asks for the save, and then calls `on_save`. Its subclass may act in between."""

    def __init__(
        self, calls: private.Private, run: LiveRun, model: AdoptedModel, digest: Callable[[], Any]
    ) -> None:
        """*digest* returns one of all that a checkpoint has."""
        self._calls, self._run, self._model, self._digest = calls, run, model, digest
        self._is_committed = False
        overriders = refusals.overriders(calls.trainer, private.AROUND_SAVES)
        self._users_class = next((c for c in overriders if not is_of_library(c.__module__)), None)
        self._saved_as: Any = None
        self._has_warned = False

    def commit(self) -> None:
        run, trainer = self._run, self._calls.trainer
        run._saves.wait()
        trainer.store_flos()
        self._commit_with(lambda folder: self._calls.save_model(str(folder)))
        if trainer.args.push_to_hub or self._users_class:  # they count on finding the folder
            run._saves.wait()
        if self._users_class and run._ranks.leads:
            begin_amending(run._store.folder / self._name())
        if trainer.args.push_to_hub and run._is_lasting:
            self._calls.push(os.path.join(run.args.output_dir, self._name()))

    def announce(self) -> None:
        if not self._is_committed:  # a subclass has saved in its own way, and those files stay
            self._run._saves.wait()
            self._commit_with(self._copy_own_files)
        self.check_unchanged()
        self._is_committed = False
        self._run._saves.announce()
        if self._users_class and self._run._ranks.leads and self._run._hooks.defers_on_save:
            end_amending(self._run._store.folder / self._name())
        self._note()

    @contextmanager
    def open_to_hooks(self, step: int, *, has_hooks: bool) -> Iterator[None]:
        """Surrounds `on_save`, whenever that runs."""
        folder, leads = self._run._store.folder / checkpoint_name(step), self._run._ranks.leads
        if has_hooks and leads:
            begin_amending(folder)
        yield
        if leads:
            end_amending(folder)

    def check_unchanged(self) -> None:
        """A resume repeats the `on_save` hooks, but not the subclass's code around them."""
        saved_as, self._saved_as = self._saved_as, None
        if saved_as is not None and self._users_class and saved_as != self._digest():
            self._has_warned = True
            logger.warning(
                f"{self._users_class.__name__} changes the run just after a checkpoint is written, "
                "and a resume from there will not do that again. For an exact one, move that code "
                "before its super() call, or into a callback's on_save."
            )

    def folder_for_subclass(self) -> str:
        """Whoever asks just after a save is about to look for it."""
        if self._is_committed:
            self._run._saves.wait()
        return self._run.args.output_dir

    def _name(self) -> str:
        return checkpoint_name(self._run.state.global_step)

    def _note(self) -> None:
        self._saved_as = self._digest() if self._users_class and not self._has_warned else None

    def _commit_with(self, export: Callable[[Path], None]) -> None:
        """Every rank calls *export*, as under Transformers. What that writes joins the save."""
        run, name = self._run, self._name()
        store, ranks = run._store, run._ranks
        export = export if run._is_lasting else lambda folder: None
        with store.saving(name):
            folder = ranks.from_leader(lambda: store.draft(name, is_shared=True))
            with array_files.os_errors():
                ranks.from_each(lambda: export(folder))
        self._model.exported = folder
        try:
            run._write_checkpoint()
        finally:
            self._model.exported = None
            if ranks.leads:
                durable.discard(folder)
        self._is_committed = True
        self._note()

    def _copy_own_files(self, folder: Path) -> None:
        own = self._run._store.folder / self._name()
        if self._run._ranks.leads and own.is_dir():
            ignored = shutil.ignore_patterns("manifest.json")  # that of this step's earlier save
            shutil.copytree(own, folder, dirs_exist_ok=True, ignore=ignored)
