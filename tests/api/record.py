"""Records this version's public API, at its release: `python -m tests.api.record`."""

import json
import sys
from pathlib import Path

import orchestra
from tests.api.surface import surface

RELEASES = Path(__file__).with_name("releases")


def main():
    target = RELEASES / f"{orchestra.__version__}.json"
    if target.exists():
        sys.exit(f"{target} is frozen. Raise the version, or delete the file if unreleased.")
    lines = [
        f"{json.dumps(path)}:{json.dumps(_filled(entry), separators=(',', ':'))}"
        for path, entry in sorted(surface().items())
    ]
    target.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(f"Wrote {len(lines)} names to {target}.")


def _filled(entry):
    return {key: value for key, value in entry.items() if value or key == "parameters"}


if __name__ == "__main__":
    main()
