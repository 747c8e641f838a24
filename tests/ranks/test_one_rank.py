"""A launcher with a single rank."""

import pytest

from tests.gpu.launching import command, launch, outcome, verdicts


@pytest.mark.long
def test_a_model_that_the_script_has_sharded_resumes():
    job = {"ranks": 1, "joins": True, "shards": True}
    launch(command("unbroken", **job))
    launch(command("broken", **job), kill_at=12)
    launch(command("broken", **job))
    assert (outcome("broken"), verdicts("broken")) == (outcome("unbroken"), ["matched"])
