"""torch's and Hugging Face's datasets, and memory-mapped arrays, as sources."""

import tracemalloc

import numpy as np
import pytest
import torch

import orchestra.dataset as ds
from tests.dataset.helpers import first_items, firsts, read, resumed, stored
from tests.support.toys import Crash, CrashAt, make_trainer
from tests.trainer.parts import spy_model

COLUMNS = {"labels": [float(n) for n in range(10)], "x": [[n, -n] for n in range(10)]}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
            patch.setenv(name, "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hugging_face")))
        yield pytest.importorskip("datasets")


def dict_rows():
    return ({"labels": label, "x": x} for label, x in zip(*COLUMNS.values(), strict=True))


class TorchRows(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {name: torch.tensor(column[index]) for name, column in COLUMNS.items()}


class TorchStream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return dict_rows()


SOURCES = {
    "torch": lambda _: TorchRows(),
    "torch stream": lambda _: TorchStream(),
    "table": lambda hf: hf.Dataset.from_dict(COLUMNS),
    "table as torch": lambda hf: hf.Dataset.from_dict(COLUMNS).with_format("torch"),
    "stream": lambda hf: hf.Dataset.from_dict(COLUMNS).to_iterable_dataset(num_shards=3),
    "generated stream": lambda hf: hf.IterableDataset.from_generator(dict_rows),
    "mapped stream": lambda hf: SOURCES["stream"](hf).map(lambda row: row),
}


@pytest.fixture(params=SOURCES)
def make(request, datasets):
    return lambda: SOURCES[request.param](datasets)


def test_the_columns_are_those_of_the_items(make):
    dataset = ds.GeneratorDataset(make(), shuffle=False)
    assert first_items(dataset.skip(1)) == [("labels", 1.0), ("x", [1, -1])]
    assert dataset.get_dataset_size() == 10
    assert firsts(dataset) == firsts(dataset) == COLUMNS["labels"]


@pytest.mark.parametrize("cut", [0, 1, 3, 4, 5, 7])
def test_a_resume_gives_the_rest_of_the_unbroken_epochs(make, cut):
    def iterator():
        return ds.GeneratorDataset(make()).shuffle(3).batch(3).create_dict_iterator()

    ds.config.set_seed(1)
    first, second = iterator(), iterator()
    head = read(first, cut)
    second.load_state_dict(stored(first))
    assert head + read(second, 15 - cut) == read(iterator(), 15)


def test_a_resume_leaves_later_iterators_over_the_same_object_whole(make):
    dataset = ds.GeneratorDataset(make(), shuffle=False)
    iterator = iter(dataset)
    firsts(iterator, 4)
    assert firsts(resumed(dataset, iterator)) == COLUMNS["labels"][4:]
    assert firsts(dataset) == COLUMNS["labels"]


def test_workers_change_nothing(make):
    ds.config.set_seed(1)
    one, two = (firsts(ds.GeneratorDataset(make(), num_parallel_workers=n)) for n in (1, 2))
    assert one == two
    assert sorted(two) == COLUMNS["labels"]


def test_a_trainer_takes_it_as_it_is_and_resumes_on_the_same_batches(make):
    def trainer(folder, batches, *callbacks):
        parts = {"model": spy_model(batches), "train_dataset": make(), "eval_dataset": None}
        return make_trainer(folder, callbacks=callbacks, trainer=parts, max_steps=12, save_steps=3)

    unbroken, rest = [], []
    trainer("unbroken", unbroken).train()
    with pytest.raises(Crash):
        trainer("run", [], CrashAt(8)).train()
    trainer("run", rest).train(True)

    assert sorted(np.ravel(unbroken[5:10])) == COLUMNS["labels"]
    assert rest == unbroken[6:]


def test_a_tensor_dataset_has_a_column_for_each_tensor():
    source = torch.utils.data.TensorDataset(torch.eye(2), torch.tensor([5, 6]))
    dataset = ds.GeneratorDataset(source, ["x", "y"], shuffle=False)
    assert first_items(dataset.batch(2)) == [("x", [[1, 0], [0, 1]]), ("y", [5, 6])]


class KeysInAnyOrder:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"b": -index, "a": index} if index else {"a": index, "b": -index}


def test_workers_agree_on_the_columns_of_dicts_whose_keys_differ_in_order():
    dataset = ds.GeneratorDataset(KeysInAnyOrder(), shuffle=False, num_parallel_workers=3)
    expected = [("a", list(range(40))), ("b", list(range(0, -40, -1)))]
    assert first_items(dataset.batch(40)) == expected


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    "view", [lambda a: a, lambda a: a[::2, 1:], lambda a: a.T], ids=["whole", "strided", "turned"]
)
@pytest.mark.parametrize("source", [ds.NumpySlicesDataset, ds.GeneratorDataset])
def test_a_memory_mapped_array_is_not_copied_whole(source, view, shuffle):
    np.lib.format.open_memmap("rows.npy", "w+", np.float32, (4000, 4000)).flush()
    mapped = view(np.load("rows.npy", mmap_mode="r"))

    tracemalloc.start()
    try:
        [batch] = next(iter(source(mapped, shuffle=shuffle).batch(8)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert batch.shape == (8, mapped.shape[1])
    assert batch.flags.writeable
    assert peak < mapped.nbytes / 10


def test_a_shuffled_hugging_face_stream_loses_no_row_on_a_resume(datasets):
    def iterator():
        stream = SOURCES["stream"](datasets).shuffle(seed=0, buffer_size=4)
        return ds.GeneratorDataset(stream).create_tuple_iterator()

    first, second = iterator(), iterator()
    head = [next(first) for _ in range(3)]
    second.load_state_dict(first.state_dict())

    assert sorted(firsts([*head, *second])) == COLUMNS["labels"]
