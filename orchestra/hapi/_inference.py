"""One pass of evaluation or prediction, with the hooks of Paddle's callbacks."""

from collections.abc import Generator
from contextlib import closing
from typing import Any

from orchestra import events
from orchestra.codec import to_plain
from orchestra.errors import UnstorableError
from orchestra.hapi._callback import CallbackList
from orchestra.hapi._networks import Network
from orchestra.hapi._scoring import Scorer, copied
from orchestra.training._batches import Batches, Feed
from orchestra.training._evaluation import apart_from_training
from orchestra.training._workbench import Workbench


def evaluate(
    bench: Workbench, network: Network, scorer: Scorer, batches: Batches, callbacks: CallbackList
) -> dict[str, Any]:
    """Return the logs of the last batch. The bus gets the mean loss, as from a Trainer."""
    logs: dict[str, Any] = {}
    total_loss = total_rows = 0.0
    with apart_from_training(bench, batches), closing(_numbered(bench, batches)) as numbered:
        scorer.reset()
        callbacks.on_begin("eval", {"steps": batches._plan.size(), "metrics": list(scorer.names)})
        for step, batch, rows in numbered:
            callbacks.on_batch_begin("eval", step, {})
            done = network.infer(batch, loss=True, outputs=bool(scorer.metrics))
            logs = scorer.logs(done, rows, step)
            total_loss, total_rows = total_loss + sum(done.losses) * rows, total_rows + rows
            callbacks.on_batch_end("eval", step, copied(logs))
        callbacks.on_end("eval", copied(logs))
        means = {"loss": total_loss / total_rows} if network.has_loss else {}
        metrics = {f"eval_{k}": v for k, v in {**plain_metrics(scorer, logs), **means}.items()}
        bench.log(metrics, "evaluation")
        step = bench.fold.state.global_step
        bench.announce(metrics, "metrics", lambda copy: events.Evaluated(step=step, metrics=copy))
    return logs


def predict(
    bench: Workbench, network: Network, batches: Batches, callbacks: CallbackList
) -> list[list[Any]]:
    """Return, for each output of the network, its array for each batch."""
    logs: dict[str, Any] = {}
    results = []
    with apart_from_training(bench, batches), closing(_numbered(bench, batches)) as numbered:
        callbacks.on_begin("test", {"steps": batches._plan.size()})
        for step, batch, rows in numbered:
            callbacks.on_batch_begin("test", step, {})
            outputs = network.infer(batch, loss=False, outputs=True).outputs
            results.append(list(map(network.to_numpy, outputs)))
            logs = {"batch_size": rows, "step": step}
            callbacks.on_batch_end("test", step, copied(logs))
        callbacks.on_end("test", logs)
    return list(map(list, zip(*results, strict=True)))


def plain_metrics(scorer: Scorer, logs: dict[str, Any]) -> dict[str, Any]:
    """Return the metrics' values in *logs*, as far as a journal can hold them."""
    plain = {}
    for name in scorer.names:
        try:
            if name in logs and name != "loss":
                plain[name] = to_plain(logs[name], name)
        except UnstorableError:
            continue
    return plain


def _numbered(bench: Workbench, batches: Batches) -> Generator[tuple[int, Any, int], None, None]:
    step = -1
    for step, (batch, rows) in enumerate(Feed(batches).epoch()):
        yield step, batch, rows
        bench.end_evaluated_batches(step)
    if step < 0:
        raise ValueError("The data is empty: it gave no batch. Check its source.")
