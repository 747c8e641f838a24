"""Draws the arguments of a short run."""

from collections.abc import Mapping
from typing import Any

from hypothesis import strategies as st

from orchestra.core import TrainingArguments

MOST_STEPS = 14

# Hypothesis shrinks towards the first of each.
_INDEPENDENT: dict[str, tuple[Any, ...]] = {
    "per_device_train_batch_size": (1, 2, 3),
    "per_device_eval_batch_size": (8, 1, 2, 3, 4, 5),
    "gradient_accumulation_steps": (1, 2, 3),
    "dataloader_drop_last": (False, True),
    "max_grad_norm": (1.0, 0),
    "lr_scheduler_type": ("linear", "constant"),
    "logging_strategy": ("steps", "epoch", "no"),
    "logging_steps": (1, 2, 3, 0.4),
    "logging_first_step": (False, True),
    "save_total_limit": (None, 1, 2),
}
_LENGTHS: list[dict[str, Any]] = [
    *({"max_steps": steps} for steps in range(2, MOST_STEPS + 1)),
    *({"num_train_epochs": epochs} for epochs in (1, 1.5, 2) * 3),
]
_SEEDS = (42, *range(42), *range(43, 1000))


def training_arguments(**fixed: Any) -> st.SearchStrategy[dict[str, Any]]:
    """Draw valid keywords for `TrainingArguments`, as plain data, for a run of a few steps.

    Args:
        **fixed: Arguments to fix, each as a value or a strategy. The others are drawn to suit them.

    Examples:
        >>> import orchestra
        >>> from hypothesis import given, settings
        >>> from orchestra.testing.strategies import training_arguments
        >>> @settings(max_examples=5, deadline=None)
        ... @given(training_arguments(eval_strategy="steps"))
        ... def test_my_job(keywords):
        ...     assert orchestra.TrainingArguments("runs/drawn", **keywords).eval_steps > 0
        >>> test_my_job()
    """
    TrainingArguments.__new__(TrainingArguments, **fixed)  # refuses an unknown name
    return _arguments(fixed)


@st.composite
def _arguments(draw: st.DrawFn, fixed: Mapping[str, Any]) -> dict[str, Any]:
    chosen = _Choices(draw, fixed)
    if not chosen.keys() & {"max_steps", "num_train_epochs"}:
        chosen.update(draw(st.sampled_from(_LENGTHS)))
    _choose_evaluations_and_saves(chosen)
    if "warmup_ratio" not in chosen and not _follows_plateaus(chosen):
        chosen.one_of("warmup_steps", 0, 2)
    for name, values in _INDEPENDENT.items():
        chosen.one_of(name, *values)
    chosen.one_of("seed", *_SEEDS)
    TrainingArguments(**chosen)  # refuses fixed values that are wrong, or contradict each other
    return dict(chosen)


class _Choices(dict[str, Any]):
    """The arguments so far, starting with the fixed ones."""

    def __init__(self, draw: st.DrawFn, fixed: Mapping[str, Any]) -> None:
        super().__init__(
            (name, draw(value) if isinstance(value, st.SearchStrategy) else value)
            for name, value in fixed.items()
        )
        self.draw = draw

    def one_of(self, name: str, *values: Any) -> Any:
        """Return the argument, drawing it from *values* unless it is settled."""
        if name not in self:
            self[name] = self.draw(st.sampled_from(values))
        return self[name]


def _choose_evaluations_and_saves(chosen: _Choices) -> None:
    loads_best, saves = chosen.get("load_best_model_at_end"), chosen.get("save_strategy")
    is_judged = loads_best or saves == "best" or chosen.get("metric_for_best_model")
    if loads_best and saves in ("steps", "epoch"):
        chosen.one_of("eval_strategy", saves)
    if is_judged or _follows_plateaus(chosen):
        chosen.one_of("eval_strategy", "steps", "epoch")
    if chosen.get("eval_strategy") == "no":  # fixed, so there may be no data to evaluate on
        chosen.one_of("eval_on_start", False)
    evaluates = chosen.one_of("eval_strategy", "steps", "epoch", "no") != "no"
    if is_judged or (evaluates and chosen.draw(st.booleans())):
        _choose_best_model(chosen)
    chosen.one_of("eval_steps", 1, 2, 3)
    chosen.one_of("eval_on_start", False, True)
    chosen.one_of("save_strategy", "steps", "steps", "epoch", "no")
    chosen.one_of("save_steps", 1, 2, 3, 4)


def _choose_best_model(chosen: _Choices) -> None:
    if chosen.one_of("metric_for_best_model", "loss") is None:
        return
    chosen.one_of("greater_is_better", False, True)
    following = (chosen["eval_strategy"], "best")
    if "save_steps" in chosen or chosen.get("save_strategy", "best") not in following:
        chosen.one_of("load_best_model_at_end", False)
    if chosen.one_of("load_best_model_at_end", False, True, True):
        chosen.one_of("save_strategy", *following)
        if "save_steps" in chosen:
            chosen.one_of("eval_steps", chosen["save_steps"])
        interval = chosen.one_of("eval_steps", 1, 2, 3)
        chosen.one_of("save_steps", interval, interval * 2 if interval >= 1 else interval)


def _follows_plateaus(chosen: _Choices) -> bool:
    return chosen.get("lr_scheduler_type") == "reduce_lr_on_plateau"
