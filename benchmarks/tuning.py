"""Autotune beside a grid search, and what the profiler finds and costs.

A grid search picks the best fixed number of workers. Then an iterator under "auto", which starts
with none, runs for 5 s. From there on the two take turns, with the tuner still on, and the median
ratio counts.
"""

import itertools
import re
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

import orchestra
import orchestra.dataset as ds
from orchestra.codec.arrays import fingerprint
from orchestra.dataset import vision

GRID = (0, 2, 3, 4, 8, 16, 32)
TUNING_SECONDS = 5
ROUNDS = 21
TURN_SECONDS = 0.5
BATCH = 32
NUMBERS = ds.NumpySlicesDataset(np.arange(1_000_000.0))


def sleep(x):
    time.sleep(0.005)
    return x


def compute(x):
    return x + sum(number * number for number in range(25_000)) % 2


def double(x):
    return 2 * x


def write_jpegs(folder):
    (folder / "class").mkdir()
    rng = np.random.default_rng(0)
    for number in range(512):
        small = Image.fromarray(rng.integers(0, 256, (47, 62, 3), np.uint8))
        large = small.resize((500, 375), Image.Resampling.BICUBIC)
        large.save(folder / "class" / f"{number}.jpg", quality=90)


def pipelines(folder):
    """Return, by name, a function from a number of workers to endless rows."""

    def jpeg(workers):
        steps = [vision.Decode(), vision.RandomResizedCrop(224), vision.RandomHorizontalFlip()]
        return ds.ImageFolderDataset(folder).repeat().map(steps, num_parallel_workers=workers)

    def mapped(function):
        return lambda workers: NUMBERS.repeat().map(function, num_parallel_workers=workers)

    return {
        "sleep-bound": mapped(sleep),
        "pure Python": mapped(compute),
        "JPEG": jpeg,
        "trivial rows": mapped(double),
    }


def rate(iterator, seconds):
    """Return rows a second. What workers made while it stood still is used up first."""
    for counts in (False, True):
        started, rows = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < (seconds if counts else 0.2):
            rows += len(next(iterator)[0])
    return rows / elapsed


def in_turns(*iterators):
    rates = []
    for number in range(ROUNDS):
        order = iterators[:: -1 if number % 2 else 1]
        measured = {id(iterator): rate(iterator, TURN_SECONDS) for iterator in order}
        rates.append([measured[id(iterator)] for iterator in iterators])
    return rates


def spread(rates):
    low, median, high = statistics.quantiles([first / second for first, second in rates])
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def best_of_grid(build):
    rates = {workers: [] for workers in GRID}
    for _, workers in itertools.product(range(3), GRID):
        with iter(build(workers).batch(BATCH)) as iterator:
            next(iterator)
            rates[workers].append(rate(iterator, TURN_SECONDS))
    return max(GRID, key=lambda workers: statistics.median(rates[workers]))


def compare_with_grid(name, build):
    best = best_of_grid(build)
    bus, changes, checksums = orchestra.EventBus(), [(0.0, 0)], []
    started = time.perf_counter()

    def note(event):
        if event.setting == "workers":
            changes.append((time.perf_counter() - started, event.new))

    bus.subscribe(orchestra.events.StageTuned, note)
    with build("auto").batch(BATCH).create_tuple_iterator(bus=bus) as tuned:
        while time.perf_counter() - started < TUNING_SECONDS:
            checksums.append(fingerprint(next(tuned)))
        settled_at, workers = changes[-1]
        # It gets a bus too, since publishing each batch is 2% of the time on trivial rows.
        with build(best).batch(BATCH).create_tuple_iterator(bus=orchestra.EventBus()) as fixed:
            rates = in_turns(tuned, fixed)
    with iter(build(0).batch(BATCH)) as untuned:
        same = all(fingerprint(next(untuned)) == each for each in checksums)
    counts = f"{workers:5}{changes[-1][1]:5}{best:5}"
    medians = "".join(f"{statistics.median(each):10,.0f}" for each in zip(*rates, strict=True))
    print(f"{name:14}{counts}{settled_at:9.1f}{medians}   {spread(rates):22}{same}")


def name_planted_stage(name, build):
    """A stage is planted that takes three times as long as all the others."""
    with iter(build(2).batch(BATCH)) as iterator:
        delay = 3 / rate(iterator, TURN_SECONDS)

    def planted(x):
        until = time.perf_counter() + delay
        while time.perf_counter() < until:
            pass
        return x

    profiler = ds.profiling_manager()
    profiler.init()
    profiler.start()
    with iter(build(2).map(planted).map(np.asarray).batch(BATCH)) as iterator:
        rate(iterator, 1)
    profiler.stop()
    print(f"{name:14}{re.search(r'The bottleneck is [^.]*', profiler.summary())[0]}")


def profiler_cost(build):
    plain = iter(build(2).batch(BATCH))
    profiler = ds.profiling_manager()
    profiler.init()
    profiler.start()
    with plain, iter(build(2).batch(BATCH)) as profiled:
        rates = [pair for _ in range(3) for pair in in_turns(profiled, plain)]
    profiler.stop()
    print(f"JPEG rows a second, profiled over plain: {spread(rates)}")


def main():
    ds.config.set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder))
        builders = pipelines(folder)
        print(
            "workers:        5 s  end grid  found s  auto r/s  grid r/s   ratio (quartiles)   same"
        )
        for name, build in builders.items():
            compare_with_grid(name, build)
        for name, build in builders.items():
            name_planted_stage(name, build)
        profiler_cost(builders["JPEG"])


if __name__ == "__main__":
    main()
