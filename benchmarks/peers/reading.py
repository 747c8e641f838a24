"""How the data workloads read, check and time a pipeline."""

import statistics
import time

import numpy as np

TIMED_SECONDS = 1


def read_rate(epoch, inspect, seconds=TIMED_SECONDS):
    """Return the rows a second of `epoch()`, and what *inspect* finds in an untimed first one."""
    work = inspect([np.array(column) for column in batch] for batch in epoch())
    rates, deadline = [], time.perf_counter() + seconds
    while (started := time.perf_counter()) < deadline:
        rows = sum(len(batch[0]) for batch in epoch())
        rates.append(rows / (time.perf_counter() - started))
        if rows != work["rows"]:
            raise RuntimeError(f"One epoch had {work['rows']} rows, and a later one had {rows}.")
    return statistics.median(rates), work


def epochs_of(pipeline):
    """Return the `epoch` of an Orchestra pipeline, which keeps its workers as training would."""
    import torch  # noqa: F401  with torch loaded, a stage has one more global generator to seed

    import orchestra

    orchestra.set_seed(0)
    iterator = pipeline.create_tuple_iterator()
    return lambda: iterator


def order_of(batches_of_numbers):
    """Describe an epoch by the numbers of its rows."""
    numbers = np.concatenate(batches_of_numbers).ravel()
    return {
        "rows": len(numbers),
        "batches": len(batches_of_numbers),
        "each row once": np.array_equal(np.sort(numbers), np.arange(len(numbers))),
        "shuffled": bool(np.mean(np.diff(numbers) == 1) < 0.1),
    }


def full_epoch(rows, batch_size):
    """Return what `order_of` should find."""
    batches = -(-rows // batch_size)
    return {"rows": rows, "batches": batches, "each row once": True, "shuffled": True}


def inspect_table(expected, batches):
    """Describe batches of features and row numbers, whose features should be *expected*."""
    features, numbers = zip(*batches, strict=True)
    right = np.array_equal(np.concatenate(features), expected[np.concatenate(numbers)])
    return order_of(numbers) | {"right values": right}


class Rows:
    """An indexable, as DataLoader and Grain take it."""

    def __init__(self, count, row):
        self.count, self.row = count, row

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.row(index)


def stacked(rows):
    """Faster than the peers' default collators, so that they are at their best."""
    return [np.array(column) for column in zip(*rows, strict=True)]
