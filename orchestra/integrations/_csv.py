"""The tracker "csv"."""

from pathlib import Path

from orchestra.integrations._csv_file import CSVFile
from orchestra.integrations._file_tracker import FileTracker, replacing
from orchestra.integrations._points import Rows

CSV_NAME = "metrics.csv"
_OWNER_NAME = ".metrics.csv.run"


class CSVTracker(FileTracker):
    """Keeps `metrics.csv` in `output_dir`, with a row for each step that has logs."""

    def _files_of_other_runs(self) -> dict[Path, str | None]:
        path, owner = self._run.folder / CSV_NAME, self._owner()
        return {path: owner} if path.is_file() and owner != self._run.id else {}

    def _write(self, rows: Rows) -> CSVFile:
        folder = self._run.folder
        if self._owner() != self._run.id:
            with replacing(folder / _OWNER_NAME, f"{_OWNER_NAME}.partial") as file:
                file.write(self._run.id.encode())
        return CSVFile(folder / CSV_NAME, rows)

    def _owner(self) -> str | None:
        """Return the id of the run that the file shows, for which CSV has no place."""
        path = self._run.folder / _OWNER_NAME
        return path.read_text("ascii", "replace") if path.exists() else None
