"""Evaluation and prediction."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from orchestra import events
from orchestra.backends import IGNORED_LABEL, BatchResult
from orchestra.core import guarding_counters
from orchestra.rng import global_rng
from orchestra.training._batches import Batches
from orchestra.training._rank_feed import feed_of
from orchestra.training._workbench import Workbench


class EvalPrediction(NamedTuple):
    """What `compute_metrics` gets: the outputs other than the loss, and the labels."""

    predictions: Any
    label_ids: Any


class PredictionOutput(NamedTuple):
    """What `Trainer.predict` returns."""

    predictions: Any
    label_ids: Any
    metrics: dict[str, Any]


ComputeMetrics = Callable[[EvalPrediction], Mapping[str, Any]]


def evaluate(
    bench: Workbench, batches: Batches, compute_metrics: ComputeMetrics | None, prefix: str
) -> dict[str, Any]:
    with apart_from_training(bench, batches):
        metrics = _run(bench, batches, compute_metrics, prefix, predicting=False).metrics
        bench.log(metrics, "evaluation")
        step = bench.fold.state.global_step
        bench.announce(metrics, "metrics", lambda copy: events.Evaluated(step=step, metrics=copy))
    return metrics


def predict(
    bench: Workbench, batches: Batches, compute_metrics: ComputeMetrics | None, prefix: str
) -> PredictionOutput:
    with apart_from_training(bench, batches):
        output = _run(bench, batches, compute_metrics, prefix, predicting=True)
        step = bench.fold.state.global_step
        bench.announce(
            output.metrics, "metrics", lambda copy: events.Predicted(step=step, metrics=copy)
        )
    return output


def speed_metrics(prefix: str, started: float, rows: int, steps: int) -> dict[str, float]:
    seconds = max(time.perf_counter() - started, 1e-9)
    return {
        f"{prefix}_runtime": seconds,
        f"{prefix}_samples_per_second": rows / seconds,
        f"{prefix}_steps_per_second": steps / seconds,
    }


@contextmanager
def apart_from_training(bench: Workbench, batches: Batches) -> Iterator[None]:
    """Draw from a stream of this step's own, so that training never notices an evaluation."""
    seed = bench.seed_for("evaluation", bench.fold.state.global_step)
    bench.hooks.handler.eval_dataloader = batches
    bench.evaluations_under_way += 1
    try:
        with (
            bench.bus._nested(),
            guarding_counters(bench.fold),
            global_rng.separate_stream(seed),
            bench.backend.evaluating(seed),
        ):
            yield
    finally:
        bench.evaluations_under_way -= 1


def _run(
    bench: Workbench,
    batches: Batches,
    compute_metrics: ComputeMetrics | None,
    prefix: str,
    *,
    predicting: bool,
) -> PredictionOutput:
    started = time.perf_counter()
    keeps_outputs = predicting or compute_metrics is not None
    own = _own_results(bench, batches, predicting=predicting, keeps_outputs=keeps_outputs)
    # The batches were dealt out in turn, so this is the order of one process.
    dealt = [
        each
        for turn in zip_longest(*bench.process_group.from_each(lambda: own))
        for each in turn
        if each
    ]
    results, sizes = [result for result, _ in dealt], [size for _, size in dealt]
    if not results:
        raise ValueError("The dataset to evaluate is empty: it gave no batch. Check its source.")
    outputs = _concatenated([result.outputs for result in results]) or (None,)
    gathered = EvalPrediction(
        outputs[0] if len(outputs) == 1 else outputs,
        _concatenated([result.labels for result in results]),
    )
    metrics: dict[str, Any] = {}
    losses = [(r.loss, size) for r, size in zip(results, sizes, strict=True) if r.loss is not None]
    if losses:
        total = sum(loss * size for loss, size in losses)
        metrics[f"{prefix}_loss"] = total / sum(size for _, size in losses)
    if compute_metrics is not None and not (predicting and gathered.label_ids is None):
        metrics.update(_prefixed(compute_metrics(gathered), prefix))
    metrics.update(speed_metrics(prefix, started, sum(sizes), len(sizes)))
    return PredictionOutput(*gathered, bench.process_group.from_leader(lambda: metrics))


def _own_results(
    bench: Workbench, batches: Batches, *, predicting: bool, keeps_outputs: bool
) -> list[tuple[BatchResult, int]]:
    """Return what the model made of each of this rank's batches, and their sizes."""
    backend, feed, index = bench.backend, feed_of(batches), 0
    results: list[tuple[BatchResult, int]] = []
    pending = []
    with closing(feed.epoch()) as epoch:
        for batch, size in epoch:
            if batch is not None:
                wants_loss = not predicting or backend.labels_of(batch) is not None
                fetch = backend.evaluate_later(batch, loss=wants_loss, outputs=keeps_outputs)
                pending += [(fetch, size)] if size else []
            if len(pending) >= (bench.args.eval_accumulation_steps or 1):
                results += [(fetch(), size) for fetch, size in pending]
                pending.clear()
            bench.end_evaluated_batches(index, feed.last_round)
            index += feed.last_round
    return results + [(fetch(), size) for fetch, size in pending]


def _prefixed(metrics: object, prefix: str) -> dict[str, Any]:
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"compute_metrics must return a dict of metrics, but returned {metrics!r:.80}."
        )
    start = f"{prefix}_"
    return {k if str(k).startswith(start) else f"{start}{k}": v for k, v in metrics.items()}


def _concatenated(parts: list[Any]) -> Any:
    """Join each batch's arrays. Where their second axes differ, pad with -100."""
    if any(part is None for part in parts):
        return None
    if isinstance(parts[0], dict):
        return {name: _concatenated([part[name] for part in parts]) for name in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(_concatenated(list(each)) for each in zip(*parts, strict=True))
    arrays = [np.atleast_1d(part) for part in parts]
    if len({array.shape[1:2] for array in arrays}) > 1:
        width = max(array.shape[1] for array in arrays)
        arrays = [_padded(array, width) for array in arrays]
    return np.concatenate(arrays)


def _padded(array: Any, width: int) -> Any:
    shape = (len(array), width, *array.shape[2:])
    padded = np.full(shape, IGNORED_LABEL, np.promote_types(array.dtype, np.int8))
    padded[:, : array.shape[1]] = array
    return padded
