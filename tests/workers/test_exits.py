"""How a script ends while threads are at work, and when it has no main guard."""

from pathlib import Path

import pytest

from tests.workers.helpers import PATIENCE, program, source_code

_BUSY = (
    """
    import atexit
    atexit.register(lambda: print(sorted(t.name for t in threading.enumerate())))
""".replace("    ", "")
    + source_code("""
    entered = threading.Semaphore(0)
    def busy(x):
        if x:
            entered.release()
            while True:
                np.ones(1000).sum()
        return x
    rows = iter(numbers(9).map(busy, None, None, 2, python_multiprocessing=False).prefetch())
    next(rows)
    entered.acquire()
    numbers(9).map(abs, None, None, 2, python_multiprocessing=False).to_device().send()
""")
)


def test_no_thread_is_left_when_the_interpreter_shuts_down():
    with program("-c", _BUSY) as run:
        assert (*run.communicate(timeout=PATIENCE), run.returncode) == ("['MainThread']\n", "", 0)


_UNGUARDED = {
    # From Python 3.14 on, the fork server imports the script itself, and dies of it.
    "a dead fork server": """
        multiprocessing.set_start_method("forkserver", force=True)
        multiprocessing.set_forkserver_preload(["failing"])
        list(numbers(4).map(abs, num_parallel_workers=2))
    """,
    "a large function": """
        multiprocessing.set_start_method("spawn", force=True)
        table = np.zeros(1 << 20)
        list(numbers(4).map(lambda x: table[x], num_parallel_workers=2))
    """,
}


@pytest.mark.parametrize("body", _UNGUARDED.values(), ids=list(_UNGUARDED))
def test_a_script_without_a_main_guard_is_told_of_it(body):
    Path("script.py").write_text(source_code(body))
    Path("failing.py").write_text("raise RuntimeError")
    with program("script.py") as run:
        _, errors = run.communicate(timeout=PATIENCE)
    assert errors.splitlines()[-1].startswith("orchestra.errors.PipelineError: A worker")
    assert 'if __name__ == "__main__":' in errors.splitlines()[-1]
