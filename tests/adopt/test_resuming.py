"""What an adopted trainer saves, and where it goes on from."""

import json
import pickle
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.trainer_utils import get_last_checkpoint

import orchestra
from orchestra import Run, adopt, events
from orchestra.errors import DivergenceError, ResumeError
from tests.adopt import setups
from tests.adopt.setups import SETUPS, are_equal, plain, weights_of

pytestmark = pytest.mark.filterwarnings("ignore:::(trl|sentence_transformers|peft|torch)")


class CrashError(Exception):
    pass


class Crasher(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_optimizer_step(self, args, state, control, **kwargs):
        if state.global_step + 1 == self.step:
            raise CrashError


def crash(trainer, step, resume="auto"):
    trainer.add_callback(Crasher(step))
    with pytest.raises(CrashError):
        trainer.train(resume_from_checkpoint=resume)


def trained(trainer, resume="auto"):
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def assert_resumes_exactly(build, crashes=(6, 11), **settings):
    unbroken = trained(adopt(build("unbroken"), **settings))
    for step in crashes:
        crash(adopt(build("broken"), on_divergence="raise", **settings), step)
    for _ in range(2):  # the second time, it is finished
        broken = trained(adopt(build("broken"), on_divergence="raise", **settings))
        assert are_equal(weights_of(broken), weights_of(unbroken))
        assert list(Run("broken").events()) == list(Run("unbroken").events())
        assert Run("broken").state() == broken.state
    return broken


def attempts_from(folder):
    return [e.resumed_from for e in Run(folder).events(events.AttemptStarted, operational=True)]


class Impatient(transformers.TrainerCallback):
    """It exports nothing, as most in the wild."""

    evaluations = 0

    def on_evaluate(self, args, state, control, **kwargs):
        self.evaluations += 1
        control.should_training_stop = self.evaluations == 3


class Averaging(transformers.Trainer):
    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.teacher, self.recent = setups.bert(dropout=0.0), []
        self.bias = torch.nn.Parameter(torch.ones(()))  # which the model's zero_grad() misses

    def create_optimizer(self, model=None):
        super().create_optimizer(model).add_param_group({"params": [self.bias]})
        return self.optimizer

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        self.teacher.classifier.weight.data.lerp_(model.classifier.weight.data, 0.1)
        self.recent = [*self.recent[-3:], outputs.loss.item()]
        distance = (outputs.logits - self.teacher(**inputs).logits.detach()).square().mean()
        loss = outputs.loss / sum(self.recent) + distance * self.bias
        return (loss, outputs) if return_outputs else loss


def test_the_state_of_a_subclass_and_of_a_plain_callback_is_found(warnings_logged):
    def build(folder):
        own = {"callbacks": [Impatient()]}
        return plain(folder, cls=Averaging, trainer=own, load_best_model_at_end=True)

    assert assert_resumes_exactly(build).state.global_step == 12
    assert warnings_logged() == []


def test_a_save_at_the_end_of_an_epoch_is_followed_by_its_log():
    arguments = {"save_steps": 6, "logging_strategy": "epoch", "eval_strategy": "epoch"}
    assert_resumes_exactly(lambda folder: plain(folder, **arguments), (7, 14), save_async=True)


def test_rows_are_the_datasets_and_a_resume_collates_only_what_it_trains_on():
    collated = []

    def build():
        def collate(rows):
            log([row.pop("number") for row in rows])
            return transformers.DataCollatorWithPadding(setups.tokenizer())(rows)

        log, rows = collated.append, setups.classified().add_column("number", range(setups.ROWS))
        own = {"data_collator": collate, "train_dataset": rows}
        return adopt(plain("run", trainer=own, eval_strategy="no", remove_unused_columns=False))

    crash(build(), 6)
    collated.clear()
    metrics = build().train(resume_from_checkpoint="auto").metrics
    journaled = [row for step in range(5, 15) for row in Run("run").rows(step)]
    assert journaled == [row for batch in collated for row in batch]
    assert metrics["train_samples_per_second"] == pytest.approx(
        4 * metrics["train_steps_per_second"], rel=0.01
    )


def test_a_changed_loss_is_noticed():
    crash(adopt(plain("run")), 7)
    own = {"compute_loss_func": lambda outputs, labels, **_: outputs.logits.square().mean()}
    with pytest.raises(DivergenceError, match="at step 5, in its loss"):
        trained(adopt(plain("run", trainer=own), on_divergence="raise"))


def test_other_batches_are_refused():
    crash(adopt(plain("run")), 7)
    with pytest.raises(ResumeError, match="accumulation steps 2, which is now 3"):
        trained(adopt(plain("run", gradient_accumulation_steps=3)))


def test_a_finished_run_can_be_made_longer():
    constant = {"lr_scheduler_type": "constant"}
    trained(adopt(plain("run", max_steps=8, **constant)))
    longer, whole = (trained(adopt(plain(folder, **constant))) for folder in ("run", "whole"))
    assert are_equal(weights_of(longer), weights_of(whole))


def opened_by_its_own_loader(setup, path):
    if setup.startswith("sentences"):
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(path, device="cpu", local_files_only=True)
    if "lora" in setup:
        return peft.PeftModel.from_pretrained(setups.llama(), path)
    return transformers.AutoModelForMaskedLM.from_pretrained(path)


@pytest.mark.parametrize("setup", ["mlm", "dpo with lora", "sentences"])
def test_a_checkpoint_opens_with_the_models_own_loader_and_lists_every_file(setup):
    trainer = trained(adopt(SETUPS[setup]("run", max_steps=4), save_async=True))
    checkpoint = Path("run/checkpoint-4")
    opened, own = opened_by_its_own_loader(setup, str(checkpoint)), trainer.model.state_dict()
    assert all(value.equal(own[name]) for name, value in opened.state_dict().items())
    files = {each.relative_to(checkpoint) for each in checkpoint.rglob("*") if each.is_file()}
    listed = json.loads((checkpoint / "manifest.json").read_text())["files"]
    assert {*map(Path, listed), Path("manifest.json")} == files
    assert ("model_trained.safetensors" in listed) == (setup != "mlm")
    assert Run("run").fork(4, "fork").verify() == []
    if setup != "mlm":
        inner = min(each for each in files if each.parent.name)
        (checkpoint / inner).write_text("{}")
        [problem] = Run("run").verify()
        assert inner.as_posix() in problem


class AddsAFile(transformers.Trainer):
    calls_super = True

    def _save_checkpoint(self, model, trial):
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        super()._save_checkpoint(model, trial) if self.calls_super else folder.mkdir()
        (folder / "notes.txt").write_text("mine")


@pytest.mark.parametrize("calls_super", [True, False])
def test_what_a_subclass_writes_into_a_checkpoint_stays(calls_super, monkeypatch, warnings_logged):
    monkeypatch.setattr(AddsAFile, "calls_super", calls_super)
    assert_resumes_exactly(lambda folder: plain(folder, cls=AddsAFile), [6], save_async=True)
    assert Path("broken/checkpoint-8/notes.txt").read_text() == "mine"
    assert warnings_logged() == []


def test_a_subclass_that_changes_the_run_after_a_save_is_warned_of(warnings_logged):
    class Decaying(transformers.Trainer):
        def _maybe_log_save_evaluate(self, *arguments, **keywords):
            super()._maybe_log_save_evaluate(*arguments, **keywords)
            self.model.classifier.weight.data *= 0.9

    trained(adopt(plain("run", cls=Decaying)))
    [warning] = warnings_logged()
    assert "Decaying changes the run just after a checkpoint" in warning


@pytest.mark.parametrize(("step", "last"), [(3, None), (7, "checkpoint-4")])
def test_get_last_checkpoint_does_not_lose_a_newer_save(step, last, tmp_path):
    crash(adopt(plain("elsewhere"), save_every_seconds=1e-9), step)
    shutil.move("elsewhere", "run")  # as if another process had trained there
    found = get_last_checkpoint("run")
    assert found == (last and f"run/{last}")
    trained(adopt(plain("run")), found)
    assert attempts_from("run") == [None, f"resume-{step - 1}"]


def test_the_automatic_interval_saves_after_the_first_step():
    crash(adopt(plain("run"), save_every_seconds="auto"), 2)
    trained(adopt(plain("run"), save_every_seconds="auto"), "auto")
    assert attempts_from("run") == [None, "resume-1"]


def test_an_earlier_checkpoint_is_gone_back_to_and_no_request_starts_anew():
    trained(adopt(plain("run")))
    trained(adopt(plain("run")), "run/checkpoint-8")
    assert attempts_from("run") == [None, "checkpoint-8"]
    adopt(plain("run")).train()
    assert attempts_from("run") == [None]


@pytest.mark.parametrize("setup", ["plain", "sft with lora", "sft on a stream"])
def test_a_run_of_stock_transformers_is_carried_on(setup, warnings_logged):
    def build(folder):
        best = {"load_best_model_at_end": True, "greater_is_better": True}  # an early one
        return SETUPS.get(setup, plain)(folder, dropout=0.0, metric_for_best_model="loss", **best)

    whole = trained(build("whole"), None)
    crash(build("run"), 10, None)
    Path("run/checkpoint-12").mkdir()  # Transformers was killed while it wrote that one
    crash(adopt(build("run")), 10)
    crash(adopt(build("run")), 14)
    carried = trained(adopt(build("run"), on_divergence="raise"))
    assert attempts_from("run") == ["checkpoint-8", "checkpoint-8", "checkpoint-12"]
    assert any("Exactness starts here" in each for each in warnings_logged())
    assert carried.state.best_global_step == whole.state.best_global_step
    assert are_equal(weights_of(carried), weights_of(whole))
    scores = [
        [e["eval_loss"] for e in t.state.log_history if "eval_loss" in e] for t in (carried, whole)
    ]
    assert scores[0] == scores[1]
    assert Run("run").state() == carried.state
    assert Run("run").verify() == []


def test_a_finished_run_of_stock_transformers_takes_no_step():
    stock = trained(plain("run"), None)
    carried = trained(adopt(plain("run")), True)
    assert are_equal(weights_of(carried), weights_of(stock))


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("file", ["optimizer.pt", "scheduler.pt"])
def test_a_checkpoint_of_stock_transformers_is_never_unpickled_freely(file):
    trained(plain("run", max_steps=4), None)
    for name in ("rng_state.pth", "training_args.bin", file):
        torch.save(Trap(), Path("run/checkpoint-4", name))
    with pytest.raises(ResumeError, match="only tensors and plain data") as raised:
        trained(adopt(plain("run")))
    assert isinstance(raised.value.__cause__, pickle.UnpicklingError)
    assert not Path("unpickled").exists()
    Path("run/checkpoint-4", file).unlink()
    with pytest.raises(ResumeError, match=f"it has no {file}"):
        trained(adopt(plain("run")))
    assert Path("run/checkpoint-4/model.safetensors").exists()


def test_orchestras_own_trainer_points_to_adopt_and_keeps_off_an_adopted_run():
    def own(folder):
        args = orchestra.TrainingArguments(folder, max_steps=8)
        parts = {"train_dataset": setups.classified(), "processing_class": setups.tokenizer()}
        return orchestra.Trainer(setups.bert(), args, **parts)

    trained(plain("stock", max_steps=4), None)
    with pytest.raises(ResumeError, match=r"own Trainer saved it.*orchestra\.adopt"):
        trained(own("stock"))
    trained(adopt(plain("adopted", max_steps=4)))
    with pytest.raises(ResumeError, match="an adopted trainer saved it"):
        trained(own("adopted"))


class Levelled:
    level = 0

    def row(self, index):
        return {"input_ids": [4 + (index + self.level) % 20] * 3, "label": index % 2}


class LevelledRows(Levelled, torch.utils.data.Dataset):
    __getitem__ = Levelled.row

    def __len__(self):
        return setups.ROWS


class LevelledStream(Levelled, torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(self.row, range(setups.ROWS))


class CountingCollator:
    count = 0

    def __call__(self, rows):
        self.count += 1
        return transformers.default_data_collator([{**r, "label": self.count % 2} for r in rows])


class Curriculum(transformers.TrainerCallback):
    def on_epoch_begin(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.dataset.level += 1


class Smoothed:
    mean = 0.0

    def __call__(self, scored):
        self.mean = self.mean / 2 + float(scored.predictions.mean())
        return {"smoothed": self.mean, "by_class": {0: 0.5}}


@pytest.mark.parametrize("data", [LevelledRows, LevelledStream])
def test_a_curriculum_a_collator_and_a_metric_keep_their_state(data, warnings_logged):
    def build(folder):
        own = {"data_collator": CountingCollator(), "compute_metrics": Smoothed()}
        own |= {"train_dataset": data(), "eval_dataset": LevelledRows()}
        return plain(folder, trainer={**own, "callbacks": [Curriculum()]})

    assert_resumes_exactly(build, (5, 9))  # no step is lost, so no comparison could tell
    assert warnings_logged() == []


def test_a_dispatched_loader_resumes():
    settings = {"dispatch_batches": True}
    assert_resumes_exactly(lambda folder: plain(folder, accelerator_config=dict(settings)))


def test_a_pretrained_model_under_adapters_raises_no_false_alarm(warnings_logged):
    setups.bert(transformers.BertModel).save_pretrained("base")

    def build(folder):
        torch.seed()  # for the new head, of which PEFT keeps a frozen copy
        model = transformers.BertForSequenceClassification.from_pretrained("base")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))
        return adopt(plain(folder, trainer={"model": model}, eval_strategy="no"))

    crash(build("run"), 7)
    trained(build("run"))
    assert warnings_logged() == []


def test_a_replaced_optimiser_is_named_at_the_save_and_at_the_resume(warnings_logged):
    class Restarting(transformers.Trainer):
        def training_step(self, *arguments):
            if self.state.global_step == 2:
                self.optimizer = self.lr_scheduler = None
                self.create_optimizer_and_scheduler(14)
            return super().training_step(*arguments)

    crash(adopt(plain("run", cls=Restarting)), 5)
    [warning] = warnings_logged()
    assert "lacks the trainer's new optimizer and lr_scheduler" in warning
    with pytest.raises(DivergenceError, match="optimizer had been replaced"):
        trained(adopt(plain("run", cls=Restarting), on_divergence="raise"))


def test_a_direct_call_of_the_base_class_resumes_too():
    crash(adopt(plain("run")), 10)
    transformers.Trainer.train(direct := adopt(plain("run")), resume_from_checkpoint=True)
    assert are_equal(weights_of(direct), weights_of(trained(adopt(plain("whole")))))


@pytest.mark.parametrize("save_async", [False, True])
def test_on_save_may_rewrite_what_is_exported(save_async, warnings_logged):
    class Rewriter(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            Path(args.output_dir, f"checkpoint-{state.global_step}/config.json").write_text("{}")
            if not Path("crashed").exists():
                Path("crashed").touch()
                raise CrashError

    def build():
        own = {"callbacks": [Rewriter()]}
        return adopt(plain("run", trainer=own, load_best_model_at_end=True), save_async=save_async)

    crash(build(), None)
    trained(build())
    assert attempts_from("run") == [None, "checkpoint-4"]
    assert (Run("run").verify(), warnings_logged()) == ([], [])
    Path("run/checkpoint-4/config.json").write_text("[]")
    assert len(Run("run").verify()) == 1
