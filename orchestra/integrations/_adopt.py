"""`adopt`: runs a Transformers trainer on Orchestra's loop. `_transformers` has the workings."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar

from orchestra.support import logger, require, urls, when_imported

T = TypeVar("T")


def adopt(
    trainer: T,
    *,
    parts: Mapping[str, Any] | None = None,
    save_async: bool = False,
    save_every_seconds: float | Literal["auto"] | None = None,
    time_limit_seconds: float | None = None,
    on_divergence: Literal["warn", "raise"] = "warn",
) -> T:
    """Give a `transformers.Trainer`, or any subclass of it, an exact resume and a journal.

    Its methods, arguments and callbacks work as before. Its `train` now also takes
    `resume_from_checkpoint="auto"`, and `trainer.bus` has its events.

    Args:
        trainer: Such as TRL's `SFTTrainer`, a `Seq2SeqTrainer` or one of sentence-transformers.
        parts: State that the trainer does not hold, by name, as for `LiveRun`.
        save_async: Write saves in the background.
        save_every_seconds: Also write a `resume-` save after that long. It may be `"auto"`.
        time_limit_seconds: Save after that long, and exit with the status 124.
        on_divergence: Whether a resume that is not exact warns or raises.

    Returns:
        The same trainer.

    Raises:
        ValueError: For an argument that Orchestra cannot honour, such as `deepspeed`.
        ImportError: If this release of Transformers lacks a name that Orchestra relies on.

    Examples:
        >>> import transformers, orchestra
        >>> config = transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1)
        >>> trainer = transformers.Trainer(
        ...     transformers.GPT2LMHeadModel(config),
        ...     transformers.TrainingArguments("runs/gpt", max_steps=2, use_cpu=True),
        ...     train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16,
        ... )
        >>> result = orchestra.adopt(trainer).train(resume_from_checkpoint="auto")
        {...'train_loss': ...}
        >>> orchestra.Run("runs/gpt").state().global_step
        2
    """
    adoption = _adopted(trainer)
    adoption.configure(
        parts,
        save_async=save_async,
        save_every_seconds=save_every_seconds,
        time_limit_seconds=time_limit_seconds,
        on_divergence=on_divergence,
    )
    adoption.check()
    return trainer


@contextmanager
def adopt_every_trainer(settings: dict[str, Any]) -> Iterator[None]:
    """For `orchestra run`: adopt each as it is built. The *settings* win over the script's."""
    count = 0

    def install(module: Any) -> None:
        build, settle = module.Trainer.__init__, module.TrainingArguments.__post_init__

        @functools.wraps(settle)
        def localise_and_settle(args: Any) -> None:
            """A script may write to its output_dir before it builds the trainer."""
            args.output_dir = args.output_dir and urls.to_local(args.output_dir)
            settle(args)

        @functools.wraps(build)
        def build_and_adopt(trainer: Any, *arguments: Any, **keywords: Any) -> None:
            nonlocal count
            build(trainer, *arguments, **keywords)
            _adopted(trainer).command_line, count = settings, count + 1

        module.Trainer.__init__ = build_and_adopt
        module.TrainingArguments.__post_init__ = localise_and_settle

    # Not now, since a script may set environment variables before its imports.
    when_imported("transformers.trainer", install)
    yield
    if not count:
        logger.warning("The script built no transformers.Trainer, so Orchestra adopted nothing.")


def _adopted(trainer: Any) -> Any:
    for module in ("transformers", "accelerate"):
        require(module, extra="transformers", needed_by="orchestra.adopt")
    from orchestra.integrations._transformers.trainer import adoption_of

    return adoption_of(trainer)
