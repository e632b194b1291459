import os
import tempfile
from pathlib import Path

import pytest

from canonrep.store import ledger


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "spool"


@pytest.fixture
def eager_compaction(monkeypatch):
    monkeypatch.setattr(ledger, "COMPACT_AFTER", 6)


@pytest.fixture
def quick_path(tmp_path):
    """A folder in memory, where there is one, for tests that make spools by the hundred."""
    if not os.access("/dev/shm", os.W_OK):
        yield tmp_path
        return
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        yield Path(path)
