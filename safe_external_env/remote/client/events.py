"""What happens to the env's episodes, carried from the drivers' threads to the link's loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Callable, NamedTuple, Union

from ...core.episode_state import ByAgent, EpisodeState
from ...core.listeners import Listener
from .admission import Admission


class EpisodeClosed(NamedTuple):
    """It has closed here, or its start has failed."""

    state: EpisodeState


class DeviceSafe(NamedTuple):
    """Its hook has returned, or it never opened and so has none. This always follows its ``EpisodeClosed``."""

    state: EpisodeState


EnvEvent = Union[Admission, EpisodeClosed, DeviceSafe]


class EnvEvents(Listener):
    """Any thread may post. Only the link's loop takes.

    Args:
        wake: Has the link's loop look at the events. It must not block.
    """

    def __init__(self, wake: Callable[[], object]) -> None:
        self.hooks_finished = threading.Event()  # The env is closed, and has waited for its hooks.
        self.terminated: set[EpisodeState] = set()  # A last step tells only of each agent, and some episodes have none.
        self._wake = wake
        self._queue: deque[EnvEvent] = deque()
        self._latencies: dict[EpisodeState, deque[float]] = {}  # Those that no step has carried to the server yet.

    def __bool__(self) -> bool:
        return bool(self._queue)

    def post(self, event: EnvEvent) -> None:
        self._queue.append(event)
        self._wake()

    def take(self) -> list[EnvEvent]:
        return [self._queue.popleft() for _ in range(len(self._queue))]

    def put_back(self, events: Sequence[EnvEvent]) -> None:
        self._queue.extendleft(reversed(events))
        self._wake()

    def take_latency(self, state: EpisodeState) -> float | None:
        """How long the driver waited for the oldest action of which the server has not been told."""
        latencies = self._latencies.get(state)
        return latencies.popleft() if latencies else None

    def forget(self, state: EpisodeState) -> None:
        self.terminated.discard(state)
        self._latencies.pop(state, None)

    # The core calls these

    def opened(self, state: EpisodeState, now: float) -> None:
        self._latencies[state] = deque()

    def acted(
        self,
        state: EpisodeState,
        actions: ByAgent,
        chosen_by: str,
        latency: float,
        weights_version: int | None,
        now: float,
    ) -> None:
        if chosen_by != "driver":
            self._latencies[state].append(latency)

    def closed(self, state: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        if terminated:
            self.terminated.add(state)
        self.post(EpisodeClosed(state))

    def hook_returned(self, state: EpisodeState) -> None:
        self.post(DeviceSafe(state))

    def start_failed(self, state: EpisodeState) -> None:
        self.post(EpisodeClosed(state))
        self.post(DeviceSafe(state))

    def env_closed(self) -> None:
        self.hooks_finished.set()
        self._wake()
