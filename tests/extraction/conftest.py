import pytest
from small_extractions import SHARD_ROWS, make_images

from tunnelprobe.extraction import resuming


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(resuming, "CHUNK_ROWS", SHARD_ROWS)


@pytest.fixture
def images(tmp_path, small_shards):
    """27 training and 9 test images, which fill four shards and two."""
    return make_images(tmp_path / "images")


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "net.zarr"
