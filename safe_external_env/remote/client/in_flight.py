"""What one connection has sent, and its server has not finished with."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

from ...core.episode_state import EpisodeState, Step
from .admission import Admission


class SentRequest(NamedTuple):
    """A request that has had no reply yet.

    Attributes:
        weight: The memory that it takes on the server; or 0, if it does not count towards the window.
        awaited: The step that the reply's action will answer.
        has_reward: It is a lost step if no reply ever comes.
        decided_here: Its action is from this client's copy of the policy.
    """

    weight: int
    awaited: Step | None = None
    has_reward: bool = False
    decided_here: bool = False


class RelayedEpisode:
    """An episode whose start has been sent.

    Attributes:
        name: Its id on the wire.
        admission: The start, until the server has answered it.
        holds_slot: The server has started it, and has not been told that its device is safe.
        closed: Its ``end`` or ``abort`` has been sent, or the server refused its start. No more steps are sent.
        safe: Its hook has returned, or it never opened here.
        steps_sent: Its requests that ask for an action, or log one.
        last_observed: The agents in the latest of those.
        renewed_for: The time of the driver's last call, as of the latest ``keep_alive``.
        unanswered: Oldest first, which is the order of the replies.
    """

    __slots__ = (
        "admission",
        "closed",
        "holds_slot",
        "last_observed",
        "name",
        "renewed_for",
        "safe",
        "state",
        "steps_sent",
        "unanswered",
    )

    def __init__(self, admission: Admission, name: str) -> None:
        self.state = admission.state
        self.name = name
        self.admission: Admission | None = admission
        self.holds_slot = False
        self.closed = False
        self.safe = False
        self.steps_sent = 0
        self.last_observed: Collection[Any] = ()
        self.renewed_for: float | None = None
        self.unanswered: deque[SentRequest] = deque()

    @property
    def open_on_server(self) -> bool:
        return self.admission is None and not self.closed


class InFlight:
    """The episodes of one connection, and the number and weight of their requests that count towards the window."""

    def __init__(self) -> None:
        self.by_state: dict[EpisodeState, RelayedEpisode] = {}
        self.by_name: dict[str, RelayedEpisode] = {}
        self.requests = 0
        self.weight = 0

    def add(self, episode: RelayedEpisode) -> None:
        self.by_state[episode.state] = episode
        self.by_name[episode.name] = episode

    def remove(self, episode: RelayedEpisode) -> None:
        del self.by_state[episode.state]
        del self.by_name[episode.name]

    def sent(self, episode: RelayedEpisode, request: SentRequest) -> None:
        episode.unanswered.append(request)
        if request.weight:
            self.requests += 1
            self.weight += request.weight

    def answered(self, episode: RelayedEpisode) -> SentRequest:
        """The request to which the episode's next reply belongs."""
        request = episode.unanswered.popleft()
        if request.weight:
            self.requests -= 1
            self.weight -= request.weight
        return request
