import pytest

from orchestra.dataset._files import _csv_layout, _lines, _parquet


@pytest.fixture
def small_blocks(monkeypatch):
    """Files of a few rows span several blocks."""
    monkeypatch.setattr(_lines, "CHUNK", 24)
    monkeypatch.setattr(_parquet, "BLOCK_ROWS", 2)


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(_lines, "CHUNK", 100)
    monkeypatch.setattr(_lines, "MAX_LINE", 1000)
    monkeypatch.setattr(_csv_layout, "_SAMPLE_SIZE", 100)
