"""Lets the contenders of a workload take turns, each turn in a fresh process."""

import contextlib
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import turn, workloads

ROOT = Path(__file__).parents[2]
TURN_TIMEOUT_SECONDS = 600
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # or an import would be timed with its compilation
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TOKENIZERS_PARALLELISM": "false",
}


def run_rounds(workload_name, rounds, shared, only=""):
    """Return each contender's role, figures and median, or the problem that it had."""
    workload = workloads.load(workload_name)
    results = {
        name: {"role": role, "figures": [], "details": {}, "median": None, "problem": None}
        for name, (role, _) in workload.contenders().items()
        if re.search(only, name)
    }
    workload.prepare(shared)
    for number in range(rounds):
        # Every other round runs backwards, so that a drift in speed favours nobody.
        for name in reversed(results) if number % 2 else results:
            if not results[name]["problem"]:
                _add_turn(results[name], workload_name, name, shared)
    for result in results.values():
        if not result["problem"]:
            result["median"] = statistics.median(result["figures"])
    return results


def _add_turn(result, workload_name, contender, shared):
    started = time.perf_counter()
    with tempfile.TemporaryDirectory(dir=shared) as folder:
        outcome = _outcome_of_process(workload_name, contender, Path(folder))
    result["problem"] = outcome.get("problem")
    if not result["problem"]:
        result["figures"].append(outcome["figure"])
        for name, value in outcome["details"].items():
            result["details"].setdefault(name, []).append(value)
    seconds, shown = time.perf_counter() - started, result["problem"] or f"{outcome['figure']:,.2f}"
    print(f"{workload_name}, {contender}: {shown} ({seconds:.0f} s)", file=sys.stderr)


def _outcome_of_process(workload_name, contender, folder):
    log = folder / "output.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", turn.__name__, workload_name, contender, folder],
            cwd=ROOT,
            env=os.environ | ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = process.wait(TURN_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return {"problem": f"failed: no result after {TURN_TIMEOUT_SECONDS} s"}
    finally:
        # A worker that outlived its contender would slow the next one down.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if (folder / turn.OUTCOME).exists():
        return json.loads((folder / turn.OUTCOME).read_text())
    lines = log.read_text(errors="replace").strip().splitlines() or ["no output"]
    print(*lines[-20:], sep="\n", file=sys.stderr)
    return {"problem": f"failed with status {status}: {lines[-1][:200]}"}
