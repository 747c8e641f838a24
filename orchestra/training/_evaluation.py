"""Evaluation and prediction."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, nullcontext, suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from orchestra import events
from orchestra.backends import BatchResult
from orchestra.callbacks import HookAdapter
from orchestra.core import guarding_counters
from orchestra.distributed import ProcessGroup
from orchestra.errors import UnstorableError
from orchestra.lifecycle import LiveRun, speed_metrics
from orchestra.rng import global_rng
from orchestra.training._batches import Batches, Feed
from orchestra.training._evaluated_data import EvaluatedData
from orchestra.training._evaluated_weights import EvaluatedWeights
from orchestra.training._gathering import gathered
from orchestra.training._invariant_step import seed_for
from orchestra.training._rank_feed import feed_of


class EvalPrediction(NamedTuple):
    """What `compute_metrics` gets, for all rows of an evaluation.

    Attributes:
        predictions: The model's outputs other than the loss: an array, or a tuple of several.
        label_ids: The labels in the same form, or None if the data has none.
    """

    predictions: Any
    label_ids: Any


class PredictionOutput(NamedTuple):
    """What `Trainer.predict` returns.

    Attributes:
        predictions: The model's outputs other than the loss: an array, or a tuple of several.
        label_ids: The labels in the same form, or None if the data has none.
        metrics: The loss and the metrics if there are labels, and the timings.
    """

    predictions: Any
    label_ids: Any
    metrics: dict[str, Any]


ComputeMetrics = Callable[[EvalPrediction], Mapping[str, Any]]


class _Scored(NamedTuple):
    result: BatchResult
    rows: int
    labels: int | None
    """How many count, if the loss is a mean over those."""


class _Left(BaseException):
    def __init__(self, signal: int) -> None:
        self.signal = signal


class Evaluator:
    """Runs a model apart from its training: in a run, or between runs."""

    def __init__(self, hooks: HookAdapter, ranks: ProcessGroup) -> None:
        self.hooks, self.ranks = hooks, ranks
        self.is_overridden = False
        """Whether evaluations run inside an override, which may have swapped the weights."""
        self.data = EvaluatedData(ranks)
        self.weights: EvaluatedWeights | None = None
        self._depth = 0
        self._leaves: LiveRun | None = None
        """The run whose signals end the evaluation under way."""
        self._can_leave = False

    def evaluate(
        self, batches: Batches, compute_metrics: ComputeMetrics | None, prefix: str
    ) -> dict[str, Any]:
        with self.apart_from_training(batches):
            metrics = _run(self, batches, compute_metrics, prefix, predicting=False).metrics
            with self.weights.warning_of_edits() if self.weights is not None else nullcontext():
                self.hooks.log_evaluation(metrics)
        return metrics

    def predict(
        self, batches: Batches, compute_metrics: ComputeMetrics | None, prefix: str
    ) -> PredictionOutput:
        with self.apart_from_training(batches):
            output = _run(self, batches, compute_metrics, prefix, predicting=True)
            self.hooks.announce(events.Predicted, "metrics", output.metrics)
        return output

    @contextmanager
    def apart_from_training(self, batches: Batches) -> Iterator[None]:
        """Draw from a stream of this step's own, so that training never notices an evaluation."""
        hooks = self.hooks
        ranks = ProcessGroup() if hooks.args.rank_invariant else self.ranks
        seed = ranks.own_seed(hooks.args.seed, "evaluation", hooks.fold.state.global_step)
        hooks.handler.eval_dataloader = batches
        self._depth += 1
        try:
            with (
                hooks.bus._nested(),
                guarding_counters(hooks.fold),
                global_rng.separate_stream(seed),
                self.weights.in_place() if self.weights else nullcontext(),
                batches._backend.evaluating(seed),
            ):
                yield
        finally:
            self._depth -= 1

    def leavably(
        self, evaluate: Callable[[], dict[str, Any]], run: LiveRun, *, saves: bool
    ) -> dict[str, Any]:
        """Evaluate, unless a signal or the time limit comes. Then save the state from before."""
        draft = None
        if saves and not self.is_overridden:
            with suppress(UnstorableError):  # a run that never saves may have such state
                draft = run._draft("evaluation")
        kept_logs = len(run.state.log_history) if draft else 0

        def after_log_edit(event: events.LogHistoryWritten) -> None:
            self._can_leave &= event.start >= kept_logs  # the draft has no copy of them

        edits = run.bus.subscribe(events.LogHistoryWritten, after_log_edit)
        self._leaves, self._can_leave = run, draft is not None or not saves
        try:
            return evaluate()
        except _Left as left:
            if saves:
                run._leave(left.signal, draft)
            run._stop(left.signal, "there is nothing new to save")
        finally:
            self._leaves = None
            edits.remove()

    def reseed(self, place: int | str) -> None:
        """Under `rank_invariant`, each batch has draws of its own, and so have the metrics."""
        if (args := self.hooks.args).rank_invariant:
            global_rng.reseed(
                seed_for(args, "evaluation", self.hooks.fold.state.global_step, place)
            )

    def note_data(self, prefix: str, feed: Feed) -> None:
        if self._depth == 1:  # or it is a hook's own evaluation
            self.data.note(prefix, feed)

    def end_batches(self, first: int, count: int = 1) -> None:
        for index in range(first, first + count):
            self.hooks.bus.publish(events.PredictionStepped(index=index))
        # A hook that evaluates on its own account may have swapped the weights for that.
        if self._leaves and self._depth == 1:
            due = self._leaves._due()
            number, is_late, must_finish = self.ranks.maxima(
                [due.signal, due.is_late, not self._can_leave]
            )
            if (number or is_late) and not must_finish:
                raise _Left(number)


def _run(
    evaluator: Evaluator,
    batches: Batches,
    compute_metrics: ComputeMetrics | None,
    prefix: str,
    *,
    predicting: bool,
) -> PredictionOutput:
    started = time.perf_counter()
    keeps_outputs = predicting or compute_metrics is not None
    feed = evaluator.data.as_begun(feed_of(batches))
    own = _own_results(evaluator, feed, predicting=predicting, keeps_outputs=keeps_outputs)
    evaluator.reseed("metrics")
    if not predicting:
        evaluator.note_data(prefix, feed)
    # The batches were dealt out in turn, so this is the order of one process.
    dealt = [
        each
        for turn in zip_longest(*evaluator.ranks.from_each(lambda: own))
        for each in turn
        if each
    ]
    if not dealt:
        raise ValueError("The dataset to evaluate is empty: it gave no batch. Check its source.")
    sizes, labels = [each.rows for each in dealt], [each.result.labels for each in dealt]
    outputs = gathered([each.result.outputs for each in dealt], sizes, "outputs") or (None,)
    prediction = EvalPrediction(
        outputs[0] if len(outputs) == 1 else outputs,
        None if any(each is None for each in labels) else gathered(labels, sizes, "labels"),
    )
    metrics: dict[str, Any] = {}
    if scored := [each for each in dealt if each.result.loss is not None]:
        metrics[f"{prefix}_loss"] = _mean_loss(scored, by_labels=evaluator.data.weighs_by_labels)
    if compute_metrics is not None and not (predicting and prediction.label_ids is None):
        metrics.update(_prefixed(compute_metrics(prediction), prefix))
    metrics.update(speed_metrics(prefix, started, sum(sizes), len(sizes)))
    return PredictionOutput(*prediction, evaluator.ranks.from_leader(lambda: metrics))


def _mean_loss(batches: list[_Scored], *, by_labels: bool) -> float:
    """Weight the batches as those of a step are. One without a label that counts may have NaN."""
    by_labels &= all(each.labels is not None for each in batches)
    terms: list[Any] = [(b.labels if by_labels else b.rows, b.result.loss) for b in batches]
    total = sum(weight for weight, _ in terms)
    return sum(loss * weight for weight, loss in terms if weight) / total if total else math.nan


def _own_results(
    evaluator: Evaluator, feed: Feed, *, predicting: bool, keeps_outputs: bool
) -> list[_Scored]:
    """Return what the model made of each of this rank's batches."""
    backend, index = feed.batches._backend, 0
    results: list[_Scored] = []
    pending: list[Any] = []
    with closing(feed.epoch()) as epoch:
        for batch, size in epoch:
            if batch is not None:
                evaluator.reseed(index + evaluator.ranks.rank)
                wants_loss = not predicting or backend.labels_of(batch) is not None
                fetch = backend.evaluate_later(batch, loss=wants_loss, outputs=keeps_outputs)
                pending += [(fetch, size, backend.label_count(batch))] if size else []
            if len(pending) >= (evaluator.hooks.args.eval_accumulation_steps or 1):
                results += [_Scored(fetch(), *counts) for fetch, *counts in pending]
                pending.clear()
            evaluator.end_batches(index, feed.last_round)
            index += feed.last_round
    return results + [_Scored(fetch(), *counts) for fetch, *counts in pending]


def _prefixed(metrics: object, prefix: str) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"compute_metrics must return a dict of metrics, but returned {metrics!r:.80}."
        )
    start = f"{prefix}_"
    return {k if str(k).startswith(start) else f"{start}{k}": v for k, v in metrics.items()}
