"""The library's errors. Each takes only its message, so that Ray can pickle it between processes."""

import queue


class SafeExternalEnvError(Exception):
    """The base of every error that the library raises on purpose, bad arguments aside."""


class TooManyEpisodesError(SafeExternalEnvError, AssertionError):
    """No slot is free under ``max_concurrent``. Upstream reports its limit with an assertion."""


class EpisodeClosedError(SafeExternalEnvError, ValueError):
    """The episode is closed, or was never started."""


class InvalidStepError(SafeExternalEnvError, ValueError):
    """The call was refused as a whole. The episode is as it was, and can go on."""


class ActionTimeoutError(SafeExternalEnvError, queue.Empty, TimeoutError):
    """No action came within ``action_timeout``, and the episode was aborted."""


class DriverStoppedError(SafeExternalEnvError, RuntimeError):
    """``run()`` raised or returned, so no more steps will come."""


class EnvClosedError(SafeExternalEnvError, RuntimeError):
    """The env was closed."""


class UnsupportedError(SafeExternalEnvError, RuntimeError):
    """The sampler in use cannot do this correctly. The message gives the config that can."""


class DeviceClaimedError(SafeExternalEnvError, RuntimeError):
    """Another live driver on this machine holds the same ``exclusive`` name."""


class InvalidPolicyError(SafeExternalEnvError, ValueError):
    """The policy file cannot be used, or was made for other spaces than the env's."""


class LinkError(SafeExternalEnvError, ConnectionError):
    """The other machine refused the connection, or cannot be reached."""
