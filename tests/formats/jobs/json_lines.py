"""Shuffled JSON Lines files: in UTF-8, with escapes, in UTF-16 and in Windows-1252."""

import json

import orchestra.dataset as ds
from tests.formats.jobs.texts import train_on, written


def lines(texts, encoding):
    rows = ({"text": text, "größe": len(text)} for text in texts)
    dumped = (json.dumps(row, ensure_ascii=encoding == "ascii") for row in rows)
    return "\n".join(dumped).encode(encoding)


def files():
    return {
        "a.jsonl": lines(["Zürich", "東京", "Αθήνα", "a\u2028b", "cafe\u0301", "Москва"], "utf-8"),
        "b.jsonl": lines(["Łódź", "🎻 solo", "zwei\r\nZeilen ü", "İzmir"], "ascii"),
        "c.jsonl": lines(["Århus", "서울", "Győr"], "utf-16-le"),
        "d.jsonl": lines(["5 €", "“Œuvre”", "Málaga", "Tromsø", "Nîmes"], "cp1252"),
    }


def train(*callbacks):
    return train_on(ds.JSONLinesDataset(written(files), shuffle=True), callbacks)
