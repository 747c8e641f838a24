"""Shuffled CSV files in UTF-8: plain, with a byte-order mark, and with one stray byte."""

import orchestra.dataset as ds
from tests.formats.jobs.texts import csv, train_on, written


def files():
    # Neither a combining accent, nor a ligature, nor text that was garbled earlier is tidied.
    untidy = ["cafe\u0301", "\ufb01n", "cafÃ©", '"zwei,\r\nZeilen ü"', "🎻 solo"]
    return {
        "a.csv": csv(["Zürich", "東京", "Αθήνα", "São Paulo", "Москва"], "utf-8"),
        "b.csv": csv(["Łódź", "İzmir", "5 €", "naïve"], "utf-8-sig", delimiter=";"),
        "c.csv": csv(untidy, "utf-8", newline="\r\n"),
        "d.csv": csv(["Málaga", "Orl\udce9ans", "Tromsø", "Nîmes", "Århus"], "utf-8"),
    }


def train(*callbacks):
    return train_on(ds.CSVDataset(written(files), shuffle=True, on_error="skip"), callbacks)
