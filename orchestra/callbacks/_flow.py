"""`DefaultFlowCallback`: turns the strategies and intervals into control flags."""

from typing import Any

from orchestra.callbacks._base import TrainerCallback
from orchestra.callbacks._hooks import ignores_keywords
from orchestra.core import (
    TrainerControl,
    TrainerState,
    TrainingArguments,
    is_at_limit,
    stop_at_limit,
)


class DefaultFlowCallback(TrainerCallback):
    """Decides when to log, evaluate, save and stop. It only ever sets flags."""

    # With `*_`, type checkers let an override name keywords, and still know what these return.

    @ignores_keywords
    def on_step_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *_: Any,
        **kwargs: Any,
    ) -> TrainerControl:
        step = state.global_step
        is_last = is_at_limit(state)
        if step == 1 and args.logging_first_step:
            control.should_log = True
        if args.logging_strategy == "steps" and step % state.logging_steps == 0:
            control.should_log = True
        if (
            args.eval_strategy == "steps"
            and step % state.eval_steps == 0
            and step >= args.eval_delay
        ):
            control.should_evaluate = True
        if args.save_strategy == "steps" and (is_last or step % state.save_steps == 0):
            control.should_save = True
        if is_last:
            stop_at_limit(control)
        return control

    def on_epoch_end(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        *_: Any,
        **kwargs: Any,
    ) -> TrainerControl:
        if args.logging_strategy == "epoch":
            control.should_log = True
        if args.eval_strategy == "epoch" and state.epoch >= args.eval_delay:
            control.should_evaluate = True
        if args.save_strategy == "epoch":
            control.should_save = True
        return control


DEFAULT_CALLBACKS: list[type[TrainerCallback]] = [DefaultFlowCallback]
