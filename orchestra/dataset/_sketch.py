"""A summary of a set of texts, a few kilobytes for any number, that tells how another set differs.

Each text is XORed into one cell of each row, with a checksum. What two sets share cancels out, and
a cell that is left with one text gives it back. A row's cells get a half, a quarter and so on of
the texts, so some cell is left with one, however many differ.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator

import xxhash

_ROWS, _BITS = 8, 16
_CHECK_BYTES = 4


def sketch(texts: Iterable[str]) -> list[str]:
    return [b64encode(_bytes(cell)).decode() for cell in _cells(texts)]


def differing(saved: list[str], texts: Iterable[str]) -> list[str] | None:
    """Return some texts that only one of the sets has, and all if they are few; or None."""
    cells = _cells(texts)
    for index, cell in enumerate(saved):
        cells[index] ^= int.from_bytes(b64decode(cell), "little")
    if not any(cells):
        return None
    found: list[str] = []
    while (text := next((t for t in _alone(cells) if t not in found), None)) is not None:
        found.append(text)
        cells = [a ^ b for a, b in zip(cells, _cells([text]), strict=True)]
    return sorted(found)


def _cells(texts: Iterable[str]) -> list[int]:
    cells, mask = [0] * (_ROWS * (_BITS + 1)), 2**_BITS - 1
    starts = range(0, len(cells), _BITS + 1)
    for text in texts:
        data = text.encode(errors="surrogatepass")
        value = int.from_bytes(xxhash.xxh32_digest(data) + data, "little")
        bits = xxhash.xxh3_128_intdigest(data)
        for start in starts:
            cells[start + (bits & mask).bit_length()] ^= value
            bits >>= _BITS
    return cells


def _alone(cells: list[int]) -> Iterator[str]:
    for cell in map(_bytes, cells):
        if xxhash.xxh32_digest(cell[_CHECK_BYTES:]) == cell[:_CHECK_BYTES]:
            yield cell[_CHECK_BYTES:].decode(errors="surrogatepass")


def _bytes(cell: int) -> bytes:
    return cell.to_bytes((cell.bit_length() + 7) // 8, "little")
