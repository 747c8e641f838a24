"""Ends a script again and again while its threads decode images, and counts the unclean exits.

Run it as `python -m tests.survival.exits_of_threads [RUNS]`.
"""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

ROOT = Path(__file__).parents[2]
PATIENCE = 60

_SCRIPT = """\
import sys
from itertools import islice
import orchestra.dataset as ds
from orchestra.dataset import vision

def images(workers):
    rows = ds.ImageFolderDataset(sys.argv[1], num_parallel_workers=workers)
    steps = [vision.Decode(), vision.RandomResizedCrop(224), vision.RandomHorizontalFlip()]
    return rows.map(steps, "image", num_parallel_workers=workers).repeat().batch(4)

"""
ENDINGS = {
    "held": "rows = iter(images(2)); list(islice(rows, 30))",
    "dropped": "list(islice(images(2), 30))",
    "stopped": "rows = iter(images(2)); list(islice(rows, 30)); rows.stop()",
    "prefetched": "rows = iter(images(2).prefetch(64)); list(islice(rows, 30))",
    "only prefetched": "rows = iter(images(1).prefetch(64)); list(islice(rows, 30))",
    "sending": "images(2).to_device().send(); list(islice(images(1), 30))",
}


def write_images(folder):
    (folder / "cats").mkdir()
    rng = np.random.default_rng(0)
    for number in range(16):
        pixels = rng.integers(0, 256, (15, 20, 3), np.uint8)
        Image.fromarray(pixels).resize((500, 375)).save(folder / "cats" / f"{number}.jpg")


def outcome(folder, ending):
    """Return the exit status, and what the script wrote to stderr."""
    done = subprocess.run(
        [sys.executable, "-c", _SCRIPT + ENDINGS[ending], folder],
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        check=False,
    )
    return done.returncode, done.stderr.strip()


def main(runs=200):
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder))
        found = Counter((each, outcome(folder, each)) for each in islice(cycle(ENDINGS), runs))
    unclean = {key: count for key, count in found.items() if key[1] != (0, "")}
    for (ending, (status, text)), count in unclean.items():
        print(f"{ending}: {count} ended with status {status}: {text}")
    print(f"{runs - sum(unclean.values())} of {runs} runs ended with status 0, in silence.")
    return bool(unclean)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
