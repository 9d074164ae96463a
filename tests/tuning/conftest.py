import pytest


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """An empty cache for each test."""
    monkeypatch.setenv("FFNCC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
