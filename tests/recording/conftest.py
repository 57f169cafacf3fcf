import pytest


@pytest.fixture
def quick_writes(monkeypatch):
    """For tests that wait for a write, and do not concern its timing."""
    monkeypatch.setattr("safe_external_env.recording.writer.WRITE_EVERY", 0.001)


@pytest.fixture
def small_files(monkeypatch):
    """A file has one batch, of at most about 40 steps, however well they compress."""
    monkeypatch.setattr("safe_external_env.recording.writer._LARGEST_BATCH", 4000)
    monkeypatch.setattr("safe_external_env.recording.output_file.MOST_CHUNKS", 1)
