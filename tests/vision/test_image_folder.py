"""`ImageFolderDataset`, alone, with workers and under a Trainer."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import orchestra
import orchestra.dataset as ds
from orchestra.dataset import ImageFolderDataset, vision
from orchestra.events import RowSkipped
from tests.vision.pictures import COLOURS, corners, encoded, noise, quadrants, write


def write_names(*names):
    """Make files that hold their own names."""
    write({f"photos/{name}": os.fsencode(name) for name in names})


def listed(**options):
    dataset = ImageFolderDataset("photos", shuffle=False, **options)
    return [(os.fsdecode(data.tobytes()), int(label)) for data, label in dataset]


def write_photos(*, cut=None):
    files = {f"photos/{'ab'[n // 5]}/{n}.jpg": encoded(noise(64, 48, n), "JPEG") for n in range(10)}
    if cut:
        files[cut] = files[cut][: len(files[cut]) // 2]
    write(files)


def test_classes_and_files_come_in_name_order_without_the_litter():
    kept = ["cat/B.PNG", "cat/a b [1].jpg", "cat/old.png/x.Jpeg", "cat/猫.webp", "dog/\n.jpg"]
    write_names(*reversed(kept), "loose.jpg", ".cache/a.jpg", "__MACOSX/cat/a.jpg")
    write_names("cat/._a.jpg", "cat/.ipynb_checkpoints/a.jpg", "cat/Thumbs.db", "dog/a.jpg.txt")
    os.mkfifo("photos/dog/pipe.jpg")

    assert listed() == list(zip(kept, [0, 0, 0, 0, 1], strict=True))


def test_the_columns_are_bytes_and_an_int32_label():
    write_names("cat/a.jpg")
    [row] = ImageFolderDataset(Path("photos")).create_dict_iterator(num_epochs=1)
    described = {name: (value.dtype, value.shape) for name, value in row.items()}
    assert described == {"image": (np.uint8, (9,)), "label": (np.int32, ())}


def test_an_empty_class_keeps_its_label():
    write_names("ant/notes.txt", "bee/a.jpg")
    assert ImageFolderDataset("photos").get_class_indexing() == {"ant": 0, "bee": 1}
    assert listed() == [("bee/a.jpg", 1)]


def test_links_are_followed_but_never_back_up():
    write_names("cat/a.jpg")
    write({"store/b.jpg": b"b"})
    links = {"dog": "../store", "cat/b.jpg": "../../store/b.jpg", "cat/itself": "itself"}
    links |= {"top": ".", "cat/here": ".", "cat/up": "..", "cat/out": "../.."}
    for link, target in links.items():
        os.symlink(target, f"photos/{link}")

    assert listed() == [("cat/a.jpg", 0), ("b", 0), ("b", 1)]


def test_a_broken_link_is_reported_with_its_name():
    write_names("cat/a.jpg")
    os.symlink("nowhere", "photos/cat/b.jpg")
    with pytest.raises(RuntimeError, match=r"cat/b\.jpg"):
        listed()


def test_extensions_and_class_indexing_choose_the_files(warnings_logged):
    write_names("cat/a.jpg", "cat/b.PNG", "dog/c.png", "eel/d.png")

    assert listed(extensions=["png"]) == [("cat/b.PNG", 0), ("dog/c.png", 1), ("eel/d.png", 2)]
    assert listed(class_indexing={"eel": 0, "dog": 7}) == [("dog/c.png", 7), ("eel/d.png", 0)]
    assert len(listed(class_indexing={"cat": 0, "cow": 1, "dog": 2, "eel": 3})) == 4
    assert warnings_logged() == []


def test_images_left_out_by_mistake_get_a_warning(warnings_logged):
    write_names("cat/a.jpg", "cat/b.HEIC", "dogs/c.jpg")

    assert listed(class_indexing={"cat": 0, "dog": 1}) == [("cat/a.jpg", 0)]
    misspelt, unreadable = warnings_logged()
    assert "Did you mean 'dogs'?" in misspelt
    assert "cat/b.HEIC" in unreadable


@pytest.mark.parametrize(
    ("folder", "options", "error", "message"),
    [
        ("fotos", {}, ValueError, "fotos does not exist"),
        ("photos/cat/a.jpg", {}, ValueError, "is not a folder"),
        ("photos/cat", {}, ValueError, "give the folder above it"),
        ("photos", {"extensions": [".png"]}, ValueError, r"no file that ends in \.png"),
        ("photos", {"extensions": []}, ValueError, "extensions"),
        ("photos", {"extensions": [1]}, TypeError, "extensions"),
        ("photos", {"class_indexing": {"cow": 0}}, ValueError, r"such as \['cat'\]"),
        ("photos", {"class_indexing": {"cat": "0"}}, TypeError, r"class_indexing\['cat'\]"),
        ("photos", {"class_indexing": ["cat"]}, TypeError, "class_indexing"),
        ("photos", {"decode": 1}, TypeError, "decode"),
        (None, {}, TypeError, "dataset_dir"),
    ],
)
def test_bad_arguments_are_refused_at_once(folder, options, error, message):
    write_names("cat/a.jpg")
    with pytest.raises(error, match=message):
        ImageFolderDataset(folder, **options)


def test_files_are_decoded_by_content_whatever_their_ending():
    write(
        {"photos/a/png.JPG": encoded(quadrants()), "photos/a/j.png": encoded(quadrants(), "JPEG")}
    )
    images = [image for image, _ in ImageFolderDataset("photos", decode=True)]
    np.testing.assert_allclose(
        [corners(each).astype(int) for each in images], [COLOURS] * 2, atol=5
    )


@pytest.mark.parametrize("decode", [False, True])
def test_workers_give_the_same_images_as_none(decode):
    def two_epochs(workers):
        steps = [vision.Decode(), vision.RandomResizedCrop(16), vision.RandomHorizontalFlip()]
        folder = ImageFolderDataset("photos", num_parallel_workers=workers, decode=decode)
        batches = folder.map(steps[decode:], num_parallel_workers=workers).batch(5)
        iterator = batches.create_tuple_iterator(num_epochs=2)
        return np.concatenate([images for _ in range(2) for images, _ in iterator])

    write_photos()
    ds.config.set_seed(1)
    serial = two_epochs(None)

    assert len(np.unique(serial, axis=0)) == 20
    np.testing.assert_array_equal(two_epochs(3), serial)


def decoded(where, **options):
    if where == "source":
        return ImageFolderDataset("photos", shuffle=False, decode=True, **options)
    steps = [vision.Decode(), vision.CenterCrop(4)]
    return ImageFolderDataset("photos", shuffle=False).map(steps, **options)


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("where", ["source", "map"])
def test_the_error_of_a_cut_image_gives_its_path(where, workers):
    write_photos(cut="photos/b/6.jpg")
    with pytest.raises(RuntimeError, match=re.escape(os.path.abspath("photos/b/6.jpg"))) as caught:
        list(decoded(where, num_parallel_workers=workers))
    assert "cut short" in str(caught.value)


def journaled_skips(dataset):
    model = orchestra.NumpyModel({"w": np.zeros(1)}, lambda params, batch, rng: (0.0, params))
    arguments = orchestra.TrainingArguments("run", max_steps=3, per_device_train_batch_size=3)
    orchestra.Trainer(model, arguments, train_dataset=dataset).train()
    return list(orchestra.Run("run").events(RowSkipped))


@pytest.mark.parametrize("where", ["source", "map"])
def test_a_cut_image_can_be_skipped_and_the_journal_says_which(where):
    write_photos(cut="photos/b/6.jpg")
    dataset = decoded(where, on_error="skip", num_parallel_workers=2)
    [skip] = journaled_skips(dataset)

    assert [label for _, label in dataset] == [0] * 5 + [1] * 4
    assert "photos/b/6.jpg" in skip.row
    assert "cut short" in skip.error


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_read_and_journaled():
    write_photos(cut="photos/b/6.jpg")
    os.rename(b"photos/b/6.jpg", b"photos/b/6-caf\xe9.jpg")
    [skip] = journaled_skips(decoded("source", on_error="skip"))

    assert r"caf\xe9.jpg" in skip.row
    assert "cut short" in skip.error


def test_a_position_survives_moving_the_folder_but_not_renaming_a_file():
    write_photos()
    first = ImageFolderDataset("photos").create_tuple_iterator()
    next(first)
    saved, rest = first.state_dict(), list(first)
    shutil.move("photos", "moved")

    second = ImageFolderDataset("moved").create_tuple_iterator()
    second.load_state_dict(saved)
    np.testing.assert_equal(list(second), rest)

    os.rename("moved/a/0.jpg", "moved/a/9.jpg")
    with pytest.raises(orchestra.errors.ResumeError):
        ImageFolderDataset("moved").create_tuple_iterator().load_state_dict(saved)


@pytest.mark.long
def test_the_cnn_example_learns():
    example = Path(__file__).parents[2] / "examples" / "image_folder_cnn.py"
    done = subprocess.run([sys.executable, example], capture_output=True, text=True, check=False)

    assert done.returncode == 0, done.stderr
    assert max(log.get("eval_accuracy", 0) for log in orchestra.Run("runs/cnn").metrics()) > 0.9
