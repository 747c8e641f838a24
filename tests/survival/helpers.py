"""What the tests of interruptions share."""

import signal
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import load_file

from orchestra import Run


@contextmanager
def handler_for(number, handler=lambda *_: None):
    """Install a user's own handler, so that no stray signal can end the tests' process."""
    before = signal.signal(number, handler)
    try:
        yield handler
    finally:
        signal.signal(number, before)


def assert_same_run(trainer, expected):
    assert list(Run(trainer.args.output_dir).events()) == list(
        Run(expected.args.output_dir).events()
    )
    np.testing.assert_equal(weights_of(trainer), weights_of(expected))


def weights_of(trainer):
    model = trainer.model
    return getattr(model, "params", None) or {k: v.numpy() for k, v in model.state_dict().items()}


def saved_weights(checkpoint):
    return load_file(f"{checkpoint}/model.safetensors")
