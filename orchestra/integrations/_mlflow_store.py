"""MLflow's local store: an SQLite database in the run folder."""

import secrets
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestra.disk import durable

STORE_NAME = "mlflow.db"


def local_client(folder: Path) -> Any:
    """Return an `MlflowClient` of the store in *folder*, which is created if need be."""
    path = folder / STORE_NAME
    if not path.exists():
        _create(path)
    # Here an unusable path fails at once. MLflow would retry for over a minute.
    path.open("r+b").close()
    return _connect(path)


def _create(path: Path) -> None:
    """Build the tables aside, since MLflow cannot open a store that was killed halfway."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for leftover in path.parent.glob(f".{path.name}.partial-*"):
        leftover.unlink()
    # A new name each time, since MLflow remembers which stores it has built.
    scratch = path.with_name(f".{path.name}.partial-{secrets.token_hex(4)}")
    scratch.touch()
    _connect(scratch)
    durable.rename(scratch, path)


def _connect(path: Path) -> Any:
    from mlflow import MlflowClient
    from sqlalchemy import URL

    with warnings.catch_warnings():
        # MLflow's use of SQLAlchemy gives some, which would be fatal under `-W error`.
        warnings.simplefilter("ignore", DeprecationWarning)
        client = MlflowClient(URL.create("sqlite", database=str(path)).render_as_string())
    # MLflow keeps connections for the life of the process, even to a file that has been deleted.
    with suppress(AttributeError):
        client._tracking_client.store.engine.dispose()
    return client
