"""The order in which one client's requests run: an episode's one after another, and a start after earlier ends."""

from __future__ import annotations

import asyncio
import heapq
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.records import Record
from ..wire import Message


class QueuedRequest(NamedTuple):
    number: int  # Its place among all the requests of its connection.
    message: Message
    weight: int


@dataclass
class ClientEpisode:
    """An episode that is open, or that has requests. It has a task only while it has requests.

    Attributes:
        name: The client's id for it.
        episode_id: The env's.
        record: From its start until its session has heard that it closed.
        running: The type of the request that has left the queue and is not answered yet.
        closed_by_client: So the client need not be told that it has closed.
        safe: The client has said that its hook has returned.
    """

    name: str
    episode_id: str
    record: Record | None = None
    queue: deque[QueuedRequest] = field(default_factory=deque)
    running: str | None = None
    task: asyncio.Task[None] | None = None
    closed_by_client: bool = False
    safe: bool = False


class UnansweredEnds:
    """A client that sends an end and then a start counts on the slot, though the end may be queued behind steps."""

    def __init__(self) -> None:
        self._ends: OrderedDict[int, None] = OrderedDict()  # The requests' numbers, ascending.
        self._starts: list[tuple[int, asyncio.Event]] = []  # A heap.

    def add(self, number: int) -> None:
        self._ends[number] = None

    def discard(self, number: int) -> None:
        self._ends.pop(number, None)
        while self._starts and not self._any_before(self._starts[0][0]):
            heapq.heappop(self._starts)[1].set()

    async def wait_for_those_before(self, number: int) -> None:
        if self._any_before(number):
            answered = asyncio.Event()
            heapq.heappush(self._starts, (number, answered))
            await answered.wait()

    def _any_before(self, number: int) -> bool:
        return next(iter(self._ends), number) < number
