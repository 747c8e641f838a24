"""Makes small runs, and gets at their journals' lines."""

import json
import subprocess
import sys
from pathlib import Path

import xxhash

import orchestra
from tests.support.toys import make_trainer, on

SEGMENT = Path("run/journal/000001.jsonl")


def trained(*published, **arguments):
    """Train for three steps, with the events *published* at the end of the second."""

    def publish(state, control, bus, **_):
        for event in published if state.global_step == 2 else ():
            bus.publish(event)

    arguments = {"max_steps": 3, "callbacks": [on("on_step_end", publish)], **arguments}
    make_trainer(**arguments).train()
    return orchestra.Run("run")


def lines():
    return SEGMENT.read_bytes().splitlines(keepends=True)


def records():
    """Parse the lines as a strict JSON reader would."""

    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line.decode(), parse_constant=refuse) for line in lines()]


def sealed(record):
    """Return the line for *record*, with a right checksum."""
    fields = {name: value for name, value in record.items() if name != "checksum"}
    body = json.dumps(fields, separators=(",", ":")).encode()[:-1]
    return body + b',"checksum":"%s"}\n' % xxhash.xxh32_hexdigest(body).encode()


def printed_by(code):
    """Run *code* in a new process."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
