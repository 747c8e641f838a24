"""Commands that have acted before the checkpoint, after it, and not yet."""

import orchestra
import orchestra.dataset as ds
from tests.formats.jobs.parts import arguments, numpy_model, table
from tests.support.toys import on


def steer(state, control, **keywords):
    if state.global_step == 1:
        run = orchestra.Run("run")
        run.steer("lr_scale", 0.5, step=3)
        run.steer("knob", {"offset": 1.5}, step=4)
        run.steer("skip", step=6)
        run.steer("evaluate", step=7)
        run.steer("lr_scale", 2, step=9)


def train(*callbacks):
    model, offset = numpy_model(), ds.Knob("offset", 0.0)
    rows = ds.NumpySlicesDataset(table(8))
    trainer = orchestra.Trainer(
        model,
        arguments(max_steps=11, per_device_train_batch_size=2, save_steps=4, save_total_limit=1),
        train_dataset=rows.map(
            lambda x, *, offset: x + offset, input_columns=["x"], knobs=[offset]
        ),
        eval_dataset=rows,
        callbacks=[on("on_step_end", steer), *callbacks],
    )
    trainer.train(resume_from_checkpoint="auto")
    return model.params
