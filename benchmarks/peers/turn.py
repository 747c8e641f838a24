"""The process in which one contender takes one turn."""

import json
import sys
from pathlib import Path

from benchmarks.peers import workloads

OUTCOME = "outcome.json"


def take_turn(workload_name, contender, folder):
    workload = workloads.load(workload_name)
    _, run = workload.contenders()[contender]
    try:
        figure, work, *details = run(folder)
    except ModuleNotFoundError as error:
        return {"problem": f"not installed: {error.name}"}
    if work != workload.work:
        return {"problem": f"did other work: {work}, not {workload.work}"}
    return {"figure": figure, "details": dict(*details)}


if __name__ == "__main__":
    workload_name, contender, folder = sys.argv[1:]
    outcome = take_turn(workload_name, contender, Path(folder))
    Path(folder, OUTCOME).write_text(json.dumps(outcome))
