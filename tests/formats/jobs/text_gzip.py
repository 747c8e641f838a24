"""Shuffled, gzipped text with more rows than the shuffle's buffer, in files of several blocks."""

import gzip

import orchestra.dataset as ds
from tests.formats.jobs.texts import train_on, written

LINES, KEPT = 4200, 5
"""Of each file. The other lines are padding that is dropped after the shuffle, and packs well."""


def packed(words, encoding, newline="\n"):
    lines = ["." * 150] * LINES
    lines[LINES // KEPT - 1 :: LINES // KEPT] = words
    return gzip.compress(newline.join(lines).encode(encoding), mtime=0)


def files():
    return {
        "a.txt.gz": packed(["Zürich", "東京", "Αθήνα", "🎻 solo", "cafe\u0301"], "utf-8"),
        "b.txt.gz": packed(["5 €", "“Œuvre”", "Málaga", "Plzeò", "Nîmes"], "cp1252", "\r\n"),
        "c.txt.gz": packed(["Łódź", "İzmir", "上海", "Київ", "Győr"], "utf-16-be"),
        "d.txt.gz": packed(["Århus", "서울", "a\u2028b", "c\x85d", " naïve "], "utf-8-sig"),
    }


def train(*callbacks):
    rows = ds.TextFileDataset(written(files), shuffle=True)
    return train_on(rows.filter(lambda text: str(text)[0] != "."), callbacks, ["text"])
