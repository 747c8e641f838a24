"""Keeps a drill out of the user's W&B and MLflow, whether Orchestra logs there or the script."""

import os
from pathlib import Path
from typing import Any

from orchestra.drill._inside.wrapping import changing, wrap

_TRACKER_WORK = ("_open", "_add", "_end")


def install(scratch: Path) -> None:
    store = f"sqlite:///{scratch}/mlflow.db"
    os.environ.update(WANDB_MODE="disabled", MLFLOW_TRACKING_URI=store)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # they name what only the real store has
        os.environ.pop(name, None)
    wrap(
        {
            "orchestra.integrations._wandb": {f"WandbTracker.{n}": _idle for n in _TRACKER_WORK},
            "orchestra.integrations._mlflow": {f"MLflowTracker.{n}": _idle for n in _TRACKER_WORK},
            # What a script sets in code wins over the environment.
            "wandb": {"init": _disabled},
            "mlflow": {
                "set_tracking_uri": changing(0, "uri", lambda _: store),
                "MlflowClient.__init__": lambda init: _connecting(init, store),
            },
        }
    )


def _idle(_: object) -> Any:
    return lambda *args: None


def _disabled(init: Any) -> Any:
    return lambda *args, **keywords: init(*args, **{**keywords, "mode": "disabled"})


def _connecting(init: Any, store: str) -> Any:
    def connect(
        client: Any, tracking_uri: Any = None, registry_uri: Any = None, **rest: Any
    ) -> Any:
        return init(client, store, store, **rest)

    return connect
