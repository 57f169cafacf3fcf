import pytest


@pytest.fixture
def no_exports(monkeypatch):
    """Each process's first export takes seconds."""
    monkeypatch.setattr("safe_external_env.rllib.training.saver.export_policy", lambda *_, **__: None)
