"""What scripts for Transformers' Trainer are made of, unchanged."""

import json
import logging
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import transformers

import orchestra
import orchestra.dataset as ds
from tests.pretrained import parts
from tests.pretrained.parts import trainer_for
from tests.support.toys import Crash, CrashAt, make_trainer, on, scripted_metric


def test_a_classification_script(caplog, capsys):
    tokenizer = parts.tokenizer()
    raw = datasets.Dataset.from_list(
        [{k: row[k] for k in ("text", "label")} for row in parts.sentences(40)]
    )
    data = raw.map(lambda rows: tokenizer(rows["text"]), batched=True).train_test_split(
        0.25, seed=0
    )
    trainer = orchestra.Trainer(
        model=parts.bert(),
        args=orchestra.TrainingArguments(
            output_dir="run",
            learning_rate=1e-2,
            num_train_epochs=12,
            eval_strategy="epoch",
            save_strategy="epoch",
            save_total_limit=1,
            load_best_model_at_end=True,
            metric_for_best_model="accuracy",
            warmup_ratio=0.1,
            lr_scheduler_type="cosine",
            eval_accumulation_steps=2,
            report_to="none",
        ),
        train_dataset=data["train"],
        eval_dataset=data["train"],
        processing_class=tokenizer,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        compute_metrics=lambda p: {"accuracy": (p[0].argmax(1) == p[1]).mean()},
        callbacks=[transformers.EarlyStoppingCallback(early_stopping_patience=20)],
    )
    with caplog.at_level(logging.INFO):
        result = trainer.train()
    trainer.save_model()
    trainer.save_state()
    metrics = trainer.evaluate()
    trainer.log_metrics("eval", metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_metrics("eval", metrics)
    predictions = trainer.predict(data["test"].remove_columns("label"))

    assert metrics["eval_accuracy"] > 0.9
    assert (predictions.predictions.shape, predictions.label_ids) == ((10, 2), None)
    assert json.loads(Path("run/all_results.json").read_text()) == {**result.metrics, **metrics}
    assert orchestra.TrainerState.load_from_json("run/trainer_state.json").global_step == 48
    assert "  eval_accuracy = " in capsys.readouterr().out
    assert transformers.pipeline("text-classification", "run")("w1 w2")[0]["label"] in (
        "LABEL_0",
        "LABEL_1",
    )


@pytest.mark.parametrize("kind", ["list", "iterable", "pipeline"])
def test_a_tokenizer_pads_by_default_and_unused_columns_go(kind):
    rows, seen = parts.sentences(8), []
    data = {
        "list": lambda: rows,
        "iterable": lambda: datasets.Dataset.from_list(rows).to_iterable_dataset(),
        "pipeline": lambda: ds.GeneratorDataset(rows),
    }[kind]()
    note = on("on_step_begin", lambda state, control, batch, **_: seen.append(batch))
    trainer_for(parts.bert(), data, trainer={"callbacks": [note]}).train()
    assert {"input_ids", "attention_mask", "labels"} <= set(seen[0]) - {"text", "label"}
    assert "text" not in seen[0]
    assert (seen[0]["input_ids"] > 0).equal(seen[0]["attention_mask"] == 1)


def test_with_remove_unused_columns_off_a_collator_gets_the_text():
    def tokenize(rows):
        batch = parts.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": np.array([row["label"] for row in rows])}

    rows = [{key: row[key] for key in ("text", "label")} for row in parts.sentences(8)]
    given = {"data_collator": tokenize}
    with pytest.raises(RuntimeError, match=r"text is not among.*remove_unused_columns=False"):
        trainer_for(parts.bert(), rows, trainer=given).train()
    trainer = trainer_for(parts.bert(), rows, trainer=given, remove_unused_columns=False)
    assert trainer.train().global_step == 4


def test_what_a_collator_adds_reaches_the_step_but_a_pipelines_text_does_not():
    seen, pad = [], transformers.DataCollatorWithPadding(parts.tokenizer())
    note = on("on_step_begin", lambda state, control, batch, **_: seen.append(set(batch)))
    given = {"callbacks": [note], "data_collator": lambda rows: {**pad(rows), "weight": 2.0}}
    trainer_for(parts.bert(), parts.sentences(4), trainer=given, max_steps=1).train()
    columns = {"input_ids": [[3, 4]], "label": np.int32([1]), "text": ["w0 w1"]}
    batches = ds.NumpySlicesDataset(columns).batch(1)
    trainer_for(parts.bert(), batches, trainer={"callbacks": [note]}, max_steps=1).train()
    assert "weight" in seen[0]
    assert seen[1] == {"input_ids", "labels"}


def test_an_image_processor_does_not_pad():
    sizes = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, **sizes))
    processor = SimpleNamespace(model_input_names=["pixel_values"], pad=None)
    rows = [{"pixel_values": np.zeros((3, 16, 16), np.float32), "label": 1}] * 4
    assert (
        trainer_for(model, rows, trainer={"processing_class": processor}).train().global_step == 4
    )


def test_their_parser_fills_our_arguments():
    parser = transformers.HfArgumentParser(orchestra.TrainingArguments)
    words = ["--bf16", "--report_to", "csv", "--save_strategy", "best", "--warmup_steps", "3"]
    [args] = parser.parse_args_into_dataclasses(words)
    assert (args.bf16, args.report_to, args.save_strategy, args.warmup_steps) == (
        True,
        ["csv"],
        "best",
        3,
    )


def test_the_save_interval_is_seconds_or_auto_on_a_command_line():
    def parsed(text):
        parser = transformers.HfArgumentParser(orchestra.TrainingArguments)
        [args] = parser.parse_args_into_dataclasses(["--save_every_seconds", text])
        return args.save_every_seconds

    assert [parsed("30"), parsed("auto")] == [30.0, "auto"]
    for text in ("soon", "nan", "0", "-1"):
        with pytest.raises(ValueError, match="save_every_seconds"):
            parsed(text)


def test_keywords_are_parsed_from_json_on_a_command_line():
    parser = transformers.HfArgumentParser(orchestra.TrainingArguments)
    words = ["--lr_scheduler_type", "cosine_with_min_lr", "--lr_scheduler_kwargs"]
    [args] = parser.parse_args_into_dataclasses([*words, '{"min_lr": 1e-6}'])
    assert args.lr_scheduler_kwargs == {"min_lr": 1e-6}
    with pytest.raises(TypeError, match="lr_scheduler_kwargs must be a dict, or one in JSON"):
        parser.parse_args_into_dataclasses([*words, "{min_lr: 1e-6}"])


class WithOwnOptimizer(orchestra.Trainer):
    def create_optimizer(self):
        pass


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: orchestra.Trainer(model_init=parts.bert), "model_init.* give the model itself"),
        (lambda: orchestra.Trainer(parts.bert(), transformers.TrainingArguments()), "args"),
        (lambda: WithOwnOptimizer(parts.bert()), "create_optimizer"),
        (lambda: orchestra.TrainingArguments(do_train=True), "do_train"),
        (lambda: orchestra.TrainingArguments(hub_model_id="a/b"), "hub_model_id"),
        (lambda: orchestra.TrainingArguments(deepspeed="a.json"), "deepspeed"),
        (lambda: orchestra.TrainingArguments(optim="adafactor"), "adafactor"),
        (lambda: orchestra.TrainingArguments(report_to="comet_ml"), "comet_ml"),
        (lambda: orchestra.Trainer(parts.bert()).hyperparameter_search, "hyperparameter_search"),
        (lambda: orchestra.Trainer(parts.bert()).push_to_hub, "push_to_hub"),
    ],
)
def test_each_refusal_of_a_feature_of_transformers_points_to_adopt(build, named):
    with pytest.raises(Exception, match=rf"{named}.*orchestra\.adopt"):
        build()


def test_a_collator_with_a_seed_masks_alike_under_workers_and_after_a_resume(warnings_logged):
    rows = [{"input_ids": row["input_ids"]} for row in parts.sentences(16)]

    def losses(folder, seed=1, workers=0, resume=None):
        collator = transformers.DataCollatorForLanguageModeling(
            parts.tokenizer(), mlm_probability=0.5, seed=seed
        )
        before = dict(vars(collator))
        orchestra.set_seed(0)
        args = orchestra.TrainingArguments(
            folder,
            max_steps=6,
            per_device_train_batch_size=4,
            save_steps=2,
            logging_steps=1,
            dataloader_num_workers=workers,
        )
        model = parts.bert(transformers.BertForMaskedLM)
        trainer = orchestra.Trainer(model, args, data_collator=collator, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        assert vars(collator) == before
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    unbroken = losses("a")
    assert losses("a", workers=2, resume="a/checkpoint-2") == unbroken
    assert losses("b", seed=2) != unbroken
    assert not [text for text in warnings_logged() if "generator" in text]


def test_their_class_names_our_built_in_callback():
    assert (
        type(make_trainer().pop_callback(transformers.PrinterCallback)) is orchestra.PrinterCallback
    )


def test_a_dataset_without_any_column_of_the_models_is_refused():
    with pytest.raises(ValueError, match=r"takes none of the columns \['text'\]"):
        trainer_for(parts.bert(), [{"text": "w1"}] * 4).train()


def test_a_model_with_two_labels_gives_both():
    spans = {"start_positions": 0, "end_positions": 2}
    rows = [{"input_ids": row["input_ids"], **spans} for row in parts.sentences(6)]
    model = parts.bert(transformers.BertForQuestionAnswering)
    output = trainer_for(model, rows, per_device_eval_batch_size=4).predict(rows)
    assert [each.tolist() for each in output.label_ids] == [[0] * 6, [2] * 6]
    assert [len(each) for each in output.predictions] == [6, 6]
    assert "test_loss" in output.metrics


def test_logits_are_reduced_before_they_are_gathered_and_no_cache_is_among_them():
    rows, seen = parts.completions(9), []
    given = {
        "data_collator": parts.pad_labels_too(),
        "preprocess_logits_for_metrics": lambda logits, labels: logits.argmax(-1),
        "compute_metrics": lambda p: seen.append(p) or {},
    }
    trainer_for(parts.gpt2(), rows, trainer=given, per_device_eval_batch_size=2).evaluate()
    assert seen[0].predictions.shape == seen[0].label_ids.shape == (9, 8)


def test_biases_and_norms_get_no_weight_decay():
    trainer = trainer_for(parts.t5(), parts.completions(4), weight_decay=0.1, max_steps=1)
    trainer.data_collator = parts.pad_labels_too()
    trainer.train()
    names = {id(parameter): name for name, parameter in trainer.model.named_parameters()}
    decayed = {names[id(parameter)] for parameter in trainer.optimizer.param_groups[0]["params"]}
    assert decayed == set(
        transformers.Trainer.get_decay_parameter_names(None, trainer.model)
    ) & set(names.values())


class Counting(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
    def __init__(self, by=1):
        self.by, self.count = by, 0

    def on_step_end(self, args, state, control, **kwargs):
        self.count += self.by * args.world_size * args.train_batch_size

    def state(self):
        return {"args": {"by": self.by}, "attributes": {"count": self.count}}


@pytest.mark.parametrize("mode", [None, True])
def test_their_callbacks_keep_their_state_through_a_resume(mode):
    def trained(*more):
        trainer = make_trainer(
            callbacks=[Counting(3), transformers.EarlyStoppingCallback(3), *more],
            eval_strategy="steps",
            eval_steps=1,
            save_steps=1,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            greater_is_better=False,
            restore_callback_states_from_checkpoint=mode,
        )
        scripted_metric(trainer, [1.0, 0.9, 0.95, 0.96, 0.97, 0.98]).train("auto")
        return trainer

    with pytest.raises(Crash):
        trained(CrashAt(4, "on_step_begin"))
    trainer = trained()
    assert (trainer.state.global_step, trainer.pop_callback(Counting).count) == (5, 30)


def test_a_hook_may_return_their_control():
    stop = on(
        "on_step_end", lambda *_, **__: transformers.TrainerControl(should_training_stop=True)
    )
    assert make_trainer(callbacks=[stop]).train().global_step == 1


def test_their_own_flow_and_progress_callbacks_work(warnings_logged):
    trainer = make_trainer(logging_steps=5, callbacks=[transformers.ProgressCallback])
    trainer.callback_handler.callbacks[0] = transformers.DefaultFlowCallback()
    trainer.train()
    assert [log["step"] for log in trainer.state.log_history] == [5, 10, 15, 15]
    assert warnings_logged() == []


def test_a_run_of_a_torch_model_imports_neither_transformers_nor_a_tracker():
    script = (
        "import sys, torch, orchestra\n"
        "class Net(torch.nn.Linear):\n"
        "    def forward(self, x): return {'loss': super().forward(x).sum()}\n"
        "trainer = orchestra.Trainer(Net(1, 1), train_dataset=[{'x': [1.0]}])\n"
        "trainer.train(), trainer.save_model()\n"
        "assert not {'transformers', 'peft', 'jax', 'orchestra.integrations'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
