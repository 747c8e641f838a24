"""What the public strategies promise of their values."""

import json

import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

import orchestra
import orchestra.dataset as ds
from orchestra import events
from orchestra.testing.strategies import event_histories, pipelines, training_arguments
from tests.dataset.helpers import listed

few = settings(max_examples=settings.default.max_examples // 3)

FIXED = [
    {},
    {"load_best_model_at_end": True},
    {"load_best_model_at_end": True, "save_strategy": "epoch"},
    {"load_best_model_at_end": True, "save_steps": 5},
    {"load_best_model_at_end": True, "eval_steps": 0.3},
    {"metric_for_best_model": "f1", "save_steps": 5},
    {"metric_for_best_model": None},
    {"save_strategy": "best"},
    {"save_strategy": "no"},
    {"eval_strategy": "no"},
    {"lr_scheduler_type": "reduce_lr_on_plateau"},
    {"warmup_ratio": 0.1, "num_train_epochs": 4},
]


@pytest.mark.parametrize("fixed", FIXED, ids=str)
@few
@given(data=st.data())
def test_drawn_arguments_are_valid_plain_data_that_keeps_what_was_fixed(fixed, data):
    keywords = data.draw(training_arguments(**fixed))
    assert keywords.items() >= fixed.items()
    assert json.loads(json.dumps(keywords)) == keywords
    args = orchestra.TrainingArguments("run", **keywords)
    model = orchestra.NumpyModel({}, lambda *_: (0.0, {}))
    held_out = None if fixed.get("eval_strategy") == "no" else [{"x": 1}]
    orchestra.Trainer(model, args, eval_dataset=held_out)


@few
@given(pipelines())
def test_a_drawn_pipeline_reads_under_the_default_settings_alike_each_time(pipeline):
    ds.config.set_seed(0)
    first, second = (list(map(listed, pipeline.build().create_dict_iterator())) for _ in range(2))
    assert first == second
    assert all(list(row) == ["x", "id"] for row in first)


def test_a_drawn_pipeline_gets_its_workers(capsys):
    @settings(max_examples=10)
    @given(pipelines())
    def explain(pipeline):
        pipeline.build(workers=3).explain()

    explain()
    assert "runs on: 3 processes" in capsys.readouterr().out


def outline(history):
    """Return what the schedule decides, without the values that a model or a callback does."""
    others = (
        events.BestImproved,
        events.StateWritten,
        events.LogHistoryWritten,
        events.LogsWritten,
    )
    told = ("index", "step", "epoch", "complete", "first", "count", "source", "flags", "plan")
    told += ("action", "to_step", "epoch_index", "dropped")
    return [
        (type(event), *(getattr(event, name, None) for name in told))
        for event in history
        if not isinstance(event, others) or getattr(event, "name", None) == "num_train_epochs"
    ]


@few
@given(event_histories())
def test_a_drawn_history_is_what_a_trainer_publishes_on_that_schedule(history):
    began, rows = history[0], history[2].plan[0]["rows"]
    first_step = next(i for i, event in enumerate(history) if type(event) is events.StepBegan)
    opening = [type(event) for event in history[:first_step]]
    args = orchestra.TrainingArguments(
        "run",
        max_steps=began.max_steps,
        per_device_train_batch_size=began.train_batch_size,
        gradient_accumulation_steps=opening.count(events.BatchDelivered)
        + (events.DataEpochEnded in opening),
        logging_steps=began.logging_steps,
        eval_strategy="steps",
        eval_steps=began.eval_steps,
        save_steps=began.save_steps,
        disable_tqdm=True,
    )
    faults = {each.step: each.action for each in history if isinstance(each, events.StepRejected)}
    guards = [orchestra.LossGuardCallback(action) for action in set(faults.values())]
    model = orchestra.NumpyModel(
        {}, lambda *_: (np.nan if trainer.state.global_step + 1 in faults else 0.0, {})
    )
    data = ds.NumpySlicesDataset({"x": np.zeros(rows)})
    trainer = orchestra.Trainer(model, args, None, data, [{"x": 0, "labels": 0}], callbacks=guards)
    trainer.bus.subscribe(events.RolledBack, lambda event: faults.pop(event.step))
    trainer.train()

    assert outline(history) == outline(orchestra.Run("run").events())


@pytest.mark.parametrize("kind", [events.StepRejected, events.RolledBack, events.BatchesDropped])
def test_histories_have_the_guards_events(kind):
    unshrunk = settings(phases=[Phase.generate], max_examples=1000, derandomize=True)
    find(event_histories(), lambda history: kind in map(type, history), settings=unshrunk)
