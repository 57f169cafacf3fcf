"""How a remote runner replies to a trainer that waits only for ``sample_timeout_s``."""

from __future__ import annotations

from typing import Any

from ray.rllib.utils.metrics import NUM_AGENT_STEPS_SAMPLED, NUM_ENV_STEPS_SAMPLED
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from ...core.clock import Clock

SHARE_OF_TIMEOUT = 0.75  # For sampling. The rest is for packing and sending, and for calls queued before.
_SHARE_STILL_IN_TIME = 0.95  # A reply that leaves after this share of the timeout may not arrive within it.


class TimelyReplies:
    """Keeps a batch for the next call, when RLlib has given up on this one and would throw it away.

    A call does not say when it was made. But the trainer makes the next as soon as it has a reply or has waited
    ``timeout``, which bounds how many calls can have queued up while this process stood still. Each of those
    gets an empty reply at once. If the trainer was only busy, it asks again, and nothing is lost by that.
    """

    def __init__(self, clock: Clock, timeout: float) -> None:
        self._clock = clock
        self._timeout = timeout
        self._called_at: float | None = None  # The earliest that the present call, or else the next, was made.
        self._calls_may_be_queued = False  # The last reply came after the trainer had given up on it.
        self._kept: list[Any] = []
        #: The last reply may reach nobody, and the same goes for the metrics that are sent with it.
        self.in_doubt = False

    def reply_without_sampling(self) -> list[Any] | None:
        """For a call that begins now: nothing if it may be too late, or else a kept batch. None if there is none."""
        now = self._clock.now()
        if self._called_at is not None and (self._calls_may_be_queued or now >= self._called_at + self._timeout):
            return self._reply(now, in_doubt=True)
        self._called_at = now
        return self._reply(now, in_doubt=False) if self._kept else None

    def reply_with(self, chunks: list[Any]) -> list[Any]:
        """The batch that was just sampled; or nothing, if it may be too late and is kept."""
        assert self._called_at is not None
        now = self._clock.now()
        self._kept = chunks
        return self._reply(now, in_doubt=now >= self._called_at + _SHARE_STILL_IN_TIME * self._timeout)

    def _reply(self, now: float, in_doubt: bool) -> list[Any]:
        assert self._called_at is not None
        given_up_at = self._called_at + self._timeout
        self._called_at = min(now, given_up_at)
        self._calls_may_be_queued = now >= given_up_at
        self.in_doubt = in_doubt
        if in_doubt:
            return []
        chunks, self._kept = self._kept, []
        return chunks


def no_metrics() -> dict[str, Any]:
    """What goes with an empty reply. RLlib's sampling loop reads these keys without looking."""
    logger = MetricsLogger(root=False)
    logger.log_value(NUM_ENV_STEPS_SAMPLED, 0, reduce="sum")
    return {**logger.reduce(), NUM_AGENT_STEPS_SAMPLED: {}}
