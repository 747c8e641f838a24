"""`Model.prepare` and `Model.fit`."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from orchestra import hapi
from orchestra.errors import PipelineError
from tests.hapi.parts import Recorder, Scale, Seen, numpy_line, on, pipeline, prepared, rows


def fitted(model, *arguments, callbacks=(), **keywords):
    recorder = Recorder()
    keywords = {"verbose": 0, "shuffle": False, **keywords}
    assert model.fit(*arguments, callbacks=[recorder, *callbacks], **keywords) is None
    return recorder


def test_every_hook_gets_its_arguments_in_order():
    recorder = fitted(prepared(metrics=Seen()), rows(3), rows(1), batch_size=2)

    last = {"loss": [4.0], "seen": 3, "batch_size": 1, "step": 1}
    evaluated = {"loss": [0.0], "seen": 1, "batch_size": 1, "step": 0}
    assert recorder.calls == [
        ("train_begin", None),
        ("epoch_begin", 0, None),
        ("train_batch_begin", 0, {}),
        ("train_batch_end", 0, {"loss": [1.0], "seen": 2, "batch_size": 2, "step": 0}),
        ("train_batch_begin", 1, {}),
        ("train_batch_end", 1, last),
        ("epoch_end", 0, last),
        ("eval_begin", {"steps": 1, "metrics": ["loss", "seen"]}),
        ("eval_batch_begin", 0, {}),
        ("eval_batch_end", 0, evaluated),
        ("eval_end", evaluated),
        ("train_end", last),
    ]


def test_callbacks_get_the_model_and_the_params():
    model = prepared(network := Scale(), metrics=[Seen()])
    recorder = fitted(model, rows(5), batch_size=2, epochs=3)

    assert model.network is network
    assert recorder.model is model
    expected = {"batch_size": 2, "epochs": 3, "steps": 3, "verbose": 0, "metrics": ["loss", "seen"]}
    assert recorder.params == expected


def test_the_update_comes_between_the_batch_hooks_without_clipping_or_a_schedule():
    model, weights = prepared(loss=lambda outputs, _: 100 * outputs.sum(), lr=0.5), []

    def note(*_):
        weights.append(model.network.weight.item())

    hooks = [on("on_train_batch_begin", note), on("on_train_batch_end", note)]
    fitted(model, rows(2)[1:], epochs=3, callbacks=hooks)

    assert weights == [1, -49, -49, -99, -99, -149]


def test_only_training_has_train_mode_and_gradients():
    model = prepared(Scale().eval())
    fitted(model, rows(1), rows(1), epochs=2)
    assert model.network.calls == [(True, True), (False, False)] * 2


def test_steps_and_metrics_restart_with_each_pass():
    recorder = fitted(prepared(metrics=Seen()), rows(2), rows(3), epochs=2)

    for hook, count in [("train_batch_end", 2), ("eval_batch_end", 3)]:
        found = [(logs["step"], logs["seen"]) for logs in recorder.logs(hook)]
        assert found == [(step, step + 1) for step in range(count)] * 2


def test_evaluation_follows_the_epochs_that_eval_freq_divides():
    calls = fitted(prepared(), rows(1), rows(1), epochs=5, eval_freq=2).calls
    before = [calls[at - 1][:2] for at, call in enumerate(calls) if call[0] == "eval_begin"]
    assert before == [("epoch_end", 0), ("epoch_end", 2), ("epoch_end", 4)]


def test_shuffle_and_drop_last_leave_the_evaluation_alone():
    recorder = fitted(prepared(), rows(9), rows(5), 2, 2, shuffle=True, drop_last=True)

    assert recorder.params["steps"] == 4
    assert [logs["batch_size"] for logs in recorder.logs("train_batch_end")] == [2] * 8
    assert recorder.losses()[:4] != recorder.losses()[4:]
    assert recorder.losses("eval_batch_end") == [1, 5, 8] * 2


def test_the_order_is_shuffled_by_default_and_follows_the_seed():
    def order(**keywords):
        prepared().fit(rows(12), verbose=0, callbacks=(recorder := Recorder()), **keywords)
        return recorder.losses()

    assert order() == order(seed=42) != order(seed=1)
    assert order() != sorted(order()) == list(range(0, 24, 2))


def test_parameters_without_a_default_are_inputs_and_the_other_fields_labels():
    class Pair(Scale):
        def forward(self, a, b, c=None):
            assert c is None
            return a * self.weight, b * self.weight

    def loss(*given):
        seen.append([each.item() for each in given])
        return [given[0].sum(), given[1].sum()]

    seen, model = [], prepared(Pair(), loss, lr=1)
    recorder = fitted(model, [(1.0, 2.0, 3.0, 4.0)])

    assert seen == [[1, 2, 3, 4]]
    assert recorder.logs("train_batch_end")[0]["loss"] == [1.0, 2.0]
    assert model.network.weight.item() == 1 - (1 + 2)


def test_a_metric_gets_outputs_and_labels_as_numpy():
    fitted(prepared(metrics=(metric := Seen())), rows(4), batch_size=2)

    assert all(type(each) is np.ndarray for each in metric.given)
    assert [each.tolist() for each in metric.given] == [[[2], [3]], [[4], [6]]]


def test_a_metric_may_compute_first_and_have_several_names():
    class Errors(Seen):
        def name(self):
            return ["low", "high"]

        def compute(self, outputs, labels):
            return torch.sub(labels, outputs)

        def accumulate(self):
            [errors] = self.given
            return [errors.min(), errors.max()]

    recorder = fitted(prepared(metrics=[Errors(), Seen()]), rows(4), batch_size=4)

    assert recorder.params["metrics"] == ["loss", "low", "high", "seen"]
    [logs] = recorder.logs("train_end")
    assert (logs["low"], logs["high"]) == (0, 3)


def test_a_metric_with_several_names_may_return_an_array():
    class Two(Seen):
        def name(self):
            return ("a", "b")

        def accumulate(self):
            return np.array([1.0, 2.0])

    [logs] = fitted(prepared(metrics=Two()), rows(1)).logs("train_end")
    assert (logs["a"], logs["b"]) == (1, 2)


def test_a_metric_with_more_names_than_values_is_named():
    metric = Seen()
    metric.name = lambda: ["a", "b"]
    with pytest.raises(ValueError, match="Seen has 2 names"):
        fitted(prepared(metrics=metric), rows(1))


@pytest.mark.parametrize("hook", ["on_train_batch_begin", "on_epoch_end", "on_eval_end"])
def test_a_stop_lets_the_epoch_and_its_evaluation_finish_and_the_next_fit_clears_it(hook):
    model = prepared()
    stopper = on(hook, lambda *_: setattr(model, "stop_training", True))

    stopped = fitted(model, rows(2), rows(2), epochs=3, callbacks=[stopper])
    assert stopped.calls == fitted(prepared(), rows(2), rows(2), epochs=1).calls
    assert model.stop_training

    assert fitted(model, rows(2), epochs=3).hooks().count("epoch_end") == 3
    assert not model.stop_training


def test_a_callback_can_take_a_stop_back_until_the_evaluation_is_over():
    model = prepared()
    hooks = [
        on("on_epoch_end", lambda *_: setattr(model, "stop_training", True)),
        on("on_eval_end", lambda *_: setattr(model, "stop_training", False)),
    ]
    assert fitted(model, rows(1), rows(1), epochs=2, callbacks=hooks).hooks().count("eval_end") == 2


def test_an_epoch_is_saved_before_its_evaluation():
    found = []
    spy = on("on_eval_begin", lambda _: found.append({p.stem for p in Path("out").iterdir()}))
    fitted(prepared(), rows(1), rows(1), epochs=3, save_dir="out", save_freq=2, callbacks=[spy])

    assert found == [{"0"}, {"0"}, {"0", "2"}]
    assert Path("out/final.safetensors").exists()


def test_what_a_hook_writes_to_its_logs_reaches_no_other_hook():
    def scribble(step, logs):
        logs.get("loss", []).append("scribble")
        logs["scribble"] = True

    hooks = [on(name, scribble) for name in dir(hapi.Callback) if "_batch_" in name]
    recorder = fitted(prepared(), rows(2), rows(2), epochs=2, callbacks=hooks)
    assert "scribble" not in repr(recorder.calls)


def test_a_tuple_of_callbacks_works_and_progress_is_printed_by_default(capsys):
    prepared().fit(rows(2), rows(1), shuffle=False, callbacks=(Recorder(), Recorder()))

    lines = [line.rsplit(" - ", 1)[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        "Epoch 1/1",
        "step 2/2 - loss: 2.0000",
        "Eval begin...",
        "step 1/1 - loss: 0.0000e+00",
        "Eval samples: 1",
    ]


def ready_batches():
    for start in (0, 2, 4):
        yield tuple(map(np.stack, zip(*rows(5)[start : start + 2], strict=True)))


class Batches:
    def __iter__(self):
        return ready_batches()


def tensors():
    return TensorDataset(torch.arange(5.0)[:, None], 2 * torch.arange(5.0)[:, None])


@pytest.mark.parametrize(
    ("make", "steps"),
    [
        (lambda: rows(5), 3),
        (lambda: [{"x": x, "y": y} for x, y in rows(5)], 3),
        (tensors, 3),
        (lambda: pipeline(5), 3),
        (lambda: pipeline(5).batch(2), 3),
        (lambda: DataLoader(tensors(), batch_size=2), 3),
        (Batches, None),
        (lambda: ready_batches, None),
    ],
    ids=["list", "dicts", "torch", "pipeline", "batched", "loader", "iterable", "function"],
)
def test_each_kind_of_data_gives_the_same_batches(make, steps):
    recorder = fitted(prepared(), make(), make(), batch_size=2, epochs=2)

    assert recorder.losses() == recorder.losses("eval_batch_end") == [1, 5, 8] * 2
    assert [logs["batch_size"] for logs in recorder.logs("train_batch_end")] == [2, 2, 1] * 2
    assert recorder.params["steps"] == recorder.logs("eval_begin")[0]["steps"] == steps


def test_data_without_a_length_keeps_its_last_lines(capsys):
    fitted(prepared(), ready_batches(), ready_batches(), verbose=2)

    printed = capsys.readouterr().out
    assert printed.count("step   3 - loss: 8.0000") == 2
    assert "Eval samples: 5" in printed


def test_a_used_up_generator_ends_training_with_a_warning(warnings_logged):
    recorder = fitted(prepared(), ready_batches(), epochs=3)

    assert recorder.losses() == [1, 5, 8]
    assert recorder.losses("train_end") == [8]
    assert "only once" in warnings_logged()[0]


def test_a_generator_that_would_be_evaluated_twice_is_refused_before_training():
    with pytest.raises(ValueError, match=r"eval_data .* only once"):
        fitted(model := prepared(), rows(2), ready_batches(), epochs=2)
    assert not model.network.calls


class Pids:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return np.float32([np.random.rand()]), np.float32([os.getpid()])


def test_workers_read_the_rows_in_other_processes_and_change_nothing():
    def run(workers):
        model = prepared(loss=lambda outputs, _: outputs.mean(), metrics=(metric := Seen()))
        recorder = fitted(model, Pids(), Pids(), 2, 2, shuffle=True, num_workers=workers)
        return recorder.calls, metric.given[1][0, 0]

    (alone, own_pid), (helped, other_pid) = run(0), run(2)
    assert alone == helped
    assert own_pid == os.getpid() != other_pid


def test_a_numpy_model_learns_and_its_metrics_see_the_outputs_before_the_update():
    model = numpy_line(metric := Seen())
    assert fitted(model, rows(3), batch_size=3).losses() == [pytest.approx(5 / 3)]
    assert [each.ravel().tolist() for each in metric.given] == [[0, 1, 2], [0, 2, 4]]

    fitted(model, rows(6), rows(2), batch_size=3, epochs=20)
    assert model.network.params["w"] == pytest.approx(2, abs=1e-3)


def test_a_classifier_learns_and_early_stopping_ends_it_when_accuracy_stalls():
    torch.manual_seed(0)
    points = [(np.float32([x, 1]), int(x > 0)) for x in (-3, -2, -1, 1, 2, 3)]
    model = prepared(nn.Linear(2, 2), nn.CrossEntropyLoss(), hapi.Accuracy(), lr=0.1)
    early = hapi.EarlyStopping("acc", patience=3)

    recorder = fitted(model, points, points, batch_size=4, epochs=50, callbacks=[early])

    accuracies = [logs["acc"] for logs in recorder.logs("eval_end")]
    assert early.best == 1
    assert len(accuracies) == accuracies.index(1) + 1 + 3


def test_an_evaluation_from_a_hook_leaves_training_and_its_metrics_alone():
    def run(evaluates):
        model = prepared(metrics=Seen())
        hook = on("on_train_batch_end", lambda *_: evaluates and model.evaluate(rows(7), verbose=0))
        return fitted(model, rows(3), callbacks=[hook]).calls

    assert run(True) == run(False)


@pytest.mark.parametrize(
    ("keywords", "error", "text"),
    [
        ({"loss": "mse"}, TypeError, "loss must be"),
        ({"loss": nn.MSELoss}, TypeError, "loss must be"),
        ({"optimizer": "adam"}, TypeError, "optimizer must be"),
        ({"metrics": ["accuracy"]}, TypeError, "not a metric"),
        ({"metrics": hapi.Accuracy}, TypeError, "not a metric"),
        ({"metrics": [Seen(), Seen()]}, ValueError, "'seen' twice"),
    ],
)
def test_prepare_refuses_what_it_cannot_use(keywords, error, text):
    with pytest.raises(error, match=text):
        hapi.Model(Scale()).prepare(**keywords)


def test_a_model_refuses_a_wrong_network_a_second_loss_and_a_fit_without_prepare():
    with pytest.raises(TypeError):
        hapi.Model(lambda x: x)
    with pytest.raises(TypeError, match="its own loss"):
        numpy_line().prepare(loss=nn.MSELoss())
    with pytest.raises(ValueError, match="prepare"):
        hapi.Model(Scale()).fit(rows(1))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[(name, 0) for name in ("epochs", "batch_size", "eval_freq", "log_freq", "save_freq")],
        ("epochs", 1.5),
        ("num_workers", -1),
        ("verbose", 3),
        ("shuffle", "no"),
        ("drop_last", "no"),
        ("seed", "one"),
        ("save_dir", 3),
        ("callbacks", [Recorder]),
        ("callbacks", [print]),
        ("train_data", None),
        ("train_data", 3),
        ("train_data", []),
        ("eval_data", []),
        ("eval_data", pipeline(2).repeat()),
    ],
)
def test_a_bad_argument_is_refused_by_name_before_any_step(name, value):
    model = prepared()
    with pytest.raises((TypeError, ValueError), match=name):
        model.fit(**{"train_data": rows(2), name: value})
    assert not model.network.calls


@pytest.mark.parametrize(
    ("loss", "error", "text"),
    [
        (lambda outputs, labels: 1.0, TypeError, "must return a tensor"),
        (lambda outputs, labels: outputs.detach().sum(), ValueError, "no gradient"),
    ],
)
def test_a_loss_that_cannot_train_says_why(loss, error, text):
    with pytest.raises(error, match=text):
        fitted(prepared(loss=loss), rows(1))


def test_rows_with_too_few_or_uneven_fields_say_so():
    with pytest.raises(ValueError, match="needs 2 inputs"):
        fitted(prepared(nn.Bilinear(1, 1, 1)), [(np.float32([1]),)])
    with pytest.raises(PipelineError, match="same fields"):
        fitted(prepared(), [(1.0, 2.0), (1.0,)], batch_size=2)
