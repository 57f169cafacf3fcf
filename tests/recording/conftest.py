import pytest


@pytest.fixture
def quick_writes(monkeypatch):
    """For tests that wait for a write, and do not concern its timing."""
    monkeypatch.setattr("safe_external_env.recording.writer.WRITE_EVERY", 0.001)


@pytest.fixture
def small_files(monkeypatch):
    """A file ends after about 40 steps."""
    monkeypatch.setattr("safe_external_env.recording.quota.LARGEST_FILE", 3000)
