"""The command line."""

from pathlib import Path

import click

from orchestra._version import __version__
from orchestra.cli._demo import run_demo
from orchestra.cli._plugins import plugins
from orchestra.core._logging import printable
from orchestra.errors import OrchestraError


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="orchestra")
def main() -> None:
    """Model training that resumes bit for bit after a kill."""


main.add_command(plugins)


@main.command()
@click.option(
    "--output-dir",
    type=click.Path(file_okay=False, path_type=Path),
    default="orchestra-demo",
    show_default=True,
    help="Where the two run folders go.",
)
def demo(output_dir: Path) -> None:
    """Train on handwritten digits twice, kill the second run, and compare the results.

    \b
    Example:
      orchestra demo --output-dir /tmp/demo
    """
    try:
        run_demo(output_dir)
    except OrchestraError as error:
        raise click.ClickException(printable(str(error))) from error
