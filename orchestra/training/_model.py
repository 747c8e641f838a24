"""`TrainedModel`: the model, its optimiser and their schedule, as one part of a run."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from orchestra.backends import (
    Backend,
    PlateauSchedule,
    RateSchedule,
    optimizer_settings,
    uncompiled_name,
)
from orchestra.callbacks import HookAdapter
from orchestra.checkpoint import TRAINED, Checkpoint, Contents, pack_state, whole
from orchestra.codec import Number, is_sharded, is_tensor
from orchestra.codec.arrays import is_unmaterialized
from orchestra.codec.packing import Unpacker
from orchestra.core import PLATEAU, Curve, TrainingArguments, settings_for
from orchestra.errors import ResumeError
from orchestra.lifecycle import Draft, Part, Resume
from orchestra.state import (
    digests,
    first_settings,
    load_optimizer,
    offload_again,
    offloaded_state,
    overwritten,
    warn_of_edited_settings,
)
from orchestra.support import logger
from orchestra.training import _exporting
from orchestra.training._evaluated_weights import EvaluatedWeights, copied

_NAMES_SHOWN = 5
_OF_SCHEDULES = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
_SETTING_OF_ARGUMENT = {
    "adam_beta1": "betas",
    "adam_beta2": "betas",
    "adam_epsilon": "eps",
    "weight_decay": "weight_decay",
}
_OF_OPTIMIZERS = ("optim", "learning_rate", *_SETTING_OF_ARGUMENT)


class TrainedModel(Part):
    _why_ignored = "the Trainer was given an optimiser or a scheduler of its own"

    def __init__(
        self,
        backend: Backend,
        hooks: HookAdapter,
        given: tuple[Any, Any],
        max_steps: int,
        *,
        resuming: bool,
        processor: Callable[[], Any] = lambda: None,
        eval_weights: Any = None,
    ) -> None:
        """*given* are the user's optimiser and scheduler. A checkpoint gets `processor()`."""
        optimizer, scheduler = given
        args = self._args = hooks.args
        self.backend, self._hooks, self._processor = backend, hooks, processor
        self._place = backend._ranks.place if backend._ranks else whole
        self.gradient_norm: Number | None = 0.0
        """The latest step's, before clipping; or None while measuring it is put off."""
        self._optimizer_waits = False
        self._mismatches: list[str] = []
        self._is_default = optimizer is None
        self.optimizer = (
            backend.default_optimizer(args) if optimizer is None else backend.adopt(optimizer)
        )
        if not self._is_default:
            first_settings(self.optimizer)  # before a schedule writes to them
        self._ignored = [
            *_OF_OPTIMIZERS * (not self._is_default),
            *_OF_SCHEDULES * (scheduler is not None),
        ]
        backend.begin_training(self.optimizer, args.seed, resuming=resuming)
        self.evaluated = EvaluatedWeights(
            backend,
            hooks.handler.model,
            eval_weights,
            self.optimizer,
            lambda: hooks.fold.state.global_step > 0,
        )
        if self.evaluated.optimizer is not None:
            self.optimizer.train()
        self._has_own_schedule, self._is_extended = scheduler is not None, False
        self.scheduler = (
            _schedule(self.optimizer, args, max_steps) if scheduler is None else scheduler
        )
        self._follows_metric = isinstance(self.scheduler, PlateauSchedule) or any(
            cls.__name__ == "ReduceLROnPlateau" for cls in type(self.scheduler).__mro__
        )

    def rate(self) -> float:
        return self.backend.rate(self.optimizer)

    def after_step(self) -> None:
        if not (self._follows_metric or (self._is_extended and _has_ended(self.scheduler))):
            self.scheduler.step()

    def end_schedule_at(self, max_steps: int, *, is_extended: bool) -> None:
        """*is_extended* says that the run is longer than the user's own scheduler can know."""
        if (is_extended or self._is_extended) and not (
            self._has_own_schedule or self._follows_metric
        ):
            self.scheduler._follow(_curve(self._args, max_steps))
        self._is_extended = is_extended

    def after_dropped_step(self) -> None:
        """The schedule follows `global_step`, which counts this step too."""
        with without_order_warning():
            self.after_step()

    def after_evaluation(self, watched_value: float | None) -> None:
        if self._follows_metric and watched_value is not None:
            self.scheduler.step(watched_value)

    def measured_norm(self) -> float:
        """Measure the latest step's gradients if that was put off, and free their memory."""
        if self.gradient_norm is None:
            self.gradient_norm = self.backend.gradient_norm()
            self.backend.clear_gradients()
        return float(self.gradient_norm or 0.0)

    def weights(self) -> dict[str, Any]:
        return self.backend.weights()

    def digested(self) -> dict[str, Any]:
        return self.backend._trained_weights()

    def parameters(self) -> list[Any]:
        model, torch = self._hooks.handler.model, sys.modules.get("torch")
        return list(model.parameters()) if torch and isinstance(model, torch.nn.Module) else []

    def save(self, draft: Draft) -> None:
        draft.record |= {"kinds": self._kinds(), "gradient_norm": self.measured_norm()}
        if self.backend._ranks and self.backend._ranks.is_invariant:
            draft.format = 2
        if not self._is_default:
            draft.record["first_settings"] = first_settings(self.optimizer)
        if self.evaluated.optimizer is not None:
            draft.record["switches_modes"] = True
        draft.common |= Contents.of("optimizer", state := self._state())
        draft.of_rank["model"] = state["model"]
        put_buffers_back = self.backend.hold_buffers() if draft.is_held else lambda: None

        def add_weights() -> None:
            put_buffers_back()
            self.backend._find_changed_weights()
            if self._add_exported_weights(draft):
                draft.common |= Contents.of_weights(self.weights(), TRAINED)
                draft.record["trained_weights_are_apart"], draft.format = True, 2

        draft.later(add_weights)

    def _add_exported_weights(self, draft: Draft) -> bool:
        """Add `model.safetensors`. Tell whether a resume needs other weights than those."""
        with self.evaluated.in_place() as replaced:
            weights = self.weights()
            weights |= {name: copied(weights[name]) for name in replaced}
        draft.common |= Contents.of_weights(weights)
        return bool(replaced)

    def _file_of_best(self, checkpoint: Checkpoint) -> str:
        return "model"

    def check_storable(self) -> None:
        if self.evaluated.source and not self.evaluated.source_is_function:
            self.evaluated.from_source()
        pack_state("optimizer", self._state())
        pack_state("model", {name: v for name, v in self.weights().items() if not is_tensor(v)})

    def write_extras(self, folder: Path) -> None:
        # Rank 0 is here alone, and adds nothing of a sharded model.
        swaps = self.evaluated and not any(map(is_sharded, self.parameters()))
        with self.evaluated.in_place() if swaps else nullcontext():
            _exporting.write_extras(self.backend, self._processor(), folder)

    def load(self, resume: Resume, *, after_hooks: bool = False) -> None:
        for role, kind in self._kinds().items():
            if kind != (saved := resume.record["kinds"][role]):
                raise ResumeError(
                    f"Cannot resume from {resume.checkpoint.path}: its {role} was a {saved}, and "
                    f"this one is a {kind}. Use the same kind, or load only the weights from its "
                    "model.safetensors and start a new run."
                )
        if ignored := [name for name in self._ignored if resume.changes.pop(name, None)]:
            resume.ignored += ignored
            logger.warning(
                f"The change of {', '.join(ignored)} has no effect, since {self._why_ignored}."
            )
        if not self._is_default:
            warn_of_edited_settings(self.optimizer, resume.record.get("first_settings", []))
        if not resume.record.get("switches_modes"):  # its scores are those of the trained weights
            self.evaluated.optimizer = None
        self._mismatches = []
        is_apart = resume.record.get("trained_weights_are_apart")
        names = self._load_weights(resume.checkpoint, TRAINED if is_apart else "model")
        if resume.is_rollback:  # a new process would have built the frozen weights anew
            self.backend._find_changed_weights()
            self._mismatches += [
                f"the weight {name} was thawed or changed later, and stays so"
                for name in sorted(self.weights().keys() - names)
            ]
        self._load_optimizer(resume, after_hooks=after_hooks)
        self.backend.clear_gradients()
        self.gradient_norm = resume.record["gradient_norm"]

    def reload(self, resume: Resume) -> None:
        if resume.is_exact and self._hooks.has_begin_listeners():
            self.load(resume, after_hooks=True)
        elif self._optimizer_waits:
            self._load_optimizer(resume, after_hooks=True)
        resume.mismatches += self._mismatches

    def load_best(self, checkpoint: Checkpoint) -> None:
        self.evaluated.source = None  # the model itself gets the weights that scored best
        self.backend._find_changed_weights()
        if kept := sorted(
            self.weights().keys() - self._load_weights(checkpoint, self._file_of_best(checkpoint))
        ):
            logger.warning(
                f"{checkpoint.path.name} lacks {kept[0]} and any other weight that was thawed "
                "after it, so those keep their last values. Use from_pretrained for the best model."
            )

    def _kinds(self) -> dict[str, str]:
        return {
            "optimizer": type(self.optimizer).__name__,
            "scheduler": type(self.scheduler).__name__,
        }

    def _state(self) -> dict[str, Any]:
        optimizer, scheduler = self.optimizer.state_dict(), self.scheduler.state_dict()
        state = {"optimizer": optimizer, "scheduler": scheduler, "model": self.backend.snapshot()}
        return state | offloaded_state(self.optimizer)

    def _load_weights(self, checkpoint: Checkpoint, file: str) -> set[str]:
        """Read each straight into the model's own. Return their names."""
        extra = checkpoint.read(f"{file}_extra") if checkpoint.has(f"{file}_extra") else {}
        with checkpoint.arrays(file, self._place) as saved:
            shapes = saved.shapes | {name: getattr(v, "shape", ()) for name, v in extra.items()}
            current = self.backend.weights_like(shapes)
            if difference := _weights_difference(shapes, current, self._buffer_names()):
                raise ResumeError(
                    f"Cannot load {checkpoint.path} into this model: {difference}. Build the model "
                    "as it was, or start a new run by leaving out resume_from_checkpoint."
                )
            weights, expected = dict(extra), {}
            for name in saved:
                expected[name] = digests.traits(weights.setdefault(name, saved[name]))
                weights[name] = overwritten(current[name], weights[name])
        self.backend.load_weights(weights)
        loaded = self.backend.weights_like(shapes)
        for name, traits in expected.items():
            if is_tensor(loaded[name]) or isinstance(loaded[name], np.ndarray):
                stored = {key: v for key, v in traits.items() if key in ("dtype", "values")}
                if found := digests.difference(stored, digests.traits(loaded[name])):
                    self._mismatches.append(f"the weight {name} {found}")
        return set(map(uncompiled_name, shapes))

    def _buffer_names(self) -> set[str]:
        """A module may resize those as it loads them, as torch's observers do."""
        buffers: Any = getattr(self._hooks.handler.model, "named_buffers", list)()
        return {uncompiled_name(name) for name, _ in buffers}

    def _load_optimizer(self, resume: Resume, *, after_hooks: bool) -> None:
        checkpoint, backend, optimizer = resume.checkpoint, self.backend, self.optimizer
        saved: dict[str, Any] = {}

        def read() -> Any:
            saved.update(checkpoint.read("optimizer", self._place))
            backend.restore(resume.of_rank()["model"] if resume.own_file else saved["model"])
            count = len(saved["optimizer"].get("param_groups", ()))
            if resume.is_rollback and count:
                del optimizer.param_groups[count:]
            # A group that a begin hook added is about to be added again, which torch would refuse.
            self._optimizer_waits = len(optimizer.param_groups) < count and not after_hooks
            if self._optimizer_waits:
                return None
            backend._regroup(saved["model"], may_shorten=after_hooks or resume.is_rollback)
            backend.add_missing_groups(saved["model"])
            return saved["optimizer"]

        try:
            load_optimizer(
                optimizer,
                read,
                partial(backend._restore_optimizer, optimizer),
                keeps_dtypes=not self._mismatches,
            )
            if self._optimizer_waits:
                return
            offload_again(optimizer, saved.get("offloaded", []))
            self._compare(checkpoint, "optimizer", optimizer)
            self._load_schedule(saved["scheduler"], set(resume.changes))
        except ResumeError:
            raise
        except ValueError as error:
            raise ResumeError(
                f"Cannot load the optimiser state of {checkpoint.path}: {error}. "
                "Build the optimiser with the parameter groups that it had when the run began."
            ) from error
        if not isinstance(self.scheduler, RateSchedule):  # that one follows the arguments
            self._compare(checkpoint, "scheduler", self.scheduler)

    def _compare(self, checkpoint: Checkpoint, role: str, loaded: Any) -> None:
        packed = checkpoint.packed("optimizer")[role]
        with checkpoint.arrays("optimizer", self._place) as arrays:
            self._mismatches += digests.differences(
                packed, Unpacker(arrays).unpack, loaded.state_dict(), role
            )

    def _load_schedule(self, schedule: dict[str, Any], changed_arguments: set[str]) -> None:
        """The arguments that the user has changed take effect."""
        if self._is_default:
            self._apply_changes(changed_arguments)
            if "optim" in changed_arguments:
                logger.warning("The optimiser goes on as it was saved, fused or not.")
            if "learning_rate" in changed_arguments and isinstance(self.scheduler, RateSchedule):
                rates = [self._args.learning_rate] * len(schedule["base_lrs"])
                schedule = {**schedule, "base_lrs": rates}
            elif "learning_rate" in changed_arguments:
                for group in self.optimizer.param_groups:
                    group["lr"] = self._args.learning_rate
        self.scheduler.load_state_dict(schedule)

    def _apply_changes(self, changed_arguments: set[str]) -> None:
        settings = optimizer_settings(self._args)
        groups = self.optimizer.param_groups
        for argument in changed_arguments & _SETTING_OF_ARGUMENT.keys():
            name = _SETTING_OF_ARGUMENT[argument]
            for group in groups[:1] if name == "weight_decay" else groups:
                group.update({name: settings[name]} if name in settings else {})


class ComputedWeights(Part):
    """Tells if an `eval_weights` function reads something that a resume has not restored."""

    def __init__(self, model: TrainedModel, *, leads: bool) -> None:
        self._model, self._leads = model, leads

    def save(self, draft: Draft) -> None:
        if self._is_checked():
            draft.later(lambda: draft.record.update(computed_weights=self._digest()))

    def load(self, resume: Resume) -> None:
        """What the function reads may be built by a begin hook."""

    def reload(self, resume: Resume) -> None:
        saved = resume.record.get("computed_weights") if resume.is_exact else None
        if saved is not None and self._is_checked() and self._digest() != saved and self._leads:
            resume.mismatches.append(
                "the weights that the eval_weights function gives (put what it reads into parts)"
            )

    def _is_checked(self) -> bool:
        model = self._model
        return model.evaluated.source_is_function and not any(map(is_sharded, model.parameters()))

    def _digest(self) -> int:
        with self._model.evaluated.in_place():
            return digests.of_weights(self._model.digested())


@contextmanager
def without_order_warning() -> Iterator[None]:
    """For a scheduler's step after an update that was dropped."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
        yield


def _schedule(optimizer: Any, args: TrainingArguments, max_steps: int) -> Any:
    if args.lr_scheduler_type == PLATEAU:
        settings = settings_for(PLATEAU, args.lr_scheduler_kwargs)
        settings["mode"] = settings["mode"] or ("max" if args.greater_is_better else "min")
        return PlateauSchedule(optimizer, **settings)
    return RateSchedule(optimizer, _curve(args, max_steps))


def _curve(args: TrainingArguments, max_steps: int) -> Curve:
    settings = settings_for(args.lr_scheduler_type, args.lr_scheduler_kwargs)
    return Curve(args.lr_scheduler_type, args.get_warmup_steps(max_steps), max_steps, settings)


def _has_ended(scheduler: Any) -> bool:
    """torch's OneCycleLR refuses a step beyond its last."""
    return bool(
        getattr(scheduler, "last_epoch", 0) + 1 >= getattr(scheduler, "total_steps", math.inf)
    )


def _weights_difference(
    saved: Mapping[str, Any], current: dict[str, Any], buffers: set[str]
) -> str | None:
    """*saved* has the shapes."""
    for names, verdict in [
        (current.keys() - saved.keys(), "it lacks"),
        (saved.keys() - current.keys(), "the model lacks"),
    ]:
        if names:
            more = " and more" * (len(names) > _NAMES_SHOWN)
            return f"{verdict} {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}"
    for name, shape in saved.items():
        if is_unmaterialized(current[name]) or uncompiled_name(name) in buffers:
            continue
        old, new = tuple(shape), tuple(getattr(current[name], "shape", ()))
        if old != new:
            return f"{name} was saved with shape {old}, and now has shape {new}"
    return None
