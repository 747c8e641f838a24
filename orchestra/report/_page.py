"""Puts the runs, the chart library and the page's own files into one HTML file."""

import base64
import hashlib
import json
import os
import secrets
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from string import Template

from orchestra._version import __version__
from orchestra.disk import durable
from orchestra.journal import interpreting
from orchestra.report._content import content_of
from orchestra.support import require

# For all runs together. At up to 20 bytes each, they and the library stay well under 10 MB.
_POINTS = 160_000
_SCRIPTS = ("elements.js", "charts.js", "sections.js")


def write_report(folders: Sequence[str], output: Path) -> None:
    """The file appears whole or not at all."""
    target = _checked(output)
    library = _library()
    with interpreting(" or ".join(folders)):
        runs = [content_of(folder, _POINTS // len(folders)) for folder in folders]
    script = "\n".join(map(_asset, _SCRIPTS))
    data = json.dumps({"version": __version__, "runs": runs}, separators=(",", ":"))
    page = Template(_asset("page.html")).substitute(
        hashes=" ".join(map(_hash_source, (library, script))),
        style=_asset("page.css"),
        data=data.replace("<", "\\u003c"),  # so that no text of a run can end the element
        library=library,
        script=script,
    )
    aside = target.with_name(f".report-{secrets.token_hex(8)}.partial")
    try:
        aside.write_bytes(page.encode())
        durable.sync(aside)
        os.replace(aside, target)
    except OSError as error:
        raise OSError(f"Cannot write {output}: {error.strerror or error}.") from error
    finally:
        aside.unlink(missing_ok=True)


def _checked(output: Path) -> Path:
    if output.exists() and not output.is_file():
        raise ValueError(f"Cannot write {output}: it is not a file. Give a name like report.html.")
    target = Path(os.path.realpath(output))
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {output}: there is no folder {output.parent}.")
    return target


def _library() -> str:
    plotly = require("plotly", extra="report", needed_by="orchestra report")
    return (files(plotly) / "package_data" / "plotly.min.js").read_text("utf-8")


def _asset(name: str) -> str:
    return (files("orchestra.report") / "assets" / name).read_text("utf-8")


def _hash_source(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
