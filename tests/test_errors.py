import pickle
import queue

import pytest

import safe_external_env as library


@pytest.mark.parametrize("name", [name for name in library.__all__ if name.endswith("Error")])
def test_errors_share_a_base_and_survive_pickling(name):
    error = pickle.loads(pickle.dumps(getattr(library, name)("text")))
    assert (type(error).__name__, str(error)) == (name, "text")
    assert isinstance(error, library.SafeExternalEnvError)


@pytest.mark.parametrize(
    ("name", "caught_as"),
    [
        ("ActionTimeoutError", queue.Empty),
        ("ActionTimeoutError", TimeoutError),
        ("DeviceClaimedError", RuntimeError),
        ("DriverStoppedError", RuntimeError),
        ("EnvClosedError", RuntimeError),
        ("EpisodeClosedError", ValueError),
        ("InvalidPolicyError", ValueError),
        ("InvalidStepError", ValueError),
        ("LinkError", ConnectionError),
        ("TooManyEpisodesError", AssertionError),
        ("UnsupportedError", RuntimeError),
    ],
)
def test_an_error_can_be_caught_as_a_standard_one(name, caught_as):
    """Code that was written for upstream, or for an earlier release, catches these."""
    assert issubclass(getattr(library, name), caught_as)
