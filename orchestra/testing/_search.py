"""Has Hypothesis look for the smallest failing case, and raises what that case gave."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity, configuration
from hypothesis import strategies as st

from orchestra.support import checks

__tracebackhide__ = True

Case = TypeVar("Case")

# A case costs whole runs, and the last tries of a shrink rarely gain anything.
_MOST_TRIES_TO_SHRINK = 80


class _Failed(Exception):
    pass


def smallest_failure(
    cases: st.SearchStrategy[Case], check: Callable[[Case], None], *, examples: int, seed: int
) -> Exception | None:
    """Return what *check* raises for the smallest of the *cases* that it does not pass."""
    # What is looked for may be random, and Hypothesis needs the same answer when it asks again.
    outcomes: dict[str, Exception | None] = {}
    failures: list[Exception] = []
    tries_left = _MOST_TRIES_TO_SHRINK

    def test(case: Case) -> None:
        nonlocal tries_left
        if (key := repr(case)) not in outcomes:
            tries_left -= bool(failures)
            outcomes[key] = _raised_by(check, case) if tries_left >= 0 else None
        if (failure := outcomes[key]) is not None:
            failures.append(failure)
            raise _Failed

    settings = hypothesis.settings(
        max_examples=checks.whole("examples", examples, 1),
        phases=[Phase.generate, Phase.shrink],
        database=None,
        deadline=None,
        derandomize=False,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    search = hypothesis.seed(checks.whole("seed", seed, 0))(settings(_given(cases)(test)))
    with _storing_nothing(), suppress(_Failed):
        search()
    return failures[-1] if failures else None  # Hypothesis ends by repeating the smallest


def _raised_by(check: Callable[[Case], None], case: Case) -> Exception | None:
    try:
        check(case)
    except Exception as error:
        return error
    return None


def _given(cases: st.SearchStrategy[Case]) -> Any:
    # `given` refuses to be called on a thread that is inside another property test.
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(lambda: hypothesis.given(cases)).result()


@contextmanager
def _storing_nothing() -> Iterator[None]:
    """Even without a database, Hypothesis keeps caches in the working directory."""
    home = configuration.storage_directory(intent_to_write=False)
    with tempfile.TemporaryDirectory() as scratch:
        configuration.set_hypothesis_home_dir(scratch)
        try:
            yield
        finally:
            # Older releases give the path itself.
            configuration.set_hypothesis_home_dir(getattr(home, "path", None) or str(home))
