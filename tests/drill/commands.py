import sys
import textwrap
from pathlib import Path

from tests.cli.commands import cli, strict

SCRIPT = Path(__file__).with_name("train.py")


def python(source):
    Path("script.py").write_text(textwrap.dedent(source))
    return sys.executable, "script.py"


def drill(*command, code=0, kills=1, options=()):
    done = cli("drill", "--json", "--kills", kills, *options, "--", *command, code=code)
    return strict(done.stdout)
