"""`Job`: the live parts of one call of `train()`, which a checkpoint saves and a resume loads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from orchestra.callbacks import RunStyleAdapter, callback_states
from orchestra.checkpoint import _contents, _shards, _writing
from orchestra.codec import is_tensor, to_plain
from orchestra.codec.arrays import is_unmaterialized
from orchestra.core import (
    RunArguments,
    RunCallback,
    batches_a_step,
    is_at_limit,
    stop_was_requested,
)
from orchestra.errors import PipelineError, RankError, ResumeError, UnstorableError
from orchestra.rng import global_rng
from orchestra.training._batches import Batches
from orchestra.training._loop import Loop
from orchestra.training._optimization import Optimization
from orchestra.training._planning import data_difference, data_identity
from orchestra.training._rank_feed import feed_of
from orchestra.training._waits import warn_of_hopeless_waits
from orchestra.training._workbench import Workbench

_NAMES_SHOWN = 5


class Job:
    def __init__(
        self,
        bench: Workbench,
        batches: Batches,
        optimizers: tuple[Any, Any],
        callback_arguments: callback_states.Arguments,
        *,
        plan: dict[str, Any],
        resuming: bool,
        eval_data: Iterable[Any] = (),
    ) -> None:
        args, handler = bench.args, bench.hooks.handler
        self.bench = bench
        self.plan = plan
        self.arguments = {
            **_recorded_arguments(args.to_dict()),
            "world_size": bench.process_group.size,
        }
        self.callback_arguments = callback_arguments
        self.optimization = Optimization(
            bench.backend, args, optimizers, self.plan["max_steps"], resuming=resuming
        )
        self.feed = feed_of(batches, bench.bus, eval_data)
        self.data_identity = data_identity(args, self.feed)
        self.loop = Loop(
            bus=bench.bus,
            fold=bench.fold,
            backend=bench.backend,
            optimization=self.optimization,
            feed=self.feed,
            accumulation=batches_a_step(args),
            max_grad_norm=args.max_grad_norm,
        )
        handler.optimizer = self.optimization.optimizer
        handler.lr_scheduler = self.optimization.scheduler
        handler.train_dataloader = batches
        handler._step_value = self.loop.step_value
        self.run_style: RunStyleAdapter | None = None

    @contextmanager
    def running(
        self,
        arguments: RunArguments,
        element: Callable[[list[Any]], Any],
        outputs: Callable[[float], Any],
    ) -> Iterator[None]:
        """Serve the `RunCallback`s during the block, and stop the pipeline on every exit.

        *element* turns a step's batches into what they see of those; see `RunStyleAdapter`.
        """
        bench = self.bench
        callbacks: list[Any] = bench.hooks.handler.callbacks
        accumulation = batches_a_step(bench.args)
        with ExitStack() as stack:
            stack.push(self._stop_pipeline)
            warn_of_hopeless_waits(self.feed.executor.plan, accumulation, callbacks)
            if listeners := [each for each in callbacks if isinstance(each, RunCallback)]:
                self.run_style = RunStyleAdapter(
                    listeners,
                    arguments,
                    element=lambda: element([batch for batch, _ in self.loop.batches]),
                    outputs=outputs,
                )
                stack.enter_context(self.run_style.listening(bench.bus, bench.fold, bench.hooks))
            yield

    @property
    def place(self) -> _shards.Place:
        ranks = self.bench.backend._ranks
        return ranks.place if ranks else _shards.whole

    def check_ranks_match(self) -> None:
        process_group, own = self.bench.process_group, (self.data_identity, self.plan)
        identity, plan = process_group.from_leader(lambda: own)

        def check() -> None:
            difference = data_difference(identity, self.data_identity)
            if difference or plan != self.plan:
                found = (
                    difference.replace("it was saved with", "rank 0 has")
                    if difference
                    else f"rank 0 plans {plan}, and this one {self.plan}"
                )
                raise RankError(
                    f"Rank {process_group.rank} would train on other steps than rank 0: {found}. "
                    "Give every "
                    "rank the same arguments and the same, whole dataset: Orchestra deals it out."
                )

        process_group.from_each(check)

    def export_callbacks(self) -> callback_states.Exported:
        return callback_states.export(self.bench.exportables(), self.bench.hooks.control)

    def stop_is_requested(self) -> bool:
        """Tell whether a callback has asked to stop. Reaching `max_steps` is no such request."""
        control = self.bench.hooks.control
        is_early = control.should_training_stop and not is_at_limit(self.bench.fold.state)
        return bool(is_early or stop_was_requested(control))

    def parts(self) -> dict[str, Any]:
        """Return the state that is neither weights nor plain data, by file name."""
        optimizer = {**self.optimization.state(), "model": self.bench.backend.snapshot()}
        run_context = {"run_context": self.run_style.state()} if self.run_style else {}
        return {"optimizer": optimizer, "random": global_rng.capture(), **run_context}

    def check_storable(self) -> None:
        """Find out before the first step, not hours later, that a save would fail."""
        self.export_callbacks()
        args = self.bench.args
        if args.save_strategy != "no" or args.save_every_seconds or args.time_limit_seconds:
            weights = self.bench.backend.weights()
            extra = {name: value for name, value in weights.items() if not is_tensor(value)}
            for name, state in {**self.parts(), "model": extra}.items():
                _writing.pack_part(name, state)

    def load_weights(self, checkpoint: Path) -> set[str]:
        """Return the weights that have been trained, but were frozen until that checkpoint."""
        backend = self.bench.backend
        saved = _contents.read_weights(checkpoint, self.place)
        if difference := _weights_difference(saved, backend.weights_like(saved)):
            raise ResumeError(
                f"Cannot load {checkpoint} into this model: {difference}. Build the model as it "
                "was, or start a new run by leaving out resume_from_checkpoint."
            )
        backend.load_weights(saved)
        return backend.weights().keys() - saved.keys()

    def _stop_pipeline(self, error_type: type[BaseException] | None, *_: object) -> None:
        # An error of a ds_end hook is not to hide the one under way.
        with suppress(PipelineError) if error_type else nullcontext():
            self.feed.executor.stop()


def _recorded_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Leave out the path, so that the folder can move, and a subclass's live objects."""
    recorded = {}
    for name, value in arguments.items():
        try:
            recorded[name] = to_plain(value, name)
        except UnstorableError:
            continue
    del recorded["output_dir"]
    return recorded


def _weights_difference(saved: dict[str, Any], current: dict[str, Any]) -> str | None:
    for names, verdict in [
        (current.keys() - saved.keys(), "it lacks"),
        (saved.keys() - current.keys(), "the model lacks"),
    ]:
        if names:
            more = " and more" * (len(names) > _NAMES_SHOWN)
            return f"{verdict} {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}"
    for name, value in saved.items():
        if is_unmaterialized(current[name]):
            continue
        old, new = (tuple(getattr(each, "shape", ())) for each in (value, current[name]))
        if old != new:
            return f"{name} was saved with shape {old}, and now has shape {new}"
    return None
