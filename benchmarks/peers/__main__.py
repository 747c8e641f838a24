"""Measures Orchestra beside its peers, in turns and in fresh processes, and prints Markdown."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.peers import machine, tables, workloads
from benchmarks.peers.definitions import SCALE_VARIABLE
from benchmarks.peers.rounds import run_rounds
from benchmarks.peers.verdicts import judge


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    choices = ", ".join(workloads.NAMES)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"{choices}; by default all")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="by default 5")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure there")
    parser.add_argument(
        "--scale", type=float, default=1, help="of goodput and distilgpt2, such as 0.1 for a try"
    )
    parser.add_argument("--only", metavar="REGEX", default="", help="the contenders that match it")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in workloads.NAMES]:
        parser.error(f"there is no workload {unknown[0]!r}; choose from {choices}")
    if arguments.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {arguments.rounds}")
    if not arguments.scale > 0:
        parser.error(f"--scale must be above 0, not {arguments.scale:g}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent} for --json")
    return arguments


def main(arguments, shared):
    os.environ[SCALE_VARIABLE] = str(arguments.scale)
    results = {}
    report = {"machine": machine.describe(), "rounds": arguments.rounds, "workloads": results}
    print(tables.heading(report), flush=True)
    for name in arguments.names or workloads.NAMES:
        workload = workloads.load(name)
        contenders = run_rounds(name, arguments.rounds, shared, arguments.only)
        results[name] = {
            "description": workload.description,
            "unit": workload.unit,
            "work": workload.work,
            "contenders": contenders,
            "targets": [
                judge(target, contenders)
                for target in workload.targets
                if {target.subject, *target.rivals} <= contenders.keys()
            ],
        }
        print(tables.figures(name, results[name]), flush=True)
        if arguments.json:  # after each workload, so that an interrupted run leaves its figures
            arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    if any(each["targets"] for each in results.values()):
        print(tables.targets(results))
    # A missed target is a result, whereas a contender without a figure leaves the run incomplete.
    return any(each["problem"] for one in results.values() for each in one["contenders"].values())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="orchestra-peers-") as folder:
        sys.exit(main(parse_arguments(), Path(folder)))
