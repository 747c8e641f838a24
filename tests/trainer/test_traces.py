"""Runs recorded from Transformers give the same hooks, logs and checkpoints here."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from orchestra import EarlyStoppingCallback, Trainer, TrainingArguments
from tests.support.toys import Poke
from tests.trainer.parts import FLAGS, HOOKS, Recorder, checkpoints, class_names

TRACES = Path(__file__).parents[1] / "data" / "trainer_traces.jsonl"
CASES = [json.loads(line) for line in TRACES.read_text().splitlines()]
CODES = ("init", "tb", "eb", "sb", "sub", "pre", "opt", "se", "ee", "log", "ps", "ev", "pr", "sv")
CODE_OF_HOOK = dict(zip(HOOKS, (*CODES, "te"), strict=True))
LETTER_OF_FLAG = dict(zip(FLAGS, "LVSPT", strict=True))


class Counting(torch.nn.Module):
    def __init__(self, evaluation_loss):
        super().__init__()
        self.parameter = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(()))
        self.evaluation_loss = evaluation_loss

    def forward(self, x, labels):
        if self.training:
            self.seen += 1
        value = self.seen.item() if self.training else self.evaluation_loss()
        return {"loss": 0 * self.parameter + value, "logits": x}


def rows(count):
    return [{"x": torch.tensor([float(i)]), "labels": torch.tensor([0.0])} for i in range(count)]


def build(case):
    def metric():
        values = case.get("metric", [1.0])
        return values[trainer.state.global_step % len(values)]

    recorder = Recorder()
    callbacks = [Poke(*case["poke"])] if "poke" in case else []
    callbacks += [EarlyStoppingCallback(*case["early"])] if "early" in case else []
    has_score = case["args"].get("metric_for_best_model") == "score"
    trainer = Trainer(
        Counting(metric),
        TrainingArguments("run", report_to=[], disable_tqdm=True, **case["args"]),
        train_dataset=rows(case["train_len"]),
        eval_dataset=rows(case["eval_len"]),
        callbacks=[*callbacks, recorder],
        compute_metrics=(lambda _: {"score": metric()}) if has_score else None,
    )
    return trainer, recorder


def entry(call, log_keys):
    details = []
    if call.hook in ("on_step_end", "on_epoch_end"):
        details = [call.epoch, "".join(LETTER_OF_FLAG[f] for f in FLAGS if f in call.flags)]
    elif call.hook == "on_log":
        details = [{key: v for key, v in call.keywords["logs"].items() if key in log_keys}]
    return [CODE_OF_HOOK[call.hook], call.step, *details]


def replay(case):
    log_keys = {"learning_rate", "eval_loss", "eval_score"}
    trainer, recorder = build(case)
    trainer.train()
    if "resume" in case:
        for step in checkpoints():
            if step > case["resume"]:
                shutil.rmtree(f"run/checkpoint-{step}")
        trainer, recorder = build(case)
        trainer.train(f"run/checkpoint-{case['resume']}")
    else:
        log_keys |= {"loss", "train_loss"}
    if case.get("after"):
        trainer.evaluate()
        trainer.predict(rows(case["eval_len"]))
    best = trainer.state.best_model_checkpoint
    result = {
        "events": [entry(call, log_keys) for call in recorder.calls],
        "max_steps": trainer.state.max_steps,
        "num_train_epochs": trainer.state.num_train_epochs,
        "best_metric": trainer.state.best_metric,
        "best_checkpoint": best and Path(best).name,
        "checkpoints": checkpoints(),
        "seen": trainer.model.seen.item(),
    }
    if "early" in case:
        result["order"] = class_names(trainer)
        stopper = trainer.pop_callback(EarlyStoppingCallback)
        result["counter"] = stopper.early_stopping_patience_counter
    return result


def roughly(value):
    if isinstance(value, dict):
        return {key: roughly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [roughly(item) for item in value]
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_a_run_matches_its_recording(case):
    result, expected = replay(case), roughly(case["expect"])
    assert result.pop("events") == expected.pop("events")
    assert result == expected
