"""Which encoding a file has, and which of its lines are not in it."""

import codecs
import re
from pathlib import Path

from orchestra.errors import PipelineError

UNDECLARED = "utf-8"
"""The codec for a file that shows no sign of another. Only such text may prove Windows-1252."""

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",  # before UTF-16's, which it begins with
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or an Excel workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook. Save it as CSV",
    b"PAR1\x15": "a Parquet file. Read it with ParquetDataset",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or compress it with gzip",
    b"\xfd7zXZ": "compressed with xz. Unpack it, or compress it with gzip",
    b"BZh91AY&SY": "compressed with bzip2. Unpack it, or compress it with gzip",
}
# The "surrogateescape" handler turns each byte that it cannot decode into one of these.
_ESCAPED = re.compile("[\udc80-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Other code pages, read as Windows-1252, give rare signs, signs inside words, or runs of accents.
_NOT_WESTERN = re.compile(
    r"[\ufffdƒ†‡‰¤¦¨¬¯ÿþ\u02c6\u02dc\xb8]|[a-z][¹³¾¿¡±£¥„\u201a][a-z]|[À-ÿ]{4}|[^\x00-\x7f]{6}"
)


def detect(path: Path, head: bytes, given: str | None) -> str:
    """Return the codec for a file that begins with *head*. A byte-order mark outranks *given*."""
    for signature, what in _NOT_TEXT.items():
        if head.startswith(signature):
            raise PipelineError(f"{path} is not text: it is {what}.")
    for mark, codec in _MARKS.items():
        if head.startswith(mark):
            return codec
    if given and given != "utf-16":
        return given
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if given or abs(even - odd) > max(1, len(head) // 32):
        return "utf-16-be" if even > odd else "utf-16-le"
    return UNDECLARED


def is_intact(text: str) -> bool:
    return text.isascii() or not _ESCAPED.search(text)


def as_windows_1252(text: str) -> str | None:
    """Return text that failed as UTF-8, decoded afresh, if it is plainly Western European."""
    if _DECODED.search(text):
        return None
    western = text.encode(errors="surrogateescape").decode("cp1252", errors="replace")
    return None if _NOT_WESTERN.search(western) else western


def problem(line: str) -> str | None:
    """Return what is wrong with a line that holds undecodable bytes."""
    found = _ESCAPED.search(line)
    if not found:
        return None
    return (
        f"the byte {ord(found[0]) - 0xDC00:#x} is not valid in the file's encoding. If the file "
        'is not UTF-8, name its encoding, such as encoding="cp1252" or encoding="shift_jis"'
    )
