import pytest


@pytest.fixture(autouse=True)
def _on_both_engines(engine):
    pass
