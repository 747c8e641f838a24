"""Has one of the script's runs revisit a step, and lets those before it go on in scratch."""

import itertools
import os
import shutil
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra.checkpoint import Checkpoint, CheckpointStore
from orchestra.codec import strict_json
from orchestra.core import CHECKPOINT_NAME
from orchestra.disk import command_files
from orchestra.drill._orders import Orders, Visiting
from orchestra.drill._script import step_contents
from orchestra.drill._script.paths import ScratchPaths
from orchestra.drill._script.probe import request_in_scratch
from orchestra.drill._script.trigger import end_launch, end_launch_if_orphaned
from orchestra.errors import DamagedCheckpointError, DivergenceError, JournalError, OrchestraError
from orchestra.events.internal import Turn
from orchestra.journal import JOURNAL_NAME, JournalReader, survey
from orchestra.lifecycle import AUTO, Arrived, LiveRun, Visit
from orchestra.rng import global_rng
from orchestra.support import urls


@contextmanager
def visited(run: LiveRun, orders: Orders, paths: ScratchPaths) -> Iterator[None]:
    assert orders.visit
    visitor = _Visitor(run, orders.visit, orders.folder, paths)
    watch = run.bus._subscribe(
        events.StepBegan, lambda _: end_launch_if_orphaned(orders.drill_pid), Turn.JOURNAL
    )
    try:
        with visitor.attending():
            yield
    finally:
        watch.remove()


class _Visitor:
    def __init__(
        self, run: LiveRun, visiting: Visiting, scratch: Path, paths: ScratchPaths
    ) -> None:
        self._run, self._visiting, self._scratch, self._paths = run, visiting, scratch, paths
        self._twin = Path(run.args.output_dir)
        self._real = paths.original(str(self._twin))
        self._wanted = visiting.link_in(scratch)

    @contextmanager
    def attending(self) -> Iterator[None]:
        run, visiting = self._run, self._visiting
        role, self._doubt = run._ranks.from_leader(self._choose)
        if role != "revisits":
            own = partial(request_in_scratch, run._request, self._twin, self._paths)
            run._request = AUTO if role == "goes on" else own()
            yield
            return
        try:
            visit: Any = Visit(self._wanted, visiting.last, visiting.first)
            run._request, visit.name = visit, visiting.run
            if visiting.debugs and run._ranks.leads:
                visit.before_step = _debug
            try:
                yield
            except Arrived as arrived:
                found = self._described(arrived)
                run._ranks.from_leader(partial(self._answer, found))
        except BaseException as error:
            self._answer(self._failure(error))
        finally:
            end_launch()  # the rest of the script is not to take this model for trained

    def _choose(self) -> tuple[str, str]:
        """Return what this run does, and a sentence if it may be the wrong one to revisit."""
        call = self._next_call()
        # The script sees its output_dir empty, but nothing within the scratch folder is redirected.
        (real := self._scratch / f"real-{call}").symlink_to(self._real)
        has_journal = survey.has_journal(real)
        is_same = self._real == os.path.realpath(urls.to_local(self._visiting.run))
        is_wanted = is_same or (has_journal and _are_related(real, self._wanted))
        if call == self._visiting.call:
            return "revisits", ""
        if not self._visiting.call and (is_wanted or not has_journal):
            doubt = f" This was the script's run {call}. If it has a later one, try --call."
            return "revisits", "" if is_same else doubt
        may_go_on = has_journal and not is_wanted and not survey.has_journal(self._twin)
        return "goes on" if may_go_on and _copy_newest(real, self._twin) else "starts", ""

    def _next_call(self) -> int:
        """Count from 1, also where the command has several processes."""
        (folder := self._visiting.calls_in(self._scratch)).mkdir(exist_ok=True)
        for call in itertools.count(1):
            with suppress(FileExistsError), (folder / str(call)).open("xb") as file:
                file.write(os.fsencode(self._real))
                break
        return call

    def _described(self, arrived: Arrived) -> dict[str, Any]:
        run, visiting = self._run, self._visiting
        first, matched = run._first_step + 1, run._check._matched
        if matched <= visiting.last - first:
            raise DivergenceError(
                f"Cannot revisit step {visiting.last} of {visiting.run}: its journal has only "
                f"{matched} of the steps from {first} on to compare with. If it is live, try again."
            )
        found = {"step": visiting.last, "first_step": first, "matched": matched}
        if visiting.describes:
            found |= step_contents.described(run, arrived.revisit)
        if visiting.saves:
            found |= step_contents.save(run, arrived.revisit, visiting.saved_in(self._scratch))
        return found

    def _failure(self, error: BaseException) -> dict[str, Any]:
        check = getattr(self._run, "_check", None)
        if isinstance(error, BdbQuit):
            return {"error": "The debugger was left before the step ended.", "is_scripts": False}
        if not isinstance(error, OrchestraError):
            traceback.print_exception(error)
            summary = "".join(traceback.format_exception_only(error)).strip().rstrip(".")
            text = (
                f"The script raised {summary:.300}. It had yet to end step {self._visiting.last}."
            )
            return {"error": text + self._doubt, "is_scripts": True}
        text = str(error).replace(str(self._wanted), self._visiting.run) + self._doubt
        if isinstance(error, DivergenceError) and check and check._found:
            return {"error": text, "differs": check._found, "matched": check._matched}
        return {"error": text, "is_scripts": False}

    def _answer(self, found: dict[str, Any]) -> None:
        """Among several ranks the first answer counts, since the others then fail for its end."""
        path = self._visiting.answer_in(self._scratch)
        (own := path.with_suffix(f".{os.getpid()}")).write_bytes(strict_json.encode(found))
        with suppress(FileExistsError):
            os.link(own, path)


def _are_related(one: Path, other: Path) -> bool:
    """Tell whether their histories have one beginning, as those of a run and its fork do."""
    with suppress(JournalError):
        first, second = (JournalReader(each).history().segments[0] for each in (one, other))
        return first.header.origin == second.header.origin
    return False


def _copy_newest(real: Path, twin: Path) -> bool:
    """Copy what a resume needs. Tell whether there was an intact save."""
    for save in reversed(CheckpointStore(real).saves()):
        with suppress(DamagedCheckpointError):
            best = save.verify().record["fold"]["state"]["best_model_checkpoint"]
            is_kept = best and CHECKPOINT_NAME.fullmatch(best) and Checkpoint(real / best).is_ours
            # The journal comes last, so that it has all of the save even if the run is live.
            for name in [*{save.path.name, *[best] * bool(is_kept)}, JOURNAL_NAME]:
                ignored = shutil.ignore_patterns(command_files.INBOX, ".*")
                shutil.copytree(real / name, twin / name, ignore=ignored, dirs_exist_ok=True)
            return True
    return False


def _debug(run: LiveRun) -> None:
    generators = global_rng.capture()
    _at_step(run._hooks.handler.model, run._driver.step_batches(), run)
    global_rng.restore(generators)  # trying the model out is not to change the step's dropout


def _at_step(model: Any, batches: list[Any], run: LiveRun) -> None:
    print(f"Step {run.state.global_step + 1} begins. Look at `model` and `batches`; `c` takes it.")
    breakpoint()
    return  # the debugger stops here, where those names are at hand
