"""``Link`` keeps a client connected: it connects again after each loss, and at the end sends what is left."""

from __future__ import annotations

import asyncio
import copy
import random
import secrets
import threading
from dataclasses import dataclass
from functools import partial
from typing import Callable

from ...core.clock import wait_for_event
from ...core.messages import env_closed, forked
from ...core.notices import logger
from ...core.threads import start_thread
from ...errors import LinkError
from ...process import shutdown
from ...samplers.interface import EnvHandle
from ..wire import Message
from .dialer import ClientConnection, Dialer, DismissedError
from .link_thread import LinkThread
from .local import LocalPolicy
from .relay import Relay
from .shared_event import SharedEvent, finish
from .welcome import check_env

DRAIN_WAIT = 10.0  # How long a client that closes normally waits for the server to take its last steps.
WARN_EVERY = 60.0  # While the server is away.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 1.0  # Between attempts to connect.
_DISCONNECT_WAIT = 5.0


@dataclass(frozen=True)
class LinkOptions:
    name: str | None  # The rig's.
    local: bool  # Actions are decided here, from the server's snapshots.
    follows: bool = True  # Each new snapshot is taken as it comes.
    episodes: int | None = None  # The env stops when so many have closed.


class Link:
    """Any thread may call the public methods. The rest runs on the link's own loop.

    Args:
        env: The handle of the env that ``connect`` runs; or a function that builds an env from the first welcome.

    Attributes:
        handle: The env's, once there is one.
        finished: Set when the env has stopped, or the link has failed.
        failure: What ended the link for good. Open episodes are aborted with it, and starts raise it.
    """

    def __init__(self, dialer: Dialer, options: LinkOptions, env: EnvHandle | Callable[[Message], EnvHandle]) -> None:
        self.handle: EnvHandle | None = None
        self.finished = threading.Event()
        self.failure: BaseException | None = None
        self._dialer = dialer
        self._options = options
        self._env = env
        self._relay: Relay | None = None
        self._client_id = secrets.token_hex(16)
        self._ready = SharedEvent()  # Episodes can start, or ``failure`` says why they never will.
        self._hanging_up = False
        self._forked = False
        self._updates: set[threading.Event] = set()  # One for each call of ``update_policy`` that is waiting.
        self._ended = threading.Event()
        self._thread = LinkThread()
        self._loop = self._thread.loop
        self._drain_begun: asyncio.Future[None] = self._loop.create_future()
        self._drain_overdue: asyncio.Future[None] = self._loop.create_future()
        if isinstance(env, EnvHandle):
            self._attach(env)
        shutdown.watch_client(self)
        self._thread.start(self._run())

    # Waiting for the first connection

    def wait_until_ready(self, timeout: float | None) -> EnvHandle:
        """The env's handle. Raises ``LinkError`` if the server refused the connection, or was not reached in time."""
        self.refuse_if_forked()
        if not self._ready.wait(timeout):
            raise LinkError(
                f"The server at {self._dialer.name} could not be reached in time: {self._dialer.trouble}. See that "
                "the trainer runs, or pass a longer timeout."
            )
        if self.handle is None:
            assert self.failure is not None
            raise copy.copy(self.failure)  # Each thread needs an error of its own, for its traceback.
        return self.handle

    async def await_ready(self, timeout: float | None) -> EnvHandle:
        """As ``wait_until_ready``, for a task on any loop."""
        self.refuse_if_forked()
        await self._ready.wait_in_task(timeout)
        return self.wait_until_ready(0)

    # Weights

    def update_policy(self) -> None:
        """Return when the server's present snapshot is in use; or at once, if there is none to be had."""
        self.refuse_if_forked()
        updated = threading.Event()
        self._updates.add(updated)  # Before the check, so that a link that ends after it still sets the event.
        try:
            if self._hanging_up:
                raise env_closed()
            self._thread.call_soon(self._ask_for_update, updated)
            wait_for_event(updated)
        finally:
            self._updates.discard(updated)

    def _ask_for_update(self, updated: threading.Event) -> None:
        if self._relay is None or self._relay.local is None:
            updated.set()
        else:
            self._relay.local.update(updated.set)

    # Closing

    def hang_up(self, patience: float) -> None:
        """Close the env, send its last steps for up to ``patience`` seconds, and disconnect.

        It waits for all that, unless the env had to leave its own close to another thread. It does so when this
        thread is in a hook, or runs the loop that an async hook needs.
        """
        if self._forked:
            return
        self._hanging_up = True
        relay = self._relay
        try:
            if relay is not None and not relay.events.hooks_finished.is_set():
                relay.handle.supervisor.close_env()
        finally:
            self._thread.call_soon(self._begin_drain, patience)
        if relay is None or relay.events.hooks_finished.is_set():
            if wait_for_event(self._ended, patience + _DISCONNECT_WAIT):
                self._thread.join(_DISCONNECT_WAIT)
            shutdown.forget_client(self)  # The link's thread does so too, but only the main one can free the signals.

    def hang_up_later(self) -> None:
        """For a finalizer, which may have interrupted code that holds any lock."""
        if not (self._forked or self._hanging_up):
            self._thread.call_soon(start_thread, partial(self.hang_up, DRAIN_WAIT), "close")

    def disown(self) -> None:
        """In a forked child, which has no copy of the link's thread."""
        self._forked = True

    def refuse_if_forked(self) -> None:
        if self._forked:
            raise forked()

    def _begin_drain(self, patience: float) -> None:
        """Of several calls, the one whose patience ends first counts."""
        finish(self._drain_begun)
        self._loop.call_later(patience, finish, self._drain_overdue)

    # The link's life

    async def _run(self) -> None:
        self._loop.set_exception_handler(self._fail_at_a_bug)
        try:
            connecting = asyncio.ensure_future(self._keep_connected())
            await self._drain_begun
            relay = self._relay
            if relay is not None:
                await asyncio.wait([relay.drained, self._drain_overdue], return_when=asyncio.FIRST_COMPLETED)
            while connecting.cancel():  # Before Python 3.12, wait_for can swallow a cancellation.
                await asyncio.wait([connecting], timeout=0.1)
            self._fail(env_closed())
            if relay is not None and relay.unreported:
                logger.warning("The client closed with %d steps that the server had not taken.", relay.unreported)
        finally:
            for updated in list(self._updates):
                updated.set()
            shutdown.forget_client(self)
            self._ended.set()

    async def _keep_connected(self) -> None:
        warn_at = self._loop.time()
        try:
            while self.failure is None:
                await self._use(await self._connect(warn_at))
                warn_at = self._loop.time() + WARN_EVERY  # The loss itself has just been logged.
                await asyncio.sleep(_jittered(_FIRST_PAUSE))
        except Exception as error:
            self._fail(error)

    async def _connect(self, warn_at: float) -> ClientConnection:
        """Try until the server is there. From ``warn_at`` on, say now and then that it is not."""
        pause = _FIRST_PAUSE
        while True:
            try:
                return await self._dialer.dial(self._hello())
            except LinkError:
                raise
            except OSError as error:
                self._dialer.trouble = str(error)
            if self._loop.time() >= warn_at:
                warn_at = self._loop.time() + WARN_EVERY
                logger.warning("Waiting for the server at %s: %s", self._dialer.name, self._dialer.trouble)
            await asyncio.sleep(_jittered(pause))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _hello(self) -> Message:
        steps, unreported = (0, 0) if self._relay is None else (self._relay.steps, self._relay.unreported)
        return {
            "client": self._client_id,
            "name": self._options.name,
            "inference_mode": "local" if self._options.local else "remote",
            "confirms_safe": True,
            "holds_pauses": True,
            "paused": None if self._relay is None else self._relay.pauses.from_server,
            "steps": steps,
            "settled": steps - unreported,
        }

    async def _use(self, connection: ClientConnection) -> None:
        """Return when the connection is lost. Raise if another would not help."""
        lost: asyncio.Future[None] = self._loop.create_future()
        tasks: list[asyncio.Future[None]] = []
        try:
            relay = self._relay or self._build_env(connection.welcome)
            check_env(relay.handle, connection.welcome)
            logger.info("Connected to the server at %s.", self._dialer.name)
            connection.deliver_to(relay.receive)
            connection.on_lost = partial(self._lose, relay, connection, lost)
            if connection.ended:  # Before it had anyone to tell.
                relay.pauses.lost()
            if relay.local is not None and not connection.ended:  # The first episode should not be a remote one.
                updated = self._loop.create_future()
                tasks.append(relay.local.follow(connection))
                relay.local.update(partial(finish, updated))
                await asyncio.wait([updated, lost], return_when=asyncio.FIRST_COMPLETED)
            if not connection.ended:
                if connection.welcome["idle_timeout"]:
                    tasks.append(asyncio.ensure_future(_keep_alive(relay, connection.welcome["idle_timeout"] / 4)))
                relay.connected(connection)
                self._ready.set()
                done, _ = await asyncio.wait([lost, *tasks], return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()  # Raises what a task raised.
        finally:
            for task in tasks:
                task.cancel()
            connection.close("the client closed")
            connection.transport.abort()
            await asyncio.wait([connection.gone, *tasks])
        if connection.refusal:
            raise connection.refusal
        if not self._hanging_up:
            text = f"{self._loss(connection)} Open episodes are aborted, and a start waits for it to come back."
            relay.handle.notices.rationed("connection", text)

    def _lose(self, relay: Relay, connection: ClientConnection, lost: asyncio.Future[None]) -> None:
        """The connection calls this as it ends, so that the hooks wait for nothing else."""
        self._dialer.trouble = connection.reason
        if connection.refusal is not None:
            self._fail(connection.refusal)
        relay.lost(self._loss(connection))
        finish(lost)

    def _loss(self, connection: ClientConnection) -> LinkError:
        return LinkError(
            f"The connection to the server at {self._dialer.name} is lost: {connection.reason.rstrip('.')}."
        )

    def _build_env(self, welcome: Message) -> Relay:
        assert not isinstance(self._env, EnvHandle)
        relay = self._attach(self._env(welcome))
        if self._hanging_up:  # That call may have found no env to close.
            relay.handle.supervisor.close_env()
        return relay

    def _attach(self, handle: EnvHandle) -> Relay:
        options = self._options
        if options.name is not None:
            handle.rig = options.name
        local = LocalPolicy(handle, options.follows) if options.local else None
        relay = Relay(handle, self._dialer, self._loop, local, options.episodes)
        relay.stopped.add_done_callback(lambda _: self.finished.set())
        self.handle, self._relay = handle, relay
        return relay

    def _fail_at_a_bug(self, loop: object, context: dict[str, object]) -> None:
        """asyncio would log an error in a callback and go on, with episodes open that nothing serves."""
        error = context.get("exception")
        if isinstance(error, Exception) and not isinstance(error, OSError):
            logger.error("The connection failed, so its episodes are aborted.", exc_info=error)
            self._fail(LinkError(f"The connection to the server at {self._dialer.name} failed: {error!r}"))

    def _fail(self, error: BaseException) -> None:
        if self.failure is not None:
            return
        self.failure = error
        relay = self._relay
        if relay is not None:
            if isinstance(error, DismissedError) and relay.handle is self._env:
                # ``connect`` is to return. The env's own stop unwinds ``run()``, and is not taken for its failure.
                relay.handle.supervisor.stop_episodes(error)
                relay.fail_starts(env_closed())
            else:
                relay.handle.abort(None, error)
                relay.fail_starts(error)
            if relay.connection is not None:
                relay.connection.close("the client failed")
        self._ready.set()
        self.finished.set()


async def _keep_alive(relay: Relay, interval: float) -> None:
    while True:
        await asyncio.sleep(interval)
        relay.keep_alive()


def _jittered(pause: float) -> float:
    """So that the clients of a restarted server do not all come at once. The user's seeded generator is left alone."""
    return pause * random.SystemRandom().uniform(0.5, 1)
