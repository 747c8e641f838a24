"""The dataset engine beside torch's DataLoader, its memory over epochs, and its seeks.

Each pair takes turns in one process, and the median ratio counts.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader

import orchestra.dataset as ds
from orchestra.dataset import vision

ROUNDS = 5
X = np.random.default_rng(0).standard_normal((200_000, 32), np.float32)
Y = np.arange(len(X))


class Rows(torch.utils.data.Dataset):
    def __init__(self, count, row):
        self.count, self.row = count, row

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.row(index)


def stacked(rows):
    """Faster than the default collator, so that DataLoader is at its best."""
    return [np.array(column) for column in zip(*rows, strict=True)]


def arrays():
    def tuned():
        batches = np.array_split(np.random.permutation(len(X)), len(X) // 256)
        rows = Rows(len(X), lambda indices: (X.take(indices, 0), Y.take(indices)))
        return DataLoader(rows, sampler=batches, batch_size=None, collate_fn=lambda batch: batch)

    return len(X), lambda: ds.NumpySlicesDataset((X, Y)).batch(256), tuned


def cheap_map():
    rows = Rows(len(X), lambda index: (X[index] * 2, Y[index]))
    return (
        len(X),
        lambda: ds.NumpySlicesDataset((X, Y)).map(lambda x: x * 2).batch(256),
        lambda: DataLoader(rows, 256, shuffle=True, collate_fn=stacked),
    )


def slow_map():
    def work(x):
        return x + sum(number * number for number in range(25_000)) % 2

    count = 2000
    source = ds.NumpySlicesDataset(X[:count])
    rows = Rows(count, lambda index: (work(X[index]),))
    return (
        count,
        lambda: source.map(work, num_parallel_workers=2).batch(32),
        lambda: DataLoader(rows, 32, shuffle=True, num_workers=2, collate_fn=stacked),
    )


def jpeg(folder):
    (folder / "class").mkdir()
    rng = np.random.default_rng(0)
    paths = [folder / "class" / f"{number}.jpg" for number in range(1536)]
    for path in paths:
        small = Image.fromarray(rng.integers(0, 256, (47, 62, 3), np.uint8))
        small.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)

    def with_pillow(index):
        left, top = np.random.randint(150), np.random.randint(100)
        image = Image.open(paths[index]).convert("RGB")
        image = image.resize(
            (224, 224), Image.Resampling.BILINEAR, (left, top, left + 350, top + 275)
        )
        return np.asarray(image)[:, :: np.random.choice([1, -1])].copy(), 0

    steps = [vision.Decode(), vision.RandomResizedCrop(224), vision.RandomHorizontalFlip()]
    images = ds.ImageFolderDataset(folder, num_parallel_workers=2)
    rows = Rows(len(paths), with_pillow)
    return (
        len(paths),
        lambda: images.map(steps, num_parallel_workers=2).batch(64),
        lambda: DataLoader(rows, 64, shuffle=True, num_workers=2),
    )


def seconds_to_read(make):
    started = time.perf_counter()
    for _ in make():
        pass
    return time.perf_counter() - started


def compare(name, rows, ours, theirs):
    rounds = [(seconds_to_read(ours), seconds_to_read(theirs)) for _ in range(ROUNDS)]
    rates = [rows / statistics.median(times) for times in zip(*rounds, strict=True)]
    ratios = [their_time / our_time for our_time, their_time in rounds]
    print(
        f"{name:28}{rates[0]:12,.0f}{rates[1]:12,.0f}{statistics.median(ratios):8.2f}"
        f"   {min(ratios):.2f} to {max(ratios):.2f}"
    )


def memory_over_epochs():
    def private_bytes():
        family = [psutil.Process(), *psutil.Process().children()]
        return sum(process.memory_full_info().uss for process in family)

    source = ds.NumpySlicesDataset(np.arange(2000))
    rows = source.map(lambda i: np.full(1 << 18, i, np.float32), num_parallel_workers=2)
    sizes = []
    with rows.shuffle(32).batch(16).create_tuple_iterator() as iterator:
        for _ in range(10):
            sizes.append(max(private_bytes() for n, _ in enumerate(iterator) if n % 25 == 0))
    ratio = statistics.mean(sizes[-3:]) / statistics.mean(sizes[:3])
    print(f"Peak MB in each epoch, 1 MB rows, 2 workers: {[size >> 20 for size in sizes]}")
    print(f"The last three epochs over the first three: {ratio:.2f}")


def seek():
    def milliseconds(count):
        dataset = ds.GeneratorDataset(range(count)).batch(32)
        iterator = dataset.create_tuple_iterator()
        next(iterator)
        state = iterator.state_dict()
        started = time.perf_counter()
        iterator = dataset.create_tuple_iterator()
        iterator.load_state_dict(at_offset(state, count // 10 * 9))
        next(iterator)
        return (time.perf_counter() - started) * 1e3

    small, large = (statistics.median(milliseconds(n) for _ in range(21)) for n in (10**6, 10**9))
    print(f"To the first batch at 90% of shuffled rows: {small:.2f} ms for a million,", end=" ")
    print(f"{large:.2f} ms for a billion, ratio {large / small:.2f}")


def at_offset(state, offset):
    """Return the state of an iterator that got that far, which would take too long to make."""
    if not isinstance(state, dict):
        return state
    return {k: offset if k == "offset" else at_offset(v, offset) for k, v in state.items()}


def main():
    torch.set_num_threads(1)
    print(f"{'Rows a second':28}{'Orchestra':>12}{'DataLoader':>12}{'ratio':>8}   range")
    compare("arrays", *arrays())
    compare("a cheap map", *cheap_map())
    compare("1 ms of Python, 2 workers", *slow_map())
    with tempfile.TemporaryDirectory() as folder:
        compare("JPEG, 2 workers", *jpeg(Path(folder)))
    memory_over_epochs()
    seek()


if __name__ == "__main__":
    main()
