import pytest


@pytest.fixture
def kept(monkeypatch):
    """A store in memory, since a simulation keeps thousands of probes."""
    entries = {}
    monkeypatch.setattr(
        "tunnelprobe.analysis.statistics.kept.read_predictions", lambda folder, key: entries.get(key)
    )
    return entries
