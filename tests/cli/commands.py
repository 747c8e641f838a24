"""Ways to run the command, and to bring a run into the states that it must cope with."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from click.testing import CliRunner

from orchestra.cli import main
from tests.cli import jobs

COMMAND = [sys.executable, "-m", "orchestra"]


def cli(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def strict(text):
    return json.loads(text, parse_constant=lambda name: 1 / 0)


def as_json(*arguments, code=0):
    return strict(cli(*arguments, "--json", code=code).stdout)


def json_lines(*arguments):
    return list(map(strict, cli(*arguments, "--json").stdout.splitlines()))


def error_of(*arguments):
    [line] = cli(*arguments, code=1).stderr.splitlines()
    return line


@contextmanager
def live(folder, *steps):
    """Yield a training process that waits at the first of *steps*, and SIGKILL it afterwards."""
    command = [sys.executable, jobs.__file__, str(folder), *map(str, steps)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"waiting\n"
            yield process
        finally:
            process.kill()


def release(process):
    process.stdin.write(b"\n")
    process.stdin.flush()


def segment(folder, number=1):
    return Path(folder, "journal", f"{number:06d}.jsonl")


def damage(path, line):
    lines = path.read_bytes().splitlines(keepends=True)
    lines[line - 1] = lines[line - 1].replace(b'"seq"', b'"Seq"')
    path.write_bytes(b"".join(lines))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
