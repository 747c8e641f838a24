"""`Run.rows` names what the model really got."""

import json
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

import orchestra
import orchestra.dataset as ds
from orchestra import Run
from orchestra.errors import JournalError
from tests.support.toys import Crash, CrashAt, Poke, make_trainer

SOURCE = 1000
"""A row's value is its index, plus this times the number of its source."""

SOURCES = st.tuples(
    st.sampled_from(["arrays", "items", "stream", "split", "shard"]), st.integers(4, 12)
)
STAGES = st.sampled_from(
    ["map", "filter", "shuffle", "repeat", "take", "mix", "concat", "cache", "bad"]
)


def source(number, kind, count):
    values = (np.arange(count) + SOURCE * number)[:, None]
    if kind == "stream":
        return ds.GeneratorDataset(lambda: iter(values), "x")
    if kind == "items":
        return ds.GeneratorDataset(list(values), "x")
    arrays = ds.NumpySlicesDataset(values, "x")
    return {"split": arrays.split([0.3, 0.7])[1], "shard": arrays.shard(2, 1)}.get(kind, arrays)


def unless_bad(x):
    return x if x[0] % SOURCE != 3 else 1 // 0


def pipeline(sources, stages, workers):
    data, used = source(0, *sources[0]), 1
    for stage in stages:
        if stage in ("mix", "concat"):
            data, used = getattr(data, stage)(source(used, *sources[used])), used + 1
        else:
            data = {
                "map": lambda d: d.map(np.copy, num_parallel_workers=workers),
                "bad": lambda d: d.map(unless_bad, on_error="skip"),
                "filter": lambda d: d.filter(lambda x: x[0] % SOURCE != 1, None, workers),
                "shuffle": lambda d: d.shuffle(3),
                "repeat": lambda d: d.repeat(2),
                "take": lambda d: d.take(7),
                "cache": lambda d: d.cache(),
            }[stage](data)
    return data


def recording_trainer(folder, data, got, callbacks=(), **arguments):
    def note(params, batch, rng):
        trainer.pending += np.ravel(batch["x"]).tolist()
        return 0.0, {}

    class Steps(orchestra.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            trainer.pending = []

        def on_step_end(self, args, state, control, **kwargs):
            got[state.global_step] = trainer.pending

    parts = {"model": orchestra.NumpyModel({}, note), "train_dataset": data}
    trainer = make_trainer(folder, callbacks=[Steps(), *callbacks], trainer=parts, **arguments)
    trainer.remove_callback(orchestra.PrinterCallback)
    return trainer


@given(
    sources=st.lists(SOURCES, min_size=4, max_size=4),
    stages=st.lists(STAGES, max_size=3),
    packs=st.booleans(),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 3)),
    attempts=st.lists(
        st.tuples(st.sampled_from([0, 2]), st.integers(1, 9)), min_size=1, max_size=3
    ),
    drops_at=st.integers(0, 9),
)
def test_the_rows_of_each_step_are_what_the_model_got(
    sources, stages, packs, sizes, attempts, drops_at
):
    ds.config.set_max_bad_share(1)
    got = {}
    with tempfile.TemporaryDirectory() as folder:
        for workers, crash_at in [*attempts, (2, None)]:
            data = pipeline(sources, stages, workers)
            trainer = recording_trainer(
                folder,
                data.pack(2, drop_remainder=False).padded_batch(sizes[0], -1) if packs else data,
                got,
                [CrashAt(crash_at), Poke("on_substep_end", drops_at, "should_epoch_stop")],
                max_steps=10,
                save_steps=3,
                per_device_train_batch_size=sizes[0],
                gradient_accumulation_steps=sizes[1],
            )
            with suppress(Crash):
                try:
                    trainer.train("auto")
                except (ValueError, RuntimeError) as error:
                    assume(not any(text in str(error) for text in ("is empty", "rows were bad")))
                    raise

        run = Run(folder)
        got = {step: [value for value in values if value >= 0] for step, values in got.items()}
        assert {step: [SOURCE * row.source + row for row in run.rows(step)] for step in got} == got
        for value in {0, 2, SOURCE + 1} if "mix" in stages else {0, 2}:
            number, row = divmod(value, SOURCE)
            assert run.steps_with(row, number) == [
                step for step in sorted(got) if value in got[step]
            ]


def train_on(data, **arguments):
    got = {}
    recording_trainer("run", data, got, **{"max_steps": 6, **arguments}).train()
    return got


def test_a_list_of_dicts_and_an_epoch_boundary():
    got = train_on([{"x": index} for index in range(5)], gradient_accumulation_steps=2)
    assert {step: Run("run").rows(step) for step in got} == got


def test_rows_of_files_have_their_file_and_line_after_the_data_is_gone():
    for name, first in (("a.jsonl", 100), ("b.jsonl", 200)):
        Path(name).write_text("".join(json.dumps({"x": first + n}) + "\n" for n in range(1, 5)))
    got = train_on(ds.JSONLinesDataset(["a.jsonl", "b.jsonl"], shuffle=True))
    Path("a.jsonl").unlink()

    run, first_of = Run("run"), {"a.jsonl": 100, "b.jsonl": 200}
    for step, values in got.items():
        assert [first_of[Path(row.file).name] + row for row in run.rows(step)] == values
    assert run.rows(1)[0].unit == "line"
    assert run.steps_with(3, file="b.jsonl") == [step for step in got if 203 in got[step]]
    assert run.steps_with(3) == [step for step in got if {103, 203} & set(got[step])]


def test_images_have_their_file_names_and_damage_to_those_is_noticed():
    Path("images/cats").mkdir(parents=True)
    for shade in range(6):
        Image.new("RGB", (1, 1), (shade,) * 3).save(f"images/cats/{shade}.png")
    images = ds.ImageFolderDataset("images", decode=True).map(lambda image: image[0, 0, 0])
    got = train_on(images.rename("image", "x"))
    assert {s: [int(Path(row.file).stem) for row in Run("run").rows(s)] for s in got} == got

    [names] = Path("run/journal").glob("names-*")
    names.write_text('["x"]')
    with pytest.raises(JournalError, match="does not match its checksum"):
        Run("run").rows(1)
    [problem] = Run("run").verify()
    assert names.name in problem


def test_a_packed_row_names_each_source_row_that_it_has_a_piece_of():
    texts = ds.GeneratorDataset(lambda: (np.full(n, n) for n in (3, 5, 4)), "x")
    train_on(texts.pack(6), max_steps=2, per_device_train_batch_size=1)
    assert [Run("run").rows(step) for step in (1, 2)] == [[0, 1], [1, 2]]


def test_ready_batches_are_counted_as_batches():
    train_on(torch.utils.data.DataLoader([{"x": index} for index in range(6)], 2))
    [row] = Run("run").rows(5)
    assert (row, row.unit) == (1, "batch")


def test_a_resume_on_other_data_uses_each_attempts_own_sources():
    got = {}
    for count, steps in ((6, 2), (9, 5)):
        data = ds.NumpySlicesDataset({"x": np.arange(count)})
        recording_trainer("run", data, got, max_steps=steps, ignore_data_skip=count == 9).train(
            "auto"
        )
    assert {step: Run("run").rows(step) for step in got} == got


def test_a_step_that_was_not_taken_is_an_error():
    train_on([{"x": 0}], max_steps=2)
    with pytest.raises(ValueError, match="has only reached step 2"):
        Run("run").rows(3)
    with pytest.raises(ValueError, match="at least 1"):
        Run("run").rows(0)
    with pytest.raises(ValueError, match="no source 1"):
        Run("run").steps_with(0, source=1)


@pytest.mark.parametrize("batch_size", [1, 4096])
def test_a_step_of_a_shuffled_source_takes_under_400_bytes(batch_size):
    data = ds.NumpySlicesDataset({"x": np.random.default_rng(0).random(100_000)})
    model = orchestra.NumpyModel({}, lambda params, batch, rng: (batch["x"].mean(), {}))
    parts = {"model": model, "train_dataset": data}
    make_trainer(trainer=parts, max_steps=200, per_device_train_batch_size=batch_size).train()
    assert Path("run/journal/000001.jsonl").stat().st_size < 400 * 200
