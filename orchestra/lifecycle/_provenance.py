"""What an attempt records so that readers can tell where its results came from."""

import functools
import os
import platform
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from orchestra import events
from orchestra._version import __version__
from orchestra.codec import to_plain
from orchestra.codec.arrays import as_whole, fingerprint
from orchestra.core import TrainingArguments, batches_a_step
from orchestra.dataset.internal import SourceOrder
from orchestra.distributed import ProcessGroup
from orchestra.errors import UnstorableError
from orchestra.events.internal import timing_keys
from orchestra.journal import file_names
from orchestra.lifecycle._start import Start
from orchestra.support import logger

_LIBRARIES = ("numpy", "torch", "jax", "transformers", "peft", "accelerate")
_GIT_SECONDS = 5


def arguments_of(args: TrainingArguments, ranks: ProcessGroup) -> dict[str, Any]:
    """Leave out the path, so that the folder can move, and a subclass's live objects."""
    recorded = {}
    for name, value in args.to_dict().items():
        with suppress(UnstorableError):
            recorded[name] = to_plain(value, name)
    del recorded["output_dir"]
    if recorded.get("rank_invariant"):  # a step is the same whichever way its size was given
        rows = batches_a_step(args) * args.per_device_train_batch_size
        recorded["global_train_batch_size"] = rows
    return {**recorded, "world_size": ranks.size}


def initial_weights(weights: dict[str, Any], arguments: dict[str, Any]) -> str:
    return fingerprint(as_whole(weights) if arguments.get("rank_invariant") else weights)


def attempt_started(
    start: Start, attempt: int, step: int, arguments: dict[str, Any], weights: str | None
) -> events.AttemptStarted:
    if start.initial_weights not in (None, weights):
        logger.warning(
            "The initial weights differ from those of the run's last attempt, so this one "
            "will not repeat it. Call orchestra.set_seed() before building the model."
        )
    origin = start.checkpoint.path if start.checkpoint else start.of_transformers
    return events.AttemptStarted(
        attempt=attempt,
        step=step,
        resumed_from=origin.name if origin else None,
        initial_weights=weights,
        arguments=arguments,
        environment=environment(),
    )


def environment() -> dict[str, Any]:
    """Return the versions and settings on which an exact resume depends."""
    loaded = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {name: str(module.__version__) for name, module in loaded.items() if module}
    python = {"python": platform.python_version(), "machine": platform.machine()}
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    commit = _commit(Path(script).resolve().parent if script else Path.cwd())
    timings = {"timing_keys": sorted(timing_keys)} if timing_keys else {}
    settings = _torch_settings(torch) if (torch := loaded["torch"]) else {}
    return {
        "orchestra": __version__,
        **versions,
        **python,
        **settings,
        **timings,
        "git_commit": commit,
    }


def _torch_settings(torch: Any) -> dict[str, Any]:
    uses_cuda = torch.cuda.is_initialized()
    cuda = (
        {
            "cuda": torch.version.cuda,
            "gpu": torch.cuda.get_device_name(),
            "cudnn": torch.backends.cudnn.version(),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "cudnn_deterministic": torch.backends.cudnn.deterministic,
        }
        if uses_cuda
        else {}
    )
    return {
        "torch_threads": torch.get_num_threads(),
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "float32_matmul_precision": _matmul_precision(torch),
        "device": "cuda" if uses_cuda else "cpu",
        **cuda,
    }


def _matmul_precision(torch: Any) -> str:
    try:
        return str(torch.get_float32_matmul_precision())
    except RuntimeError:  # the script has set it for each backend, in the newer way
        return str(torch.backends.cuda.matmul.fp32_precision)


def sources_described(
    sources: list[SourceOrder], unit: str, run_folder: Path
) -> events.SourcesDescribed:
    """*unit* is what the sources count: "row", or "batch" if they give ready batches."""
    described = []
    for order in sources:
        naming: dict[str, Any] = {"unit": unit, "names": None, "rows_are_files": False}
        if files := order.files:
            names = file_names.store(run_folder, files.listed())
            naming = {"unit": files.unit or unit, "names": names, "rows_are_files": not files.unit}
        described.append({**order.describe(), **naming})
    return events.SourcesDescribed(sources=described)


@functools.cache
def _commit(folder: Path) -> str | None:
    """Return its hash, with `-dirty` after it if tracked files differ from it."""
    try:
        described = subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"],
            cwd=folder,
            env={**os.environ, "GIT_OPTIONAL_LOCKS": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return described.stdout.decode(errors="replace").strip()
