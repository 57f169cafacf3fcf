"""What happens to the env's episodes, carried from the drivers' threads to the link's loop."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Sequence
from typing import Callable, NamedTuple, Union

from ...core.episode_state import ByAgent, Record
from ...core.listeners import Listener
from .admission import Admission


class EpisodeClosed(NamedTuple):
    """It has closed here, or its start has failed."""

    record: Record


class DeviceSafe(NamedTuple):
    """Its hook has returned, or it never opened and so has none. This always follows its ``EpisodeClosed``."""

    record: Record


EnvEvent = Union[Admission, EpisodeClosed, DeviceSafe]


class EnvEvents(Listener):
    """Any thread may post. Only the link's loop takes.

    Args:
        wake: Has the link's loop look at the events. It must not block.
    """

    def __init__(self, wake: Callable[[], object]) -> None:
        self.hooks_finished = threading.Event()  # The env is closed, and has waited for its hooks.
        self.terminated: set[Record] = set()  # A last step tells only of each agent, and some episodes have none.
        self._wake = wake
        self._queue: deque[EnvEvent] = deque()
        self._latencies: dict[Record, deque[float]] = {}  # Those that no step has carried to the server yet.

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

    def take_latency(self, record: Record) -> float | None:
        """How long the driver waited for the oldest action of which the server has not been told."""
        latencies = self._latencies.get(record)
        return latencies.popleft() if latencies else None

    def forget(self, record: Record) -> None:
        self.terminated.discard(record)
        self._latencies.pop(record, None)

    # The core calls these

    def opened(self, record: Record, now: float) -> None:
        self._latencies[record] = deque()

    def acted(
        self, record: Record, actions: ByAgent, chosen_by: str, latency: float, weights_version: int | None, now: float
    ) -> None:
        if chosen_by != "driver":
            self._latencies[record].append(latency)

    def closed(self, record: Record, observations: ByAgent, terminated: bool, now: float) -> None:
        if terminated:
            self.terminated.add(record)
        self.post(EpisodeClosed(record))

    def hook_returned(self, record: Record) -> None:
        self.post(DeviceSafe(record))

    def start_failed(self, record: Record) -> None:
        self.post(EpisodeClosed(record))
        self.post(DeviceSafe(record))

    def env_closed(self) -> None:
        self.hooks_finished.set()
        self._wake()
