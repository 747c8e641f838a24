"""A resume names a file that has changed, and accepts a copy."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from orchestra.errors import ResumeError
from tests.dataset.helpers import read, stored


def lines(rows, form="{:05}\n"):
    return "".join(map(form.format, rows)).encode()


def parquet(path, rows):
    pq.write_table(pa.table({"a": rows}), path, compression="none", use_dictionary=False)


FORMATS = {
    "text": (ds.TextFileDataset, lambda path, rows: path.write_bytes(lines(rows))),
    "gzip": (
        ds.TextFileDataset,
        lambda path, rows: path.write_bytes(gzip.compress(lines(rows), 0)),
    ),
    "csv": (ds.CSVDataset, lambda path, rows: path.write_bytes(b"a\n" + lines(rows))),
    "jsonl": (
        ds.JSONLinesDataset,
        lambda path, rows: path.write_bytes(lines(rows, '{{"a":{}}}\n')),
    ),
    "parquet": (ds.ParquetDataset, parquet),
}


def state_of(data, count=5):
    read(rows := data.create_dict_iterator(), count)
    return stored(rows)


def load(data, state):
    (rows := data.create_dict_iterator()).load_state_dict(state)
    return rows


def shards(count):
    Path("data").mkdir()
    for number in range(count):
        Path(f"data/part-{number:05}.txt").write_bytes(lines([number, number + 1]))
    return ds.TextFileDataset("data/*")


@pytest.mark.parametrize("form", FORMATS)
def test_a_file_in_another_order_is_refused(form):
    source, write = FORMATS[form]
    write(Path("rows"), list(range(20_000)))
    state = state_of(source("rows", shuffle=True))
    write(Path("rows"), list(range(20_000))[::-1])

    with pytest.raises(ResumeError, match="rows has changed"):
        load(source("rows", shuffle=True), state)


def test_a_file_that_is_too_large_to_read_again_is_sampled_throughout():
    rows = list(range(10**5, 5 * 10**5))
    Path("rows").write_bytes(lines(rows))
    state = state_of(ds.TextFileDataset("rows"))
    rows[200_000:205_000] = reversed(rows[200_000:205_000])
    Path("rows").write_bytes(lines(rows))

    with pytest.raises(ResumeError, match="rows has changed"):
        load(ds.TextFileDataset("rows"), state)


CHANGES = {
    "part-00007.txt has changed": lambda path: path.write_bytes(lines([8, 7])),
    "part-00007.txt had 12 bytes, and now has 18": lambda path: path.write_bytes(lines([7, 8, 9])),
    "part-00007.txt is gone, so": Path.unlink,
    "part-00007.txt is gone, and .*data/z.txt": lambda path: path.rename("data/z.txt"),
    "data/z.txt was not among": lambda path: shutil.copy(path, "data/z.txt"),
}


@pytest.mark.parametrize("message", CHANGES)
def test_the_file_is_named(message):
    state = state_of(shards(40))
    CHANGES[message](Path("data/part-00007.txt"))
    with pytest.raises(ResumeError, match=message):
        load(ds.TextFileDataset("data/*"), state)


def test_a_small_state_names_one_of_thousands_however_many_have_changed():
    state = state_of(shards(3000))
    assert len(json.dumps(state)) < 8000
    for path in Path("data").glob("part-01*"):
        path.unlink()
    with pytest.raises(ResumeError, match=r"part-01\d+\.txt is gone"):
        load(ds.TextFileDataset("data/*"), state)


def test_a_copy_with_other_times_in_another_folder_resumes():
    shards(3)
    Path("data/z.gz").write_bytes(gzip.compress(lines(range(9)), mtime=1))
    read(first := ds.TextFileDataset("data/*").create_dict_iterator(), 3)
    shutil.copytree("data", "copy")
    Path("copy/z.gz").write_bytes(gzip.compress(lines(range(9)), mtime=2))
    os.utime("copy/part-00001.txt", (0, 0))

    assert read(load(ds.TextFileDataset("copy/*"), stored(first)), 12) == read(first, 12)


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_an_image_is_named_but_may_be_mended_where_bad_ones_are_skipped(on_error):
    def images():
        return ds.ImageFolderDataset("images", on_error=on_error)

    Path("images/cat").mkdir(parents=True)
    for number in range(9):
        Path(f"images/cat/{number}.png").write_bytes(bytes([number]))
    state = state_of(images())

    Path("images/cat/3.png").write_bytes(b"x")
    if on_error == "skip":
        load(images(), state)
    else:
        with pytest.raises(ResumeError, match=r"cat/3\.png has changed"):
            load(images(), state)
    Path("images/cat/3.png").unlink()
    with pytest.raises(ResumeError, match=r"cat/3\.png is gone"):
        load(images(), state)


class Model(torch.nn.Linear):
    def forward(self, text):
        return {"loss": super().forward(text.float()[:, None]).mean()}


def train(**more):
    args = orchestra.TrainingArguments("run", max_steps=4, save_steps=2, **more)
    data = ds.TextFileDataset("data/*", shuffle=True).map(float)
    orchestra.Trainer(Model(1, 1), args, train_dataset=data).train(resume_from_checkpoint="auto")


def test_a_trainer_names_the_file_unless_it_starts_the_data_afresh():
    shards(40)
    train()
    shutil.rmtree("run/checkpoint-4")
    Path("data/part-00007.txt").write_bytes(lines([8, 7]))

    with pytest.raises(ResumeError, match=r"part-00007\.txt has changed"):
        train()
    train(ignore_data_skip=True)


def test_a_loop_of_ones_own_names_the_file():
    def loop():
        with orchestra.LiveRun("run", {}, save_steps=2) as run:
            for _ in run.epochs(1):
                for [text] in run.batches(ds.TextFileDataset("data/*")):
                    if text == "00003":
                        raise KeyError

    shards(9)
    with pytest.raises(KeyError):
        loop()
    Path("data/part-00007.txt").write_bytes(lines([8, 7]))
    with pytest.raises(ResumeError, match=r"part-00007\.txt has changed"):
        loop()
