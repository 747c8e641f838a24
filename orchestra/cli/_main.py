"""The command line."""

import io
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import click

from orchestra._version import __version__
from orchestra.errors import OrchestraError
from orchestra.support import checks, printable, urls

# Each is the function of that name in the module `orchestra.cli._<name>`.
_COMMANDS = (
    *("show", "events", "rows", "replay", "diff", "fork", "verify", "export", "report"),
    *("revisit", "steer", "run", "drill", "plugins", "demo"),
)


class HandOver(BaseException):
    """Ends the command, and runs a user's *program* with its errors and signals left to Python."""

    def __init__(self, program: Callable[[], None]) -> None:
        self.program = program


class _Commands(click.Group):
    """Imports a command only when it is used, and turns what it raises into one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            command: click.Command = pkgutil.resolve_name(f"orchestra.cli._{cmd_name}:{cmd_name}")
            return command
        if not ctx.resilient_parsing and (hint := checks.suggestion(cmd_name, _COMMANDS)):
            ctx.fail(f"No such command {cmd_name!r}.{hint}")
        return None

    def main(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().main(*arguments, **keywords)
        except HandOver as handed:
            program = handed.program
        return program()

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            try:
                with urls.in_errors():
                    return super().invoke(ctx)
            finally:
                sys.stdout.flush()  # at exit, a closed pipe could no longer be kept quiet
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (OrchestraError, OSError, ValueError, ImportError) as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="orchestra")
def main() -> None:
    """Model training that resumes bit for bit after a kill.

    RUN is the output_dir of a trainer or a LiveRun: a folder, or a URL such as s3://bucket/run.
    It may be live, crashed or finished.

    \b
    Examples:
      orchestra show runs/digits
    """
