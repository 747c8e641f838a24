import pytest

from tests.support.dataset_internals import csv_layout, lines


@pytest.fixture
def small_blocks(monkeypatch):
    """Files of a few rows span several blocks."""
    monkeypatch.setattr(lines, "CHUNK", 24)
    monkeypatch.setattr("orchestra.dataset._files._parquet.BLOCK_ROWS", 2)


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(lines, "CHUNK", 100)
    monkeypatch.setattr(lines, "MAX_LINE", 1000)
    monkeypatch.setattr(csv_layout, "_SAMPLE_SIZE", 100)
