import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from orchestra import Run
from orchestra.journal import locked
from orchestra.runs import Entry, Replaced, Selection, Superseded, follow
from tests.cli import jobs
from tests.cli.commands import COMMAND, json_lines, live, release, segment, strict
from tests.support.toys import as_if_killed


def followed(folder, actions, **selection):
    """Follow a folder that is live until the last of *actions*, one of which fills each pause."""
    actions = list(actions)
    with ExitStack() as lock:

        def pause():
            lock.close()
            actions.pop(0)()
            if actions:
                lock.enter_context(locked(folder))

        lock.enter_context(locked(folder))
        return list(follow(folder, Selection(**selection), pause))


def standing(found):
    """Return the events that are left once each notice has been heeded."""
    kept = []
    for each in found:
        if isinstance(each, Superseded):
            left = [e for e in kept if e.segment != each.segment or e.seq < each.seq]
            assert len(kept) - len(left) == each.count
            kept = left
        else:
            kept = [] if isinstance(each, Replaced) else [*kept, each]
    return [each.event for each in kept]


def test_it_prints_a_live_run_as_it_goes_and_ends_with_it():
    with live("run", 7) as training:
        command = [*COMMAND, "events", "run", "--follow", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as following:
            printed = [strict(following.stdout.readline())]
            while (printed[-1]["kind"], printed[-1]["step"]) != ("train.step_ended", 7):
                printed.append(strict(following.stdout.readline()))
            release(training)
            printed += map(strict, following.stdout)
    assert following.returncode == 0
    assert printed == json_lines("events", "run")


def test_it_ends_at_once_where_nothing_is_live(killed):
    assert json_lines("events", killed, "--follow") == json_lines("events", killed)


@pytest.mark.parametrize("first", [0, 12])
def test_torn_lines_neither_repeat_nor_lose_an_event(finished, first):
    expected = followed(finished, [lambda: None], first=first)
    whole = segment(finished).read_bytes()
    as_if_killed(finished)
    segment(finished).write_bytes(b"")
    sizes = [*range(50, len(whole), 97), len(whole)]
    growing = (lambda size=size: segment(finished).write_bytes(whole[:size]) for size in sizes)
    assert followed(finished, growing, first=first) == expected


def test_it_says_what_a_resume_has_superseded(killed):
    found = followed(killed, [lambda: jobs.train(killed)])
    [notice] = [each for each in found if not isinstance(each, Entry)]
    assert notice.last_step == 17
    assert standing(found) == list(Run(killed).events())


def test_abandoned_events_come_when_they_are_abandoned(killed):
    found = followed(killed, [lambda: jobs.train(killed)], abandoned=True)
    assert [each.event for each in found] == list(Run(killed).abandoned_events()) != []


def test_a_second_resume_from_further_back_supersedes_more(finished):
    def go_back(step):
        crashes = jobs.At({step + 2}, jobs.crash)
        with pytest.raises(RuntimeError):
            jobs.train(finished, crashes, resume=str(finished / f"checkpoint-{step}"))

    found = followed(finished, [lambda: go_back(20), lambda: go_back(10)])
    assert [each.segment for each in found if isinstance(each, Superseded)] == [1, 1, 2]
    assert standing(found) == list(Run(finished).events())


def test_it_starts_over_with_a_new_journal_of_the_same_run(finished):
    kept = shutil.copytree(finished / "checkpoint-20", "kept/checkpoint-20")
    found = followed(finished, [lambda: jobs.train(finished, resume=str(kept))])
    assert standing(found) == list(Run(finished).events())


def test_it_waits_for_a_new_runs_journal_and_notices_a_takeover():
    folder = Path("run")
    actions = [lambda: jobs.train(folder), lambda: jobs.train(folder, resume=None, max_steps=5)]
    found = followed(folder, actions)
    assert sum(isinstance(each, Replaced) for each in found) == 1
    assert standing(found) == list(Run(folder).events())
