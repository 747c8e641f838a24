"""The tracker "tensorboard"."""

from pathlib import Path

from orchestra.integrations._event_file import EventFile, event_files
from orchestra.integrations._file_tracker import FileTracker
from orchestra.integrations._points import Rows

EVENTS_FOLDER = "runs"


class TensorBoardTracker(FileTracker):
    """Keeps an event file in `output_dir/runs`, with numbers as scalars and the rest as text."""

    def __init__(self) -> None:
        super().__init__()
        self._require("tensorboard", extra="tensorboard")

    def _files_of_other_runs(self) -> dict[Path, str | None]:
        found = event_files(self._run.folder / EVENTS_FOLDER)
        return {each.path: each.run for each in found if each.run != self._run.id}

    def _write(self, rows: Rows) -> EventFile:
        return EventFile(self._run.folder / EVENTS_FOLDER, self._run.id, rows)
