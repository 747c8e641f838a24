"""Reading a journal of a million steps: each question in a fresh process, with no index.

The run is real: a shuffled source in batches of 32, with a crash, evaluations, saves, and one
planted spike.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from long_job import make_trainer

STEPS = 1_000_000
SPIKE_STEP, SPIKE_LOSS = 612_345, 77.25


class Crash(Exception):
    pass


def train(folder, crash_at=None):
    def loss_and_grad(params, batch, rng):
        step = trainer.state.global_step + 1
        if step == crash_at:
            raise Crash
        return SPIKE_LOSS if step == SPIKE_STEP else batch["x"].mean() + 9 / step**0.2, {}

    trainer = make_trainer(folder, loss_and_grad, max_steps=STEPS, save_steps=50_000)
    trainer.train("auto")


def measure(arguments):
    """Return the seconds from start to exit, and the peak memory in MB."""
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # as an installed package has it
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, env=environment
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main(folder):
    run, page = folder / "run", folder / "report.html"
    # In a process of its own, since a child's peak memory starts at its parent's.
    subprocess.run([sys.executable, __file__, "train", run], check=True)
    size = sum(path.stat().st_size for path in (run / "journal").iterdir())
    print(f"{size / 1e6:.0f} MB of journal, {size / (STEPS + 20_000):.0f} bytes a step taken")

    command, opened = ["-m", "orchestra"], f"import orchestra; run = orchestra.Run({str(run)!r})"
    questions = {
        "import numpy": ["-c", "import numpy"],
        "show": [*command, "show", run],
        "state(900_000)": ["-c", f"{opened}; run.state(900_000)"],
        "rows(900_000)": ["-c", f"{opened}; run.rows(900_000)"],
        "rows --row": [*command, "rows", run, "--row", 7],
        "report": [*command, "report", run, "-o", page],
        "verify": [*command, "verify", run],
    }
    print(f"{'':16}{'seconds':>8}{'over numpy':>12}{'peak MB':>9}")
    baseline = None
    for name, arguments in questions.items():
        rounds = [measure(arguments)]
        while sum(seconds for seconds, _ in rounds) < 5:
            rounds.append(measure(arguments))
        seconds = statistics.median(seconds for seconds, _ in rounds)
        baseline = baseline or seconds
        print(f"{name:16}{seconds:8.2f}{seconds / baseline:12.1f}{max(m for _, m in rounds):9.0f}")
    text = page.read_text()
    is_kept = str(SPIKE_LOSS) in text and str(SPIKE_STEP) in text
    print(f"The report has {len(text) / 1e6:.1f} MB. It has the spike: {is_kept}.")


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        with suppress(Crash):
            train(sys.argv[2], crash_at=420_000)
        train(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(sys.argv[1] if sys.argv[1:] else scratch))
