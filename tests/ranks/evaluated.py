"""Scenarios in which what is evaluated needs more than a forward pass on each rank."""

import contextlib
from functools import partial

import torch

import orchestra
from tests.ranks.parts import MODES, Net, Tagger, token_rows, trainer, whole_weights
from tests.support.toys import Crash, CrashAt


def token_losses():
    return [
        trainer("unused", Tagger, per_device_eval_batch_size=size, **mode).evaluate(token_rows(7))
        for size in (1, 3)
        for mode in MODES.values()
    ]


def schedule_free_job(folder, callbacks=(), **arguments):
    import schedulefree  # the environments of other versions lack it

    orchestra.set_seed(0)
    model = Net()
    model.layers[0][0] = torch.compile(model.layers[0][0], backend="eager")
    parts = {"optimizers": (schedulefree.AdamWScheduleFree(model.parameters(), 0.05), None)}
    often = {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 2, **arguments}
    return trainer(folder, lambda: model, callbacks=callbacks, parts=parts, **often)


@torch.compiler.set_stance("force_eager")
def schedule_free():
    found = {}
    for mode, arguments in MODES.items():
        build = partial(schedule_free_job, **arguments)
        (unbroken := build(f"schedule-free {mode}")).train()
        unbroken.save_model(f"schedule-free {mode}/final")
        with contextlib.suppress(Crash):
            build(f"schedule-free broken {mode}", [CrashAt(3)]).train()
        (resumed := build(f"schedule-free broken {mode}")).train("auto")
        found[mode] = whole_weights(unbroken), whole_weights(resumed)
    return found
