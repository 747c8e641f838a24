"""`ModelCheckpoint`."""

import os

from orchestra.hapi._callback import Callback, Logs, is_local_rank_zero, overridable
from orchestra.support import printable
from orchestra.support.checks import whole


class ModelCheckpoint(Callback):
    """Saves the model as `<save_dir>/<epoch>` every *save_freq* epochs, from epoch 0.

    It saves `<save_dir>/final` when training ends. Without a *save_dir*, or on any local rank
    but 0, it does nothing.
    """

    def __init__(self, save_freq: int = 1, save_dir: str | os.PathLike[str] | None = None) -> None:
        if save_dir is not None and not isinstance(save_dir, str | os.PathLike):
            raise TypeError(f"save_dir must be a path or None, but got {save_dir!r}.")
        self.save_freq = whole("save_freq", save_freq, 1)
        self.save_dir = save_dir

    @overridable
    def on_epoch_end(self, epoch: int | None, logs: Logs | None = None) -> None:
        if epoch is not None and epoch % self.save_freq == 0:
            self._save(str(epoch))

    @overridable
    def on_train_end(self, logs: Logs | None = None) -> None:
        self._save("final")

    def _save(self, name: str) -> None:
        if self.model is None or not self.save_dir or not is_local_rank_zero():
            return
        path = f"{os.fspath(self.save_dir)}/{name}"
        print(f"save checkpoint at {printable(path)}", flush=True)
        self.model.save(path)
