"""Changes a run's JSON, and then makes its checksums right again."""

import json
from pathlib import Path

import xxhash
from hypothesis import strategies as st

from tests.journal.helpers import sealed

REMOVED = ...
DEEP = "stands for lists within lists, which Hypothesis and json are spared"
ODD_VALUES = [
    *(REMOVED, None, True, "", "text", "\udcff\0", [], {}, [[]], [1, 2], {"a": 1}, 0.5, 1e308),
    *(-1, 0, 1, 7, 10**5, 2**31, 10**12, 2**61, 2**64, -(2**64), 10**400),
    *({"$float": "nan"}, {"$float": "inf"}, {"$float": []}, {"$tuple": 3}, DEEP),
    *("../outside", "/outside", "..", "checkpoint-3", "torch.float32", "O"),
]
changes = st.tuples(st.integers(0, 1 << 16), st.sampled_from(ODD_VALUES))


def places_in(value):
    """Yield the container and the key of everything in *value*."""
    keys = value if isinstance(value, dict) else range(len(value) * isinstance(value, list))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places_in(value[key])


def changed(document, change):
    number, odd = change
    places = list(places_in(document))
    container, key = places[number % len(places)]
    if odd is REMOVED:
        del container[key]
    else:
        container[key] = odd
    return document


def setting(*keys, to):
    def edit(document):
        container = document
        for key in keys[:-1]:
            container = container[key]
        container[keys[-1]] = to
        return document

    return edit


def _deepened(text):
    return text.replace(json.dumps(DEEP).encode(), b"[" * 600 + b"]" * 600)


def forge_line(path, number, edit):
    lines = path.read_bytes().splitlines(keepends=True)
    record = json.loads(lines[number])
    del record["checksum"]
    body = _deepened(sealed(edit(record))).rpartition(b',"checksum"')[0]
    lines[number] = body + b',"checksum":"%s"}\n' % xxhash.xxh32_hexdigest(body).encode()
    path.write_bytes(b"".join(lines))
    if path.suffix == ".jsonl":
        path.with_name("endings.json").unlink(missing_ok=True)


def forge_file(path: Path, edit):
    """*edit* gets the JSON of a checkpoint's file, or the header of its arrays."""
    manifest_path = path.with_name("manifest.json")
    manifest, data = json.loads(manifest_path.read_text()), path.read_bytes()
    del manifest["checksum"]
    if path == manifest_path:
        manifest = edit(manifest)
    else:
        if path.suffix == ".json":
            data = _deepened(json.dumps(edit(json.loads(data))).encode())
        else:
            end = 8 + int.from_bytes(data[:8], "little")
            header = _deepened(json.dumps(edit(json.loads(data[8:end]))).encode())
            data = len(header).to_bytes(8, "little") + header + data[end:]
        path.write_bytes(data)
        manifest["files"][path.name] = {
            "size": len(data),
            "checksum": xxhash.xxh3_64_hexdigest(data),
        }
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(manifest).encode())
    manifest_path.write_text(json.dumps({**manifest, "checksum": checksum}, indent=2) + "\n")
