"""The time of one import statement in a new interpreter. `import orchestra` defers most of the
package, so a second row shows what a training script pays.
"""

import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec

from benchmarks.peers.definitions import Target, Workload

SCRIPT = """
import sys, time
fresh = {package!r} not in sys.modules
started = time.perf_counter()
{statement}
print(time.perf_counter() - started, fresh and {package!r} in sys.modules)
"""


def import_time(statement, folder):
    package = statement.split()[1].partition(".")[0]
    if not find_spec(package):
        raise ModuleNotFoundError(name=package)
    command = [sys.executable, "-c", SCRIPT.format(package=package, statement=statement)]
    times, deadline = [], time.perf_counter() + 1
    while time.perf_counter() < deadline:
        seconds, loaded = subprocess.check_output(command, text=True).split()[-2:]
        times.append(float(seconds))
    return statistics.median(times) * 1e3, {"loaded by the statement": loaded == "True"}


def contenders(*statements):
    return {statement: partial(import_time, statement) for statement in statements}


WORKLOAD = Workload(
    description=__doc__,
    unit="ms",
    work={"loaded by the statement": True},
    limit=contenders("import numpy"),
    orchestra=contenders("import orchestra", "from orchestra import Trainer, dataset"),
    peers=contenders("import spdl.pipeline", "import grain", "from transformers import Trainer"),
    targets=[Target("import orchestra", ["import numpy"], at_most=3)],
)
