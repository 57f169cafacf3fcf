"""Gives each connection its session, and remembers a client between its connections."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections import OrderedDict
from functools import partial
from typing import Callable, NamedTuple

from ...core.capabilities import Feature
from ...core.episode_state import ByAgent, EpisodeState
from ...core.listeners import Listener
from ...core.notices import logger, printable
from ...env import SafeExternalEnv
from ...samplers.interface import handle_of
from ...values import arguments
from ...values.space_codec import describe
from .. import wire
from ..wire import Message, WireError
from .client_session import ClientSession, SharedState
from .connection import ServerConnection, Session
from .operators import OperatorSession
from .pauses import RigPauses
from .remote_driver import RemoteDriver
from .requests import Requests, text_of
from .rigs import Rigs
from .snapshots import SnapshotSender

MAX_REMEMBERED_CLIENTS = 10_000

_LAST_REPLIES_WAIT = 0.05  # Short, since a client's hook runs only once its connection has closed.
_ASKED_BY_CLIENTS = (Feature.UNTRAINED_EPISODES, Feature.BEST_ACTIONS, Feature.LOGGED_ACTIONS, Feature.FALLBACKS)


class _ClientHello(NamedTuple):
    """
    Attributes:
        client: A secret id, the same on each of its connections.
        steps: How many it has made. Of those, ``settled`` got a reply or were counted as lost before.
        paused: The reason for a pause that it holds from a server, which may be this one.
    """

    client: str | None
    steps: int
    settled: int
    name: str | None
    mode: str | None
    confirms_safe: bool
    holds_pauses: bool
    paused: str | None


class _ClientHistory(NamedTuple):
    """What the server knows of a client from before its present connection.

    Attributes:
        steps_accounted_for: The ``steps`` of its previous hello, and those received since. Whatever the next hello
            has above that never arrived, and is counted as lost.
    """

    steps_accounted_for: int
    rig_name: str


class Sessions(Listener):
    """Used on the server's loop, but for the listener's methods.

    Attributes:
        env_stopped: Set once the env has stopped.
    """

    def __init__(self, env: SafeExternalEnv, rigs: Rigs, pauses: RigPauses) -> None:
        self.env_stopped = asyncio.Event()
        self._handle = handle_of(env)
        self._rigs = rigs
        snapshots = SnapshotSender(self._handle)
        self._shared = SharedState(self._handle, RemoteDriver(env), Requests(env, snapshots), snapshots, pauses)
        self._loop = asyncio.get_running_loop()
        self._began = self._handle.clock.now()
        self._connection_numbers = itertools.count(1)
        self._sessions: set[ClientSession] = set()
        self._by_client: dict[str, ClientSession] = {}
        self._away: OrderedDict[str, _ClientHistory] = OrderedDict()
        pauses.on_pause, pauses.on_resume = self.pauses_changed, partial(self._call_soon, self._resume)
        self._handle.lifecycle.listen(self)
        self._handle.lifecycle.on_stop(self._stop)

    def admit(self, connection: ServerConnection, hello: Message) -> Session:
        if connection.is_operator:
            connection.welcome({"operator": True})
            return OperatorSession(
                connection, self._handle, self._rigs, self._shared.pauses, self._describe_for_operator
            )
        return self._admit_client(connection, _read_client_hello(hello))

    async def send_last_replies(self) -> None:
        """Once the env has stopped. The end that made ``play(episodes=...)`` stop it is still owed its reply."""
        tasks = [task for session in self._sessions for task in session.tasks]
        if tasks:
            await asyncio.wait(tasks, timeout=_LAST_REPLIES_WAIT)

    def close(self) -> None:
        self._shared.requests.close()

    # From any thread, under the env's lock

    def closed(self, state: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        self._call_soon(self._shared.episode_closed, state)

    def pauses_changed(self) -> None:
        self._call_soon(self._tell_pauses)

    def _stop(self) -> None:
        self._shared.stopped = True
        self._call_soon(self.env_stopped.set)

    def _call_soon(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and so has every connection.
            self._loop.call_soon_threadsafe(callback, *args)

    # Pauses

    def _tell_pauses(self) -> None:
        for session in list(self._sessions):
            session.tell_pause()

    def _resume(self, name: str | None) -> None:
        self._tell_pauses()
        for session in list(self._sessions):
            if session.holds_pauses and name in (None, session.rig.name):
                session.connection.send({"type": "resume"})

    # Clients

    def _admit_client(self, connection: ServerConnection, hello: _ClientHello) -> ClientSession:
        number = next(self._connection_numbers)
        # Of a client that this server has not met, only the steps that the client itself reports are lost.
        history = _ClientHistory(steps_accounted_for=hello.settled, rig_name=f"unnamed-{number}")
        has_met = hello.client in self._by_client or hello.client in self._away
        if hello.client is not None:
            if hello.client in self._by_client:  # Its slots would be held until its silence is noticed.
                self._by_client[hello.client].connection.close("the client connected again")
            history = self._away.pop(hello.client, history)
        # A client with no name keeps the one that it was given, or it could escape a pause by reconnecting.
        name = hello.name or history.rig_name
        remembered = has_met and name in self._rigs.by_name
        rig = self._rigs.connected(name, hello.name is not None, connection.peer)
        # A server that remembers the client knows better: the rig may have been resumed while it was away.
        if hello.paused and not remembered and not rig.inherited_pause:
            rig.inherited_pause = hello.paused
            self._shared.driver.recheck_starts()
            self.pauses_changed()  # For other clients of that name.
        rig.mode = hello.mode or rig.mode
        session = ClientSession(self._shared, connection, number, rig, hello.confirms_safe, partial(self._left, hello))
        self._sessions.add(session)
        if hello.client is not None:
            self._by_client[hello.client] = session
            session.count_lost(max(hello.steps - history.steps_accounted_for, 0))
        connection.welcome(self._describe_for_client(hello))
        session.holds_pauses = hello.holds_pauses
        session.tell_pause()
        paused = self._shared.pauses.reason(rig.name)
        logger.info("The %s has connected%s.", session, f", and is paused: {printable(paused)}" if paused else "")
        return session

    def _left(self, hello: _ClientHello, session: ClientSession, reason: str) -> None:
        self._sessions.discard(session)
        self._rigs.disconnected(session.rig, session.address, reason)
        if hello.client is not None:
            del self._by_client[hello.client]
            self._away[hello.client] = _ClientHistory(hello.steps + session.steps_received, session.rig.name)
            if len(self._away) > MAX_REMEMBERED_CLIENTS:
                self._away.popitem(last=False)
        logger.info("The %s has gone: %s.", session, printable(reason).rstrip("."))

    def _describe_for_client(self, hello: _ClientHello) -> Message:
        schema, driver = self._handle.schema, self._shared.driver
        refusals = {feature.name.lower(): driver.refusal(feature) for feature in _ASKED_BY_CLIENTS}
        fields = {
            "observation_space": describe(schema.observation.space),
            "action_space": describe(schema.action.space),
            "multi_agent": schema.multi_agent,
            "realtime": self._handle.realtime,
            "idle_timeout": driver.idle_timeout,
            "action_timeout": driver.action_timeout,
            "lacks": wire.without_nulls(refusals),
        }
        if hello.confirms_safe:
            fields["confirms_safe"] = True
        if hello.holds_pauses:
            fields["holds_pauses"] = True
        return fields

    def _describe_for_operator(self) -> Message:
        published = self._shared.snapshots.version
        return {
            "weights_version": self._shared.weights_version if published is None else published,
            "weights_age": self._shared.snapshots.age,
            "max_concurrent": self._shared.driver.max_concurrent,
            "uptime": self._handle.clock.now() - self._began,
        }


def _read_client_hello(hello: Message) -> _ClientHello:
    client = hello.get("client")
    steps, settled = wire.whole_number(hello.get("steps", 0)), wire.whole_number(hello.get("settled", 0))
    if client is not None and not wire.is_name(client):
        raise WireError(f"client must be text of 1 to {wire.MAX_NAME} printable characters.")
    if steps is None or settled is None or not 0 <= settled <= steps < 2**53:
        raise WireError("steps and settled must be whole numbers, with settled <= steps.")
    try:
        name = arguments.rig_name(hello.get("name"))
    except (TypeError, ValueError):
        raise WireError(f"name must be text of 1 to {arguments.MAX_RIG_NAME} characters.") from None
    mode = hello.get("inference_mode")
    if type(mode) is not str or mode not in ("local", "remote"):
        mode = None
    confirms_safe, holds_pauses = hello.get("confirms_safe") is True, hello.get("holds_pauses") is True
    return _ClientHello(
        client, steps, settled, name, mode, confirms_safe, holds_pauses, text_of(hello, "paused") or None
    )
