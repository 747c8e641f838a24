"""Shuffled Parquet files, each of several row groups."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

import orchestra.dataset as ds
from tests.formats.jobs.texts import train_on, written


def groups(texts):
    table = pa.table({"text": texts, "größe": list(map(len, texts))})
    pq.write_table(table, file := io.BytesIO(), row_group_size=3)
    return file.getvalue()


def files():
    return {
        "a.parquet": groups(["Zürich", "東京", "Αθήνα", "São Paulo", "cafe\u0301", "Москва"]),
        "b.parquet": groups(["Łódź", "🎻 solo", "zwei\r\nZeilen ü", "İzmir"]),
        "c.parquet": groups(["Århus", "서울", "Győr", "Київ"]),
        "d.parquet": groups(["5 €", "“Œuvre”", "Málaga", "Tromsø", "Nîmes"]),
    }


def train(*callbacks):
    return train_on(ds.ParquetDataset(written(files), shuffle=True), callbacks)
