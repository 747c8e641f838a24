"""The two callbacks that show a run in the terminal."""

from typing import Any

from orchestra.callbacks._base import TrainerCallback, overridable
from orchestra.callbacks._hooks import ignores_keywords
from orchestra.codec import to_plain
from orchestra.core import TrainerControl, TrainerState, TrainingArguments
from orchestra.errors import UnstorableError


class ProgressCallback(TrainerCallback):
    """Shows a bar for training and one for each evaluation, and writes the logs above them."""

    _shows_history = True
    training_bar: Any = None
    prediction_bar: Any = None

    @overridable
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close_bars()
        if state.is_world_process_zero:
            self.training_bar = _tqdm()(
                total=state.max_steps if state.max_steps > 0 else None,
                initial=state.global_step,
                unit="step",
                dynamic_ncols=True,
            )

    @overridable
    @ignores_keywords
    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self.training_bar is not None:
            # A loop of one's own learns its length as it goes.
            self.training_bar.total = state.max_steps if state.max_steps > 0 else None
            self.training_bar.update()

    @overridable
    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not state.is_world_process_zero:
            return
        if self.prediction_bar is None:
            # The delay keeps short evaluations from flickering.
            total = _length(kwargs.get("eval_dataloader"))
            self.prediction_bar = _tqdm()(total=total, unit="batch", leave=False, delay=0.5)
        self.prediction_bar.update()

    @overridable
    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close_prediction_bar()

    on_predict = on_evaluate

    @overridable
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close_prediction_bar()
        if state.is_world_process_zero:
            _tqdm().write(_shown(kwargs.get("logs")))

    @overridable
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close_bars()

    def _close_bars(self) -> None:
        self._close_prediction_bar()
        if self.training_bar is not None:
            self.training_bar.close()
            self.training_bar = None

    def _close_prediction_bar(self) -> None:
        if self.prediction_bar is not None:
            self.prediction_bar.close()
            self.prediction_bar = None


class PrinterCallback(TrainerCallback):
    """Prints each log as a dict on one line."""

    @overridable
    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if state.is_local_process_zero and state.is_world_process_zero:
            print(_shown(kwargs.get("logs")), flush=True)


def _shown(logs: dict[str, Any] | None) -> str:
    # A dict's repr escapes whatever a terminal would obey.
    kept = {key: value for key, value in (logs or {}).items() if key != "total_flos"}
    return repr({key: _shown_value(value) for key, value in kept.items()})


def _shown_value(value: Any) -> Any:
    try:
        to_plain(value, "logs")
    except UnstorableError:  # an earlier hook has added it, and it is about to be refused
        return f"<{type(value).__name__}>"
    return f"{value:.4g}" if isinstance(value, float) else value


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None


def _tqdm() -> Any:
    from tqdm.auto import tqdm  # here, because it takes a third as long to import as NumPy

    return tqdm
