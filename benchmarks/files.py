"""Peak memory and time to read a small and a large file of each format, in batches of 256.

Each read runs in a fresh process, and includes the pass that finds the columns' types. Flat memory
is a memory ratio near 1, and linear time is a time ratio near the ratio of the sizes.
"""

import argparse
import csv
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import orchestra.dataset as ds

SOURCES = {
    "csv": ds.CSVDataset,
    "jsonl": ds.JSONLinesDataset,
    "text": ds.TextFileDataset,
    "parquet": ds.ParquetDataset,
}
NAMES = ("id", "label", "score", "text")


def batches_of_rows():
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=6)) for _ in range(5000)]
    while True:
        yield [
            (
                rng.randrange(10**9),
                rng.randrange(10),
                round(rng.random(), 6),
                ", ".join(rng.choices(words, k=rng.randrange(5, 40))),
            )
            for _ in range(5000)
        ]


def write_text(path, kind, size):
    with path.open("w", newline="") as file:
        if kind == "csv":
            csv.writer(file).writerow(NAMES)
        for rows in batches_of_rows():
            if kind == "csv":
                csv.writer(file).writerows(rows)
            elif kind == "jsonl":
                file.writelines(json.dumps(dict(zip(NAMES, r, strict=True))) + "\n" for r in rows)
            else:
                file.writelines(row[-1] + "\n" for row in rows)
            if file.tell() >= size:
                return


def write_parquet(path, size):
    import pyarrow as pa
    import pyarrow.parquet as pq

    tables = (pa.table(list(zip(*rows, strict=True)), NAMES) for rows in batches_of_rows())
    with pq.ParquetWriter(path, next(tables).schema) as writer:
        while path.stat().st_size < size:
            writer.write_table(pa.concat_tables(next(tables) for _ in range(4)))


def write(path, kind, size):
    if kind == "parquet":
        write_parquet(path, size)
    else:
        write_text(path, kind, size)


def read(path, kind):
    SOURCES[kind](path.with_name("warm-up")).batch(256).get_dataset_size()  # imports are not timed
    started = time.perf_counter()
    rows = sum(len(batch[0]) for batch in SOURCES[kind](path).batch(256))
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return rows, seconds, peak * (1 if sys.platform == "darwin" else 1024)


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def measure(kind, megabytes, folder):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        path = Path(scratch, "data")
        # Files are written elsewhere too, because a child inherits its parent's peak memory.
        in_fresh_process(write, path.with_name("warm-up"), kind, 1)
        in_fresh_process(write, path, kind, megabytes * 1e6)
        size = path.stat().st_size
        rows, seconds, peak = in_fresh_process(read, path, kind)
    print(
        f"{kind:8}{size / 1e6:7.0f} MB {rows:12,} rows {seconds:7.1f} s "
        f"{size / 1e6 / seconds:5.0f} MB/s   peak {peak / 1e6:4.0f} MB"
    )
    return size, seconds, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", type=float, default=100, metavar="MB")
    parser.add_argument("--large", type=float, default=1000, metavar="MB")
    parser.add_argument("--formats", nargs="+", choices=SOURCES, default=list(SOURCES))
    parser.add_argument("--folder", help="where to write the files (default: a temporary folder)")
    options = parser.parse_args()
    for kind in options.formats:
        small, large = (measure(kind, mb, options.folder) for mb in (options.small, options.large))
        size, seconds, peak = (b / a for a, b in zip(small, large, strict=True))
        print(f"{kind:8}ratios: size {size:.1f}, time {seconds:.1f}, memory {peak:.2f}")


if __name__ == "__main__":
    main()
