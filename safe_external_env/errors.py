"""The library's errors. Each takes only its message, so that Ray can pickle it between processes.

Some also carry data, in attributes that are set afterwards. A server words its own message from those, since the
env's may name the episodes of other clients.
"""

from __future__ import annotations

import queue
from typing import Any


class SafeExternalEnvError(Exception):
    """The base of every error that the library raises on purpose, bad arguments aside."""

    episode_id: Any = None  # The episode that the message is about, if it names one.


class TooManyEpisodesError(SafeExternalEnvError, AssertionError):
    """No slot is free under ``max_concurrent``. Upstream reports its limit with an assertion."""

    paused = False  # It was a pause, and not the limit, that outlasted the start's timeout.


class EpisodeClosedError(SafeExternalEnvError, ValueError):
    """The episode is closed, or was never started."""

    outcome: Any = None  # An ``Outcome``; None if it was never started, or is forgotten.
    reason = ""


class LinkLostError(EpisodeClosedError, ConnectionError):
    """The episode was aborted by a lost connection. Programs written for RLlib's client catch ``ConnectionError``."""


class InvalidStepError(SafeExternalEnvError, ValueError):
    """The call was refused as a whole. The episode is as it was, and can go on.

    There are two exceptions. A step that a server refuses aborts its episode, since later ones may be on their way.
    And the trainer or ``play`` raises this if the policy gave NaN or a malformed action, which aborts the episode and
    is not delivered. Then lower the learning rate, or scale the observations.
    """


class ActionTimeoutError(SafeExternalEnvError, queue.Empty, TimeoutError):
    """No action came within ``action_timeout`` or the call's ``timeout``, and the episode was aborted."""


class DriverStoppedError(SafeExternalEnvError, RuntimeError):
    """``run()`` raised or returned, so no more steps will come."""


class EnvClosedError(SafeExternalEnvError, RuntimeError):
    """The env was closed."""


class UnsupportedError(SafeExternalEnvError, RuntimeError):
    """The sampler in use cannot do this correctly. The message gives the config that can."""

    feature: Any = None  # The ``Feature`` that the sampler lacks, if that is the cause.


class DeviceClaimedError(SafeExternalEnvError, RuntimeError):
    """Another live driver on this machine holds the same ``exclusive`` name."""


class InvalidPolicyError(SafeExternalEnvError, ValueError):
    """The policy file cannot be used, or was made for other spaces than the env's."""


class LinkError(SafeExternalEnvError, ConnectionError):
    """The other machine refused the connection, or cannot be reached."""
