"""What the Trainer takes as a dataset, and the batches that it makes of it."""

from itertools import chain

import numpy as np
import pytest
import torch

import orchestra
import orchestra.dataset as ds
from tests.support.toys import make_trainer, rows
from tests.trainer.parts import Recorder, numbered, spy_model


class Indexable:
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return {"labels": float(index)}


class Stream:
    """Five rows in each pass, and no length."""

    rows_read = 0

    def __iter__(self):
        for row in numbered(5):
            self.rows_read += 1
            yield row


def pipeline():
    return ds.NumpySlicesDataset({"labels": np.arange(5.0)}, shuffle=False)


def batches_of(dataset, *, collator=None, **arguments):
    batches = []
    parts = {"model": spy_model(batches), "train_dataset": dataset, "data_collator": collator}
    make_trainer(trainer=parts, **arguments).train()
    return batches


def epochs_of(count, **arguments):
    seen = list(chain(*batches_of(numbered(count), **arguments)))
    return [seen[start : start + count] for start in range(0, len(seen), count)]


@pytest.mark.parametrize(
    "dataset",
    [numbered(5), Indexable(), Stream(), pipeline()],
    ids=lambda value: type(value).__name__,
)
def test_each_kind_of_dataset_gives_each_row_once_an_epoch(dataset):
    batches = batches_of(dataset, max_steps=6)
    assert list(map(len, batches)) == [2, 2, 1] * 2
    assert sorted(chain(*batches[:3])) == sorted(chain(*batches[3:])) == [0, 1, 2, 3, 4]


def test_an_indexable_is_reshuffled_each_epoch_from_the_seed():
    first, again, other = (epochs_of(20, seed=seed) for seed in (1, 1, 2))
    assert first == again
    assert len({tuple(order) for order in [range(20), *first, *other]}) == 7


@pytest.mark.parametrize("dataset", [pipeline(), Stream()], ids=lambda value: type(value).__name__)
def test_a_pipeline_or_a_stream_keeps_its_order(dataset):
    assert batches_of(dataset, max_steps=6) == [[0, 1], [2, 3], [4]] * 2


def test_a_pipeline_with_batches_of_its_own_is_not_batched_again():
    assert batches_of(pipeline().batch(3), num_train_epochs=2) == [[0, 1, 2], [3, 4]] * 2


def test_a_shuffling_pipeline_follows_the_runs_seed():
    first, again, other = (batches_of(pipeline().shuffle(5), seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    "dataset", [numbered(5), Stream(), pipeline()], ids=lambda value: type(value).__name__
)
def test_drop_last_leaves_out_the_short_batch(dataset):
    assert list(map(len, batches_of(dataset, dataloader_drop_last=True, max_steps=4))) == [2] * 4


def test_accumulation_over_an_uneven_epoch_trains_on_every_row():
    batches = []
    parts = {"model": spy_model(batches), "train_dataset": numbered(9)}
    assert make_trainer(trainer=parts, gradient_accumulation_steps=2).train().global_step == 9
    assert sorted(chain(*batches)) == sorted([*range(9)] * 3)


@pytest.mark.parametrize(
    "rows", [[object(), object(), object()], ["a", "b", "c"], [(0, [1]), (1, []), (2, [2, 3])]]
)
def test_rows_reach_the_collator_as_the_dataset_gave_them(rows):
    received = []

    def collate(batch):
        received.extend(batch)
        return {"labels": np.full(1, len(batch))}

    assert batches_of(rows, collator=collate, num_train_epochs=1) == [[2], [1]]
    assert sorted(map(id, received)) == sorted(map(id, rows))


def test_a_pipelines_rows_reach_the_collator_as_dicts():
    def collate(batch):
        return {"labels": np.array([-row["labels"] for row in batch])}

    assert batches_of(pipeline(), collator=collate, max_steps=2) == [[0, -1], [-2, -3]]


@pytest.mark.parametrize("kind", [torch.tensor, np.array, lambda value: value])
def test_without_a_collator_tensors_arrays_and_numbers_are_stacked_per_key(kind):
    rows = [{"scalar": kind(i), "vector": kind([i, 0.5])} for i in range(3)]
    [batch] = make_trainer(trainer={"eval_dataset": rows}).get_eval_dataloader()
    assert {key: value.tolist() for key, value in batch.items()} == {
        "scalar": [0, 1, 2],
        "vector": [[0, 0.5], [1, 0.5], [2, 0.5]],
    }


@pytest.mark.parametrize(
    "dataset", [numbered(5), pipeline()], ids=lambda value: type(value).__name__
)
def test_a_dataloaders_length_is_its_number_of_batches(dataset):
    trainer = make_trainer(
        trainer={"train_dataset": dataset, "eval_dataset": dataset}, per_device_eval_batch_size=4
    )
    for loader, count in (trainer.get_train_dataloader(), 3), (trainer.get_eval_dataloader(), 2):
        assert len(loader) == len(list(loader)) == len(list(loader)) == count


def test_a_stream_is_never_read_to_be_counted():
    stream = Stream()
    trainer = make_trainer(trainer={"model": spy_model([]), "train_dataset": stream}, max_steps=1)
    assert stream.rows_read == 0
    trainer.train()
    assert stream.rows_read == 2


@pytest.mark.parametrize(
    ("accumulation", "at_steps", "at_epochs"),
    [(1, [0, 0, 0, 1], [1, 1]), (2, [0, 0, 1, 1], [1, 2])],
)
def test_the_epoch_of_a_stream_counts_finished_passes(accumulation, at_steps, at_epochs):
    recorder = Recorder()
    batches_of(
        Stream(), callbacks=[recorder], max_steps=4, gradient_accumulation_steps=accumulation
    )
    assert [call.epoch for call in recorder.of("on_step_end")] == at_steps
    assert [call.epoch for call in recorder.of("on_epoch_end")] == at_epochs


def test_an_endless_pipeline_trains_to_max_steps():
    assert batches_of(pipeline().repeat(), max_steps=4) == [[0, 1], [2, 3], [4, 0], [1, 2]]


def test_an_iterator_that_runs_dry_ends_the_run_with_a_warning(warnings_logged):
    assert batches_of((row for row in numbered(3)), max_steps=9) == [[0, 1], [2]]
    warning = warnings_logged()[-1]
    assert "train_dataset" in warning


def test_a_pipeline_that_skips_bad_rows_is_planned_as_if_it_had_none():
    def fragile(x):
        if x[0] in (0.2, 0.7):
            raise ValueError("bad row")
        return x

    source = ds.GeneratorDataset(rows(10)).map(fragile, on_error="skip")
    trainer = make_trainer(num_train_epochs=2, trainer={"train_dataset": source})

    trainer.train()

    assert (trainer.state.max_steps, trainer.state.global_step, trainer.state.epoch) == (10, 8, 2)
    assert len(list(orchestra.Run("run").events("data.row_skipped"))) == 4
