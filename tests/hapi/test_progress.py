"""What `ProgBarLogger` prints."""

import io
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np
import pytest

from orchestra.hapi import CallbackList, ProgBarLogger, _progress

HEADINGS = {"train": "Epoch 1/3", "eval": "Eval begin...", "test": "Predict begin..."}


class Driver:
    """Calls a logger's hooks as `Model` would, on a clock that only batches move."""

    def __init__(self, capsys):
        self.now = 1000.0
        self._capsys = capsys

    def begin(self, total, *, mode="train", names=("loss",), **settings):
        self.mode = mode
        self.logger = ProgBarLogger(**settings)
        self.callbacks = CallbackList([self.logger])
        if mode == "train":
            self.callbacks.set_params({"epochs": 3, "steps": total, "metrics": names})
            self.callbacks.on_begin("train")
            self.callbacks.on_epoch_begin(0)
        else:
            self.callbacks.set_params({"steps": 99, "metrics": ["step"]})
            self.callbacks.on_begin(mode, {"steps": total, "metrics": names})
        return self

    def batches(self, count, logs=None, seconds=2):
        for _ in range(count):
            self.now += seconds
            self.callbacks.on_batch_end(self.mode, 77, logs)
        return self

    def end(self, logs=None):
        if self.mode == "train":
            self.callbacks.on_epoch_end(0, logs)
        else:
            self.callbacks.on_end(self.mode, logs)
        return self

    def text(self):
        return self._capsys.readouterr().out

    def steps(self):
        return [line.rstrip() for line in self.text().splitlines() if line.startswith("step")]


@pytest.fixture
def drive(monkeypatch, capsys):
    driver = Driver(capsys)
    monkeypatch.setattr(_progress, "time", SimpleNamespace(perf_counter=lambda: driver.now))
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return driver


def test_the_arguments_are_attributes():
    assert (ProgBarLogger().log_freq, ProgBarLogger().verbose) == (1, 2)
    assert (ProgBarLogger(5, 0).log_freq, ProgBarLogger(5, 0).verbose) == (5, 0)


@pytest.mark.parametrize(("name", "value"), [("log_freq", 0), ("log_freq", -1), ("verbose", 3)])
def test_a_bad_setting_is_refused_at_once(name, value):
    with pytest.raises(ValueError, match=name):
        ProgBarLogger(**{name: value})


@pytest.mark.parametrize(
    ("key", "value"), [("epochs", None), ("epochs", 0), ("metrics", None), ("metrics", [])]
)
def test_training_needs_epochs_and_metrics(key, value):
    logger = ProgBarLogger()
    logger.set_params({"epochs": 1, "metrics": ["loss"], key: value})
    with pytest.raises(AssertionError, match=key):
        logger.on_train_begin()


@pytest.mark.parametrize("mode", HEADINGS)
@pytest.mark.parametrize(("verbose", "rank"), [(0, "0"), (1, "1"), (2, "1")])
def test_it_is_silent_at_verbose_zero_and_on_other_ranks(drive, monkeypatch, mode, verbose, rank):
    monkeypatch.setenv("LOCAL_RANK", rank)
    assert drive.begin(3, mode=mode, verbose=verbose).batches(3).end().text() == ""


def test_it_prints_to_the_current_stdout_by_its_own_verbosity(drive):
    logger = ProgBarLogger()
    logger.set_params({"epochs": 4, "verbose": 0})
    with redirect_stdout(io.StringIO()) as stream:
        logger.on_epoch_begin(2)
        logger.on_epoch_begin(None)
    assert stream.getvalue() == "Epoch 3/4\nEpoch ?/4\n"


def test_verbose_two_prints_lines_and_takes_the_last_from_the_end_hook(drive):
    drive.begin(11, names=["loss", "absent", "acc"], log_freq=4)
    drive.batches(11, {"acc": 0.75, "loss": [6.5], "step": 1}, seconds=0.012).end({"loss": [1.0]})
    assert drive.text() == (
        "Epoch 1/3\n"
        "step  4/11 - loss: 6.5000 - acc: 0.7500 - 12ms/step\n"
        "step  8/11 - loss: 6.5000 - acc: 0.7500 - 12ms/step\n"
        "step 11/11 - loss: 1.0000 - 12ms/step\n"
    )


@pytest.mark.parametrize("mode", HEADINGS)
@pytest.mark.parametrize("verbose", [1, 2])
@pytest.mark.parametrize(
    ("total", "batches", "shown"),
    [
        (4, 4, [2, 4]),
        (5, 5, [2, 4, 5]),
        (None, 4, [2, 4]),
        (None, 5, [2, 4, 5]),
        (9, 4, [2, 4]),
        (9, 3, [2, 3]),
        (3, 6, [2, 6]),
        (0, 0, []),
        (0, 2, []),
        (None, 0, []),
    ],
)
def test_the_last_step_appears_exactly_once(drive, mode, verbose, total, batches, shown):
    text = drive.begin(total, mode=mode, verbose=verbose, log_freq=2).batches(batches).end().text()
    heading, *lines = filter(None, text.splitlines())
    assert heading == HEADINGS[mode]
    assert text.endswith("\n")
    if mode != "train":
        assert lines.pop() == f"{heading.split()[0]} samples: {batches}"
    assert [int(line.split()[1].split("/")[0]) for line in lines] == shown


@pytest.mark.parametrize(("mode", "title"), [("eval", "Eval"), ("test", "Predict")])
def test_samples_sum_the_batch_sizes_and_restart_with_each_pass(drive, mode, title):
    drive.begin(3, mode=mode).batches(2, {"batch_size": 4}).batches(1, {}).end({"loss": [1.0]})
    assert drive.text().endswith(f"step 3/3 - loss: 1.0000 - 2s/step\n{title} samples: 9\n")

    drive.callbacks.on_begin(mode)
    drive.batches(1, {"loss": [1.0], "step": 0}).end()
    assert drive.text() == f"{title} begin...\nstep   1 - 2s/step\n{title} samples: 1\n"


def test_the_count_and_the_clock_restart_with_each_epoch(drive):
    drive.begin(2).batches(2, seconds=50).end().text()
    drive.callbacks.on_epoch_begin(1)
    assert drive.batches(1).text() == "Epoch 2/3\nstep 1/2 - 2s/step\n"


def test_an_evaluation_inside_an_epoch_leaves_its_count_alone(drive):
    drive.begin(5).batches(2)
    drive.callbacks.on_begin("eval")
    drive.callbacks.on_batch_end("eval")
    drive.callbacks.on_end("eval")
    assert drive.batches(1).steps()[-1] == "step 3/5 - 2s/step"


@pytest.mark.parametrize(("verbose", "start"), [(1, "\r"), (2, "")])
def test_without_a_total_there_is_no_bar_and_every_line_ends(drive, verbose, start):
    drive.begin(None, log_freq=7, verbose=verbose).batches(7, {"loss": [0.25]}, seconds=0.00085)
    assert drive.text() == f"Epoch 1/3\n{start}step   7 - loss: 0.2500 - 850us/step\n"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0.0011, "0.0011"),
        (0.001, "1.0000e-03"),
        (0.0, "0.0000e+00"),
        (-2.5, "-2.5000"),
        (float("nan"), "nan"),
        ([1.0, 2e-5, 3], "1.0000 2.0000e-05 3"),
        (None, "None"),
        ("a\x1b[2J\n", r"a\x1b[2J\n"),
        (np.float32(0.5), "0.5000"),
        (np.int64(7), "7"),
        (np.array(0.5), "0.5000"),
        (np.array([0.5, 0], np.float16), "0.5000 0.0000e+00"),
    ],
)
def test_values_are_formatted_by_type_and_size(drive, value, text):
    steps = drive.begin(2).batches(1, {"loss": value}).steps()
    assert steps == [f"step 1/2 - loss: {text} - 2s/step"]


def test_a_name_cannot_steer_the_terminal(drive):
    steps = drive.begin(2, names=["a\rb"]).batches(1, {"a\rb": 1}).steps()
    assert steps == [r"step 1/2 - a\rb: 1 - 2s/step"]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(61.2, "61s"), (1, "1s"), (0.5, "500ms"), (2**-9, "2ms"), (2**-10, "977us"), (0, "0us")],
)
def test_the_time_per_step_is_a_whole_number_in_a_fitting_unit(drive, seconds, text):
    assert drive.begin(2).batches(1, seconds=seconds).steps() == [f"step 1/2 - {text}/step"]


def test_the_time_per_step_is_the_mean(drive):
    steps = drive.begin(9).batches(1, seconds=1).batches(1, seconds=7).steps()
    assert steps[-1] == "step 2/9 - 4s/step"


def test_verbose_one_redraws_in_place_and_covers_a_longer_line(drive):
    drive.begin(4, verbose=1, log_freq=2).batches(4, {"loss": [2.5]}, seconds=0.012)
    first = "step 2/4 [==============>...............] - loss: 2.5000 - ETA: 0s - 12ms/step"
    last = "step 4/4 [==============================] - loss: 6.0000 - 12ms/step"
    text = drive.end({"loss": [6.0]}).text()
    assert text == f"Epoch 1/3\n\r{first}\r{last.ljust(len(first))}\n"


@pytest.mark.parametrize(
    ("columns", "count", "bar"),
    [
        (80, 3, "." * 30),
        (80, 4, ">" + "." * 29),
        (200, 99, "=" * 28 + ">."),
        (60, 50, "====>....."),
        (20, 50, "=>..."),
    ],
)
def test_the_bar_fills_by_whole_cells_and_fits_the_terminal(
    drive, monkeypatch, columns, count, bar
):
    monkeypatch.setenv("COLUMNS", str(columns))
    assert f"[{bar}]" in drive.begin(100, verbose=1).batches(count).steps()[-1]


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(42, "42s"), (60, "60s"), (61, "1:01"), (3600, "60:00"), (3725, "1:02:05")],
)
def test_the_eta_grows_minutes_and_hours(drive, seconds, text):
    assert f" - ETA: {text} - " in drive.begin(2, verbose=1).batches(1, seconds=seconds).text()


def test_a_resume_continues_the_count_and_times_only_the_new_batches(drive):
    drive.begin(10, verbose=1, log_freq=2)
    drive.now += 500
    drive.logger._resume_at(5)
    assert drive.batches(1, seconds=3).steps() == [
        "step  6/10 [=================>............] - ETA: 12s - 3s/step"
    ]


def test_a_resume_after_the_last_batch_still_shows_the_last_step(drive):
    drive.begin(4).logger._resume_at(4)
    assert drive.end({"loss": [1.0]}).steps() == ["step 4/4 - loss: 1.0000 - 0us/step"]
