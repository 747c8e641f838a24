"""Shuffled CSV files that are read as Windows-1252, rightly or not, and one that is not."""

import orchestra.dataset as ds
from tests.formats.jobs.texts import csv, train_on, written

# The first five have signs that Latin-1 lacks.
WESTERN = ["5 €", "“Œuvre”", "Škoda™", "l\u2019été", "und so…", "Zürich", "São Paulo"]
# A better guess would read these two properly, but a run keeps the text with which it began.
CZECH = ["Příliš těžký kůň", "Děkuji za večeři", "České Budějovice", "Plzeň a Třebíč"]
TURKISH = ["Doğu ve güney", "İzmir çok güzel", "Yağmur yağacak", "Öğle yemeği"]


def files():
    return {
        "a.csv": csv(WESTERN, "cp1252", delimiter=";", newline="\r\n"),
        "b.csv": csv(["Málaga", "Tromsø", "Nîmes"], "cp1252"),
        "c.csv": csv(CZECH, "cp1250"),
        "d.csv": csv(TURKISH, "cp1254"),
        "e.csv": "\n".join(["text", "Omsk", "Москва", "Tula"]).encode("cp1251"),  # a bad row
    }


def train(*callbacks):
    rows = ds.CSVDataset(written(files), shuffle=True, on_error="skip", columns="text")
    return train_on(rows, callbacks, ["text"])
