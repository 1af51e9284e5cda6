import pytest


@pytest.fixture(autouse=True)
def _limit_variance_draws(monkeypatch):
    """Tests of the variance give `variance_draws`. The others do not read it."""
    monkeypatch.setattr("harness.audit.api.MAX_DRAWS", 8)
