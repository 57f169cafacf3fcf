"""The order in which one client's requests run: an episode's one after another, and a start after earlier ends."""

from __future__ import annotations

import asyncio
import heapq
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.episode_state import EpisodeState
from ...core.waiting import Waker, wait
from ...samplers.interface import EnvHandle
from ..connection import MESSAGES_PER_TURN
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
        state: From its start until its session has heard that it closed.
        running: The type of the request that has left the queue and is not answered yet.
        closed_by_client: So the client need not be told that it has closed.
        start_given_up: The client has aborted it while its start was waiting, so that wait is being cancelled.
        safe: The client has said that its hook has returned.
    """

    name: str
    episode_id: str
    state: EpisodeState | None = None
    queue: deque[QueuedRequest] = field(default_factory=deque)
    running: str | None = None
    task: asyncio.Task[None] | None = None
    closed_by_client: bool = False
    start_given_up: bool = False
    safe: bool = False


class UnansweredEnds:
    """A client that sends an end and then a start counts on the slot, though the end may be queued behind steps."""

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle
        self._ends: OrderedDict[int, None] = OrderedDict()  # The requests' numbers, ascending.
        self._starts: list[tuple[int, _Permission]] = []  # A heap.

    def add(self, number: int) -> None:
        self._ends[number] = None

    def discard(self, number: int) -> None:
        self._ends.pop(number, None)
        while self._starts and not self._any_before(self._starts[0][0]):
            _, permission = heapq.heappop(self._starts)
            permission.give()

    def wait_for_those_before(self, number: int) -> None:
        if self._any_before(number):
            permission = _Permission()
            heapq.heappush(self._starts, (number, permission))
            wait(permission, self._handle.clock)

    def _any_before(self, number: int) -> bool:
        return next(iter(self._ends), number) < number


class TurnLimit:
    """Thousands of requests can pile up behind an update. Only so many of them may run in one turn of the loop."""

    def __init__(self, handle: EnvHandle) -> None:
        self._handle = handle
        self._used = 0
        self._waiting: deque[_Permission] = deque()

    def wait_for_turn(self) -> None:
        if self._used < MESSAGES_PER_TURN:
            self._use_one()
        else:
            self._waiting.append(_Permission())
            wait(self._waiting[-1], self._handle.clock)

    def _use_one(self) -> None:
        if self._used == 0:
            asyncio.get_running_loop().call_soon(self._next_turn)
        self._used += 1

    def _next_turn(self) -> None:
        self._used = 0
        while self._waiting and self._used < MESSAGES_PER_TURN:
            self._use_one()
            self._waiting.popleft().give()


class _Permission:
    """The ``Operation`` of waiting until ``give`` is called."""

    deadline: float | None = None

    def __init__(self) -> None:
        self._given = False
        self._waker: Waker = lambda: None

    def give(self) -> None:
        self._given = True
        self._waker()

    def submit(self, waker: Waker) -> bool:
        self._waker = waker
        return self._given

    def poll(self) -> bool:
        return self._given

    def cancel(self, error: BaseException) -> None:
        """Only a lost connection cancels a wait, and its session's tables go with it."""
