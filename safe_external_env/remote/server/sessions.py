"""The server's clients: each one's episodes, its requests in order, and what its link lost."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
import re
from collections import OrderedDict, deque
from typing import Any

from ...core import aio
from ...core.capabilities import Feature
from ...core.records import Record
from ...errors import (
    ActionTimeoutError,
    EnvClosedError,
    EpisodeClosedError,
    InvalidStepError,
    LinkError,
    SafeExternalEnvError,
    TooManyEpisodesError,
)
from ...parts import Parts
from ...values.space_codec import describe
from .. import wire
from ..wire import Message, WireError
from .feed import Feed
from .listener import DEFAULT_LINK_TIMEOUT, Visitor
from .requests import STEPS, Requests, reason_of

MAX_EPISODES = 10_000
MAX_UNANSWERED = 20_000
MAX_UNANSWERED_BYTES = 128 * 2**20
MAX_REMEMBERED_CLIENTS = 10_000

_REQUESTS = STEPS | {"start", "keep_alive"}
# An episode's id as the env's messages quote it, perhaps cut short.
_QUOTED_ID = re.compile(r"""(['"])client-(\d+)/((?:\\.|(?!\1).)*)\1?(?:, started at the client at \S+,)?""")


class Sessions:
    """What the sessions of one server share. Used on its loop."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.feed = Feed(parts.port)
        self.requests = Requests(parts, self.feed)
        self.owners: dict[Record, tuple[Session, Lane]] = {}
        self._loop = asyncio.get_running_loop()
        self._numbers = itertools.count(1)
        self._by_client: dict[str, Session] = {}
        self._arrived: OrderedDict[str, int] = OrderedDict()  # The steps accounted for, of clients that are away.
        parts.lifecycle.listeners.append(self._on_close)

    def admit(self, visitor: Visitor, hello: Message) -> Session:
        client, steps, settled = hello.get("client"), hello.get("steps", 0), hello.get("settled", 0)
        counts = type(steps) is int and type(settled) is int and 0 <= settled <= steps < 2**53
        if not counts or not (client is None or wire.is_name(client)):
            raise WireError("client must be text, and steps and settled whole numbers with settled <= steps.")
        session = Session(self, visitor, next(self._numbers), client, steps)
        if client is not None:
            if client in self._by_client:  # Its slots would be held until its silence is noticed.
                self._by_client[client].visitor.close("the client connected again")
            self._by_client[client] = session
            self.parts.port.count_lost(max(steps - self._arrived.pop(client, settled), 0))
        visitor.send(self._welcome(hello))
        return session

    def leave(self, session: Session) -> None:
        self.feed.forget(session.visitor)
        if session.client is not None:
            del self._by_client[session.client]
            self._arrived[session.client] = session.arrived
            if len(self._arrived) > MAX_REMEMBERED_CLIENTS:
                self._arrived.popitem(last=False)

    def _welcome(self, hello: Message) -> Message:
        lifecycle, schema = self.parts.lifecycle, self.parts.port.schema
        lacks = {}
        for feature in (Feature.UNTRAINED_EPISODES, Feature.BEST_ACTIONS, Feature.LOGGED_ACTIONS, Feature.FALLBACKS):
            try:
                lifecycle.capabilities.require(feature)
            except SafeExternalEnvError as error:
                lacks[feature.name.lower()] = str(error)
        return {
            "type": "welcome",
            "version": wire.VERSION,
            "link_timeout": hello.get("link_timeout", DEFAULT_LINK_TIMEOUT),
            "observation_space": describe(schema.observation.space),
            "action_space": describe(schema.action.space),
            "multi_agent": schema.multi_agent,
            "realtime": self.parts.port.realtime,
            "idle_timeout": lifecycle.leases.length if lifecycle.leases.length < math.inf else None,
            "lacks": lacks,
        }

    def _on_close(self, record: Record) -> None:
        with contextlib.suppress(RuntimeError):  # The loop is closed, and so is every connection.
            self._loop.call_soon_threadsafe(self.closed, record)

    def closed(self, record: Record) -> None:
        if record in self.owners:
            session, lane = self.owners.pop(record)
            session.closed(lane, record)


class Lane:
    """The requests for one episode, which run one after another. It has a task only while it has requests."""

    __slots__ = ("episode_id", "leaving", "name", "queue", "record", "running", "task")

    def __init__(self, name: str, episode_id: str) -> None:
        self.name = name  # The client's id for it.
        self.episode_id = episode_id
        self.record: Record | None = None  # While it is open.
        self.queue: deque[tuple[Message, int]] = deque()
        self.running = ""  # The type of the request that has left the queue.
        self.leaving = False  # Its client has closed it, and needs no telling.
        self.task: asyncio.Task[None] | None = None


class Session:
    """One connection. Its episodes' ids carry its number, so it can name no other's."""

    def __init__(self, sessions: Sessions, visitor: Visitor, number: int, client: str | None, arrived: int) -> None:
        self.visitor, self.client, self.arrived = visitor, client, arrived
        self._sessions, self._number = sessions, number
        self._port, self._lifecycle = sessions.parts.port, sessions.parts.lifecycle
        self._peer = visitor.peer
        self._started_at = f"the client at {self._peer.rpartition(':')[0]}"
        self._lanes: dict[str, Lane] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._unanswered = self._weight = 0

    def receive(self, message: Message, weight: int) -> None:
        kind, name = message["type"], message.get("episode")
        if kind not in _REQUESTS:
            if kind == "get_policy":
                self._sessions.feed.ask(self.visitor, message.get("wait") is True)
            elif kind != "beat":
                raise WireError(f"There is no request {kind[:40]!a}. There are {', '.join(sorted(_REQUESTS))}.")
            return
        if not wire.is_name(name):
            raise WireError(f'A request needs an "episode": an id of 1 to {wire.MAX_NAME} printable characters.')
        assert isinstance(name, str)
        self._unanswered, self._weight = self._unanswered + 1, self._weight + weight
        if self._unanswered > MAX_UNANSWERED or self._weight > MAX_UNANSWERED_BYTES:
            raise WireError(
                f"More than {MAX_UNANSWERED:,} requests, or {MAX_UNANSWERED_BYTES // 2**20} MiB of them, are "
                "unanswered. Wait for replies before you send more."
            )
        self.arrived += _is_step(message)
        lane = self._lanes.get(name) or self._lanes.setdefault(name, Lane(name, f"client-{self._number}/{name}"))
        waits_in_vain = kind == "abort" and lane.running == "get_action" and not lane.queue and not _is_step(message)
        lane.queue.append((message, weight))
        if lane.task is None:
            earlier = list(self._leaving) if kind == "start" and self._lifecycle.slots.limit else []
            lane.task = asyncio.ensure_future(self._serve(lane, earlier))
        if kind in ("end", "abort"):
            self._leaving.add(lane.task)
        if waits_in_vain and lane.record:  # The slot is not kept for as long as the learner takes.
            lane.leaving = True
            self._port.abort([lane.record], None, reason_of(message))

    def closed(self, lane: Lane, record: Record) -> None:
        lane.record, report = None, record.report
        assert report is not None
        if lane.task is None:
            del self._lanes[lane.name]
        if not lane.leaving:
            text = self._own(f"The server closed the episode: it was {report.outcome} {record.reason}.")
            notice = {"type": "closed", "episode": lane.name, "outcome": report.outcome.value, "message": text}
            if isinstance(report.error, ActionTimeoutError):
                notice.update(error=ActionTimeoutError.__name__, message=str(report.error))
            self.visitor.send(notice)

    def lost(self, reason: str) -> None:
        lanes = list(self._lanes.values())
        records = [lane.record for lane in lanes if lane.record]
        still_open = sum(record.report is None for record in records)
        for record in records:
            del self._sessions.owners[record]
        self._port.count_lost(sum(_is_step(message) for lane in lanes for message, _ in lane.queue))
        text = f"The link to the client at {self._peer} is lost: {reason}."
        self._port.abort(records, LinkError(text))
        for lane in lanes:
            lane.queue.clear()
            if lane.task:
                lane.task.cancel()
        self._lanes.clear()
        self._sessions.leave(self)
        if still_open:
            self._lifecycle.notices.rationed("link", f"{text} Its open episodes ({still_open}) are aborted.")

    async def _serve(self, lane: Lane, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:  # The client has ended those, and counts on their slots.
            await asyncio.wait(earlier)
        await aio.call(self._drain, lane)

    def _drain(self, lane: Lane) -> None:
        while lane.queue:
            message, weight = lane.queue.popleft()
            lane.running = message["type"]
            self._answer(lane, message)
            self._unanswered, self._weight = self._unanswered - 1, self._weight - weight
        self._leaving.discard(lane.task)
        lane.running, lane.task = "", None
        if lane.record is None:
            self._lanes.pop(lane.name, None)
        if not self._unanswered:  # No other reply is coming that could share the frame.
            self.visitor.flush()

    def _answer(self, lane: Lane, message: Message) -> None:
        kind, requests, episode_id = message["type"], self._sessions.requests, lane.episode_id
        reply: Message = {"type": "ok", "episode": lane.name}
        uncredited = _is_step(message)
        try:
            if kind == "start":
                self._start(lane, message)
            else:
                if kind in STEPS:
                    requests.credit(episode_id, message)
                    uncredited = False
                lane.leaving = lane.leaving or kind in ("end", "abort")
                action = getattr(requests, kind)(episode_id, message)
                if kind == "get_action":
                    reply.update(type="action", action=action)
            self.visitor.send(reply)
        except EnvClosedError:
            self._port.count_lost(uncredited)
            self.visitor.close("the server closed")
        except Exception as error:
            if uncredited:
                self._port.count_lost(1)
                reply["lost"] = True
            if kind == "abort" and isinstance(error, EpisodeClosedError):
                self.visitor.send(reply)
                return
            refusal = self._for_client(error)
            self.visitor.send({**reply, "type": "error", "error": type(refusal).__name__, "message": str(refusal)})
            if kind in STEPS and lane.record:
                lane.leaving = False
                self._port.abort([lane.record], refusal)

    def _start(self, lane: Lane, message: Message) -> None:
        if len(self._lanes) > MAX_EPISODES:
            raise TooManyEpisodesError(f"A client may have {MAX_EPISODES:,} episodes open. End some, or add a client.")
        try:
            record = self._sessions.requests.start(lane.episode_id, message, self._started_at)
        except TooManyEpisodesError:  # The env's message lists the episodes of other clients.
            own = sum(other.record is not None for other in self._lanes.values())
            raise TooManyEpisodesError(
                f"Too many concurrent episodes: the server has max_concurrent={self._lifecycle.slots.limit} for all "
                f"its clients, and this one holds {own}. End each episode; or give the server a higher "
                "max_concurrent, or on_limit='wait'."
            ) from None
        lane.record, lane.episode_id = record, record.episode_id
        self._sessions.owners[record] = (self, lane)
        if record.report is not None:
            self.visitor.loop.call_soon(self._sessions.closed, record)

    def _for_client(self, error: Exception) -> SafeExternalEnvError:
        """An error with no traceback, which would keep the request alive, and no word of another client."""
        if isinstance(error, SafeExternalEnvError):
            kind: Any = next(k for k in type(error).__mro__ if k.__module__.startswith("safe_external_env"))
        elif isinstance(error, (TypeError, ValueError, OverflowError)):
            kind = InvalidStepError
        else:
            self._lifecycle.notices.rationed("request", f"A request of the client at {self._peer} failed.", error)
            return SafeExternalEnvError(f"The server raised {type(error).__name__}. Its log has the traceback.")
        return kind(self._own(str(error)))  # type: ignore[no-any-return]

    def _own(self, text: str) -> str:
        def replace(found: re.Match[str]) -> str:
            return f"{found[1]}{found[3]}{found[1]}" if found[2] == str(self._number) else "<another client's>"

        return _QUOTED_ID.sub(replace, text[:2000])


def _is_step(message: Message) -> bool:
    return message.get("reward") is not None
