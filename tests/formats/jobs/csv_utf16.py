"""Shuffled CSV files in UTF-16: both byte orders, each with a byte-order mark and without."""

import orchestra.dataset as ds
from tests.formats.jobs.texts import csv, train_on, written


def files():
    excel = {"delimiter": "\t", "newline": "\r\n", "mark": "\ufeff"}
    return {
        "a.csv": csv(["Zürich", "東京", "Αθήνα", "🎻 solo", "Москва"], "utf-16-le", **excel),
        "b.csv": csv(["Łódź", "İzmir", "5 €", "上海"], "utf-16-be", mark="\ufeff"),
        "c.csv": csv(["Málaga", "서울", "Tromsø", "Nîmes", "Plzeň", "Győr"], "utf-16-le"),
        "d.csv": csv(["Århus", "Київ", "cafe\u0301"], "utf-16-be", delimiter=";"),
    }


def train(*callbacks):
    return train_on(ds.CSVDataset(written(files), shuffle=True), callbacks)
