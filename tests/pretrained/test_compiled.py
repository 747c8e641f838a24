"""Transformers models under `torch_compile`."""

import pytest

from tests.pretrained.parts import gpt2, trainer_for


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")  # torch's compiler warns of its own use of torch
def test_a_compiled_model_with_gradient_checkpointing_has_the_plain_losses():
    def losses(**arguments):
        data = [{"input_ids": [3, 4, 5, last], "labels": [3, 4, 5, last]} for last in (6, 7)]
        arguments |= {"per_device_train_batch_size": 1, "max_steps": 2, "save_strategy": "no"}
        trainer = trainer_for(gpt2(), data, gradient_checkpointing=True, **arguments)
        return trainer.train().training_loss, trainer.evaluate(data)["eval_loss"]

    assert losses(torch_compile_backend="eager") == pytest.approx(losses())
