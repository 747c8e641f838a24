"""`Model.train`, `RunCallback` and `RunContext`."""

import multiprocessing
import threading

import numpy as np
import pytest
import torch
from torch import nn

import orchestra
import orchestra.dataset as ds
from orchestra import hapi
from orchestra.errors import PipelineError
from tests.hapi.parts import (
    RUN_HOOKS,
    Recorder,
    RunRecorder,
    Scale,
    crash_before,
    mean_label,
    on,
    pipeline,
    prepared,
    rows,
)
from tests.support.toys import Crash

both_modes = pytest.mark.parametrize("sink", [False, True], ids=["plain", "sink"])


class Collector(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, *columns):
        self.seen.append(columns)
        return columns[0] + 1


class DataHooks(ds.DSCallback):
    def __init__(self, calls):
        self.calls = calls

    def ds_begin(self, context):
        self.calls.append("ds_begin")

    def ds_step_end(self, context):
        self.calls.append(f"row {context.cur_epoch_num},{context.cur_step_num}")

    def ds_end(self, context):
        self.calls.append("ds_end")


@both_modes
def test_hooks_and_counters_and_no_output(sink, capsys, tmp_path):
    assert prepared().train(2, pipeline(2), recorder := RunRecorder(), sink) is None

    assert [f"{hook} {epoch},{step}" for hook, epoch, step in recorder.calls] == [
        "begin 1,0",
        *["epoch_begin 1,0", "step_begin 1,1", "step_end 1,1"],
        *["step_begin 1,2", "step_end 1,2", "epoch_end 1,2"],
        *["epoch_begin 2,2", "step_begin 2,3", "step_end 2,3"],
        *["step_begin 2,4", "step_end 2,4", "epoch_end 2,4"],
        "end 2,4",
    ]
    assert capsys.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


def test_one_iterator_serves_every_epoch_and_a_row_is_fetched_before_its_step():
    calls = []
    data = pipeline(2).map(lambda x: x, callbacks=DataHooks(calls))
    prepared().train(2, data, on("step_begin", lambda _: calls.append("step")))

    assert calls == [
        "ds_begin",
        *["row 1,1", "step", "row 1,2", "step", "row 2,3", "step", "row 2,4", "step"],
        "ds_end",
    ]


def test_a_bare_model_gets_every_column_of_each_row_as_tensors():
    model, outputs = hapi.Model(Collector()), []
    hook = on("step_end", lambda context: outputs.append(context.original_args().net_outputs))
    model.train(1, pipeline(2), hook)

    assert [[each.tolist() for each in row] for row in model.network.seen] == [
        [[0], [0]],
        [[1], [2]],
    ]
    assert all(isinstance(each, torch.Tensor) for each in model.network.seen[0])
    assert [each.tolist() for each in outputs] == [[1], [2]]


def test_without_a_loss_the_output_is_the_loss_and_nothing_clips_or_schedules_it():
    class OwnLoss(Scale):
        def forward(self, x, y):
            return 100 * self.weight * y

    model = prepared(OwnLoss(), loss=None, lr=0.5)
    model.train(3, pipeline(2))
    assert model.network.weight.item() == 1 - 3 * 0.5 * 200


def test_with_a_loss_the_columns_are_inputs_and_labels():
    model = prepared(Scale().eval(), nn.MSELoss(), lr=0.05)
    model.train(20, pipeline(4).batch(2))

    assert model.network.weight.item() == pytest.approx(2, abs=1e-3)
    assert set(model.network.calls) == {(True, True)}


def test_without_an_optimiser_the_loss_is_computed_and_no_weight_moves():
    model, losses = hapi.Model(Scale()), []
    model.prepare(loss=nn.MSELoss())
    hook = on("step_end", lambda context: losses.append(context.original_args().net_outputs))
    model.train(2, pipeline(3), hook)
    assert losses == [0, 1, 4] * 2


def test_a_numpy_model_gets_the_columns_by_name():
    def loss_and_grad(params, batch, rng):
        error = batch["x"] * params["w"] - batch["y"]
        return np.mean(error**2), {"w": 2 * error * batch["x"]}

    model = hapi.Model(orchestra.NumpyModel({"w": np.ones(1)}, loss_and_grad))
    model.train(1, pipeline(3))
    assert model.network.params["w"] == 1

    model.prepare(orchestra.SGD(model.network.params, 0.1))
    model.train(10, pipeline(3))
    assert model.network.params["w"] == pytest.approx(2)


@both_modes
def test_the_context_is_live_and_reads_by_key_or_attribute(sink):
    model, data, kept = hapi.Model(Scale()), pipeline(3), []
    model.prepare(optimizer := torch.optim.SGD(model.network.parameters()), mean_label)
    model.train(2, data, on("begin", lambda context: kept.append(context.original_args())), sink)

    [given] = kept
    expected = {
        "cur_epoch_num": 2,
        "cur_step_num": 6,
        "epoch_num": 2,
        "batch_num": 3,
        "net_outputs": 4,
        "train_dataset_element": [2, 4],
        "train_dataset": data,
        "network": model.network,
        "loss_fn": mean_label,
        "optimizer": optimizer,
        "dataset_sink_mode": sink,
        "mode": "train",
    }
    assert dict(given) == {name: getattr(given, name) for name in expected} == expected
    assert not hasattr(given, "cur_step")


def test_batch_num_counts_a_stream_without_changing_the_run():
    def run(asks):
        counts, model = [], hapi.Model(Collector())
        data = ds.GeneratorDataset(lambda: ((np.random.rand(1),) for _ in range(3)), ["x"])
        hook = on("step_end", lambda c: asks and counts.append(c.original_args().batch_num))
        model.train(2, data, hook)
        return counts, model.network.seen, np.random.rand()

    counts, *rest = run(True)
    assert counts == [3] * 6
    assert rest == list(run(False)[1:])


def test_callbacks_are_called_in_order_by_the_long_spelling(recwarn, warnings_logged):
    calls = []
    long, short = hapi.RunCallback(), hapi.RunCallback()
    for hook in RUN_HOOKS:
        setattr(long, f"on_train_{hook}", lambda _, hook=hook: calls.append(f"on_train_{hook}"))
        setattr(long, hook, lambda _: calls.append("hidden"))
        setattr(short, hook, lambda _, hook=hook: calls.append(hook))
    prepared().train(1, pipeline(1), [long, short])

    assert calls == [name for hook in RUN_HOOKS for name in (f"on_train_{hook}", hook)]
    assert not recwarn.list
    assert not warnings_logged()


def test_a_run_context_holds_a_dict_and_a_stop_request():
    context = hapi.RunContext(given := {"a": 1})
    assert context.original_args() is given
    assert context.get_stop_requested() is False
    context.request_stop()
    assert context.get_stop_requested() is True
    with pytest.raises(TypeError):
        hapi.RunContext([("a", 1)])


@both_modes
@pytest.mark.parametrize(
    ("hook", "steps"),
    [("begin", 1), ("epoch_begin", 1), ("step_begin", 1), ("step_end", 1), ("epoch_end", 3)],
)
def test_a_stop_is_read_after_a_step_or_an_epoch_and_the_end_hooks_fire(hook, steps, sink):
    recorder = RunRecorder()
    prepared().train(2, pipeline(3), [on(hook, hapi.RunContext.request_stop), recorder], sink)
    assert recorder.calls[-3:] == [(name, 1, steps) for name in ("step_end", "epoch_end", "end")]


def test_an_endless_pipeline_runs_until_it_is_stopped():
    def stop(context):
        if context.original_args().cur_step_num == 5:
            context.request_stop()

    prepared().train(1, pipeline(2).repeat(), [recorder := RunRecorder(), on("step_end", stop)])
    assert recorder.calls[-1] == ("end", 1, 5)


def test_sink_mode_makes_rows_while_a_step_runs():
    made_second = threading.Event()

    def note(x):
        if x[0] == 1:
            made_second.set()
        return x

    def wait(context):
        assert made_second.wait(30)

    data = pipeline(3).map(note, num_parallel_workers=2, python_multiprocessing=False)
    prepared().train(1, data, [on("step_begin", wait)], dataset_sink_mode=True)


def test_sink_mode_changes_no_draw():
    def run(sink):
        model = hapi.Model(Collector())
        model.train(2, pipeline(5).shuffle(3).map(lambda x: x + np.random.rand()), None, sink)
        return model.network.seen

    assert run(True) == run(False)


@both_modes
@pytest.mark.parametrize("ending", ["finish", "stop", "hook error", "pipeline error"])
def test_errors_propagate_and_the_pipeline_is_stopped_on_every_exit(ending, sink):
    def check(x):
        if ending == "pipeline error" and x[0] == 2:
            raise ValueError("a bad row")
        return x

    def running():
        return {*threading.enumerate(), *multiprocessing.active_children()}

    before, data = running(), pipeline(40).map(check, num_parallel_workers=2)
    if ending == "hook error":
        with pytest.raises(Crash):
            prepared().train(2, data, crash_before(2), sink)
    elif ending == "pipeline error":
        with pytest.raises(PipelineError, match="a bad row"):
            prepared().train(2, data, None, sink)
    else:
        hooks = [on("step_end", hapi.RunContext.request_stop)] if ending == "stop" else []
        prepared().train(1, data, hooks, sink)
    for leaving in running() - before:
        leaving.join(30)
    assert running() <= before


def test_a_callback_timeout_propagates():
    class Waiting(ds.WaitedDSCallback):
        def sync_step_begin(self, train_run_context, ds_run_context):
            pass

    ds.config.set_callback_timeout(1)
    data = pipeline(3).map(lambda x: x, callbacks=Waiting())
    with pytest.raises(PipelineError, match=r"ds_step_begin timed out after 1 second\(s\)"):
        prepared().train(1, data)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ((0, pipeline(1)), ValueError, "epoch"),
        ((1.0, pipeline(1)), TypeError, "epoch"),
        ((True, pipeline(1)), TypeError, "epoch"),
        ((1, rows(1)), TypeError, "pipeline"),
        ((1, pipeline(1).batch(2, True)), ValueError, "empty"),
        ((1, pipeline(1), Recorder()), TypeError, "RunCallback"),
        ((1, pipeline(1), [RunRecorder]), TypeError, "instance"),
        ((1, pipeline(1), None, "yes"), TypeError, "dataset_sink_mode"),
    ],
)
def test_bad_input_is_refused(arguments, error, text):
    with pytest.raises(error, match=text):
        prepared().train(*arguments)
