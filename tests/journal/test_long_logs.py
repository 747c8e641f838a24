"""What is logged has limits, and a long log costs a save or an edit no more than a short one."""

import heapq
import json
import math
from functools import reduce
from pathlib import Path

import numpy as np
import pytest

import orchestra
from orchestra import Run, TrainerState, events
from orchestra.errors import UnstorableError
from tests.support.toys import Crash, CrashAt, make_trainer, on


@orchestra.event("tests.noted")
class Noted:
    big: object


def nested(levels):
    return reduce(lambda inner, _: [inner], range(levels), 1)


def circular():
    value = {"inner": []}
    value["inner"].append(value)
    return value


TOO_MUCH = {
    "deep": (lambda: nested(101), "limit of 100 levels"),
    "deeper than the stack": (lambda: nested(5000), "limit of 100 levels"),
    "circular": (circular, "holds itself"),
    "text": (lambda: "x" * 50_000_000, "limit of 16 MB"),
    "array": (lambda: np.broadcast_to(0.0, (10**6, 10**6)), "limit of 16 MB"),
    "shared": (lambda: reduce(lambda x, _: [x, x], range(60), "x" * 10**6), "limit of 16 MB"),
    "integer": (lambda: [10**5000], "over 14,000 bits"),
}
WAYS = {
    "log": lambda trainer, value: trainer.log({"fine": 1, "big": value}),
    "event": lambda trainer, value: trainer.bus.publish(Noted(value)),
    "state": lambda trainer, value: setattr(trainer.state, "big", value),
    "entry": lambda trainer, value: trainer.state.log_history[0].update(big=value),
}


@pytest.mark.parametrize("way", [*WAYS, "metric", "on_log", "own loop"])
@pytest.mark.parametrize("kind", TOO_MUCH)
def test_too_much_is_refused_by_its_key_and_leaves_the_journal_whole(kind, way):
    make, limit = TOO_MUCH[kind]

    def give(state, control, logs=None, **_):
        if state.global_step == 2:
            WAYS[way](trainer, make()) if logs is None else logs.update(big=make())

    hooks = [] if way == "metric" else [on("on_log" if way == "on_log" else "on_step_end", give)]
    trainer = make_trainer(callbacks=hooks, logging_steps=1, eval_strategy="steps", eval_steps=2)
    trainer.compute_metrics = lambda _: {"big": make()}

    def own_loop():
        with orchestra.LiveRun("run", {}, logging_steps=1, disable_tqdm=True) as run:
            for step in run.steps(3):
                run.log(loss=1.0, **({"big": make()} if step == 2 else {}))

    with pytest.raises(UnstorableError, match=f"Cannot record .*big.*: .*{limit}") as refusal:
        own_loop() if way == "own loop" else trainer.train()

    assert len(str(refusal.value)) < 250
    assert (Run("run").verify(), Run("run").metrics()[0]["step"]) == ([], 1)
    assert Path("run/journal/000001.jsonl").stat().st_size < 20_000


def test_an_own_loop_logs_an_integer_that_no_float_can_hold():
    with orchestra.LiveRun("run", {}, logging_steps=1, disable_tqdm=True) as run:
        for _ in run.steps(1):
            run.log(big=10**400)
            with pytest.raises(UnstorableError, match="over 14,000 bits"):
                run.log(bigger=10**5000)

    assert Run("run").metrics()[0]["big"] == 10**400


def test_an_entry_that_is_put_into_itself_is_refused():
    def tie(state, control, **_):
        state.log_history[0]["me"] = state.log_history[0]

    with pytest.raises(UnstorableError, match=r"log_history\[0\]\['me'\]: it holds itself"):
        make_trainer(callbacks=[on("on_log", tie)], logging_steps=1).train()


def test_values_at_the_limits_are_saved_and_a_refused_log_changes_nothing():
    values = {"deep": nested(100), "one": "x" * 15_999_000, "another": "y" * 2_000}

    def log(state, control, **_):
        if state.global_step == 1:
            with pytest.raises(UnstorableError):
                trainer.log({"fine": 1, "big": nested(101)})
            trainer.log(dict(values))

    trainer = make_trainer(callbacks=[on("on_step_end", log)], max_steps=1)
    trainer.train()

    assert trainer.state.log_history[0] == {**values, "epoch": 0.2, "step": 1}
    assert make_trainer(max_steps=1).train("auto").global_step == 1


EDITS = [
    lambda log: log[0].update(loss=1),
    lambda log: log[0].update(loss=1.0),
    lambda log: log[0].update(loss=True),
    lambda log: log[130].update(loss=math.nan, top=[2], text='é\n\udc80"', tag={"$float": "1"}),
    lambda log: log[200].update(top=[2], loss=math.nan),
    lambda log: log[200].update(loss=None),
    lambda log: heapq.heappush(log[200]["top"], 1),  # in C, past any subclass of list
    lambda log: log[5].update(big=2**70),
    lambda log: log[5].update(big=2**71),
    lambda log: log.insert(3, "anything"),
    lambda log: log.pop(0),
    lambda log: log.reverse(),
    lambda log: log.clear(),
    lambda log: None,
]


@pytest.mark.parametrize("save_async", [False, True])
def test_each_checkpoint_has_the_whole_log_as_it_was_edited(save_async):
    expected = {}

    def edit(state, control, **_):
        if state.global_step == 1:
            state.log_history.extend({"loss": 0.5, "step": n} for n in range(300))
        else:
            EDITS[state.global_step - 2](state.log_history)
        expected[state.global_step] = json.dumps(state.log_history)

    arguments = {"max_steps": len(EDITS) + 1, "save_steps": 1, "save_async": save_async}
    make_trainer(callbacks=[on("on_step_end", edit)], **arguments).train()

    for step, log in expected.items():
        path = Path(f"run/checkpoint-{step}")
        text = (path / "trainer_state.json").read_text()
        whole = {**json.loads(text), "log_history": json.loads(log)}
        assert text == json.dumps(whole, indent=2, sort_keys=True) + "\n"
        assert TrainerState.load_from_json(path / "trainer_state.json").global_step == step
        resumed = make_trainer(f"from-{step}", max_steps=step)
        resumed.train(path)
        assert json.dumps(resumed.state.log_history[:-1]) == log


@pytest.mark.parametrize("edits", [False, True])
def test_a_late_on_save_has_its_own_copy_of_the_saved_log(edits, warnings_logged):
    seen = []

    def look(state, control, **_):
        seen.append([entry["step"] for entry in state.log_history])
        state.log_history[0].update({"step": -1} if edits else {})

    arguments = {"logging_steps": 1, "save_steps": 2, "max_steps": 4, "save_async": True}
    make_trainer(callbacks=[on("on_save", look)], **arguments).train()

    assert seen == [[1, 2], [1, 2, 3, 4]]
    assert ["is discarded" in text for text in warnings_logged()] == [True] * edits


@pytest.mark.parametrize(
    "edit",
    [
        lambda log: log.extend([{"own": 1}]),
        "+=",
        lambda log: log.insert(-1, {"own": 1}),
        lambda log: log.append(log.pop()),
        lambda log: log.__setitem__(-1, {"own": 1}),
        lambda log: (log.append({}), log.__delitem__(slice(-1, None))),
    ],
)
def test_an_edit_of_the_logs_end_is_journaled_without_the_rest(edit):
    def call(state, control, **_):
        if state.log_history and edit == "+=":
            state.log_history += [{"own": 1}]
        elif state.log_history:
            edit(state.log_history)

    def build(folder, *more):
        callbacks = [on("on_step_end", call), *more]
        return make_trainer(folder, callbacks=callbacks, logging_steps=1, save_steps=7)

    (trainer := build("run")).train()
    with pytest.raises(Crash):
        build("killed", CrashAt(10)).train()
    build("killed").train("auto")

    written = list(Run("run").events(events.LogHistoryWritten))
    assert len(written) == 14
    assert max(len(event.entries) for event in written) <= 2
    assert Run("run").metrics() == trainer.state.log_history
    assert Run("killed").metrics()[:-1] == trainer.state.log_history[:-1]
