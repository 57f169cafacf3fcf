"""A client's thread: it connects, connects again, and at the end sends what is left."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import random
import secrets
import threading
from functools import partial
from typing import Any, Callable

from ...core import messages
from ...core.notices import logger
from ...errors import LinkError
from ...port import Port
from ..wire import Message
from .dialer import Connection, Dialer
from .relay import Relay

DRAIN_WAIT = 10.0  # How long a closing client waits for the server to take its last steps.
_RETRY = (0.05, 1.0)


class _Errands(concurrent.futures.ThreadPoolExecutor):
    """A daemon thread for each job. A pool takes none once the main thread has returned, and holds up the exit."""

    def submit(self, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        def run() -> None:
            try:
                future.set_result(job(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()
        threading.Thread(target=run, name="safe_external_env errand", daemon=True).start()
        return future


class Link:
    """The link never outlives a fault of its own with an episode open.

    Args:
        port: The env's, if it exists before the server has told its spaces.
        accept: Given each welcome, raises if the env does not fit that server, and returns its port.
    """

    def __init__(
        self,
        dialer: Dialer,
        port: Port | None,
        accept: Callable[[Message], Port],
        *,
        local: bool,
        follow: bool = True,
        episodes: int | None = None,
    ) -> None:
        self.attached: concurrent.futures.Future[Port] = concurrent.futures.Future()
        self.attached.set_running_or_notify_cancel()  # So that no one waiter can cancel it.
        self.finished = threading.Event()  # The env has stopped, or the link has failed.
        self.failure: BaseException | None = None
        self.trouble = "it has not answered yet"
        self._dialer, self._port, self._accept = dialer, port, accept
        self._make_relay = partial(Relay, dialer=dialer, local=local, follow=follow, episodes=episodes)
        self._relay: Relay | None = None
        self._client = secrets.token_hex(16)
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(_Errands())
        self._closing: asyncio.Future[float] = self._loop.create_future()  # With the patience for last steps.
        self._thread = threading.Thread(target=self._run, name="safe_external_env link", daemon=True)
        self._thread.start()

    def update_policy(self) -> None:
        async def update() -> None:
            relay = self._relay
            if relay is not None and relay.local is not None and relay.connection is not None:
                await relay.local.update(relay.connection)

        if self._closing.done():
            raise messages.env_closed()
        with contextlib.suppress(concurrent.futures.CancelledError):
            asyncio.run_coroutine_threadsafe(update(), self._loop).result()

    def close(self, patience: float = DRAIN_WAIT) -> None:
        """Once the env is closed: deliver its last steps, and hang up."""

        def ask() -> None:
            if not self._closing.done():
                self._closing.set_result(patience)

        with contextlib.suppress(RuntimeError):  # The loop is closed already.
            self._loop.call_soon_threadsafe(ask)
        self._thread.join(patience + DRAIN_WAIT)

    def _run(self) -> None:
        loop = self._loop
        with contextlib.closing(loop):
            loop.run_until_complete(self._live())
            while tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks))

    async def _live(self) -> None:
        self._loop.set_exception_handler(lambda _, context: self._on_fault(context))
        dialing = asyncio.ensure_future(self._keep_connected())
        patience = await self._closing
        relay, give_up = self._relay, self._loop.time() + patience
        while relay and relay.connection and self._loop.time() < give_up:
            if relay.stopped.is_set() and relay.idle:
                break
            await asyncio.sleep(0.002)
        before = relay.port.stats().lost_steps if relay else 0
        while dialing.cancel():  # Before Python 3.12, wait_for can swallow a cancellation.
            await asyncio.wait([dialing], timeout=0.1)
        self._fail(messages.env_closed())
        if relay and relay.port.stats().lost_steps > before:
            lost = relay.port.stats().lost_steps - before
            logger.warning("The client closed with %d steps that the server had not taken.", lost)

    async def _keep_connected(self) -> None:
        pause, warned = _RETRY[0], False
        try:
            if self._port is not None:
                self._attach(self._port)
            while self.failure is None:
                steps, lost = (self._relay.steps, self._relay.unreported) if self._relay else (0, 0)
                try:
                    connection = await self._dialer.dial(
                        {"client": self._client, "steps": steps, "settled": steps - lost}
                    )
                except LinkError:
                    raise
                except OSError as error:
                    self.trouble = str(error)
                    if self._relay:
                        self._relay.trouble = self.trouble
                    if not warned:
                        logger.warning("Waiting for the server at %s: %s", self._dialer.name, error)
                else:
                    await self._use(connection)
                    pause = _RETRY[0]
                warned = True
                await asyncio.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, _RETRY[1])
        except Exception as error:
            self._fail(error)

    async def _use(self, connection: Connection) -> None:
        lost, helpers = self._loop.create_future(), []
        try:
            port = self._accept(connection.welcome)
            relay = self._relay or self._attach(port)

            def on_lost() -> None:
                relay.lost(connection.reason)  # At once: the hooks wait for nothing else.
                if not lost.done():
                    lost.set_result(None)

            connection.on_message, connection.on_lost = relay.receive, on_lost
            if relay.local is not None and not connection.ended:
                helpers.append(asyncio.ensure_future(relay.local.follow(connection)))
                await asyncio.wait([relay.local.update(connection), lost], return_when=asyncio.FIRST_COMPLETED)
            if not connection.ended:
                if connection.welcome["idle_timeout"]:
                    helpers.append(asyncio.ensure_future(_keep_alive(relay, connection.welcome["idle_timeout"] / 4)))
                relay.connected(connection)
                self._announce(port)
                done, _ = await asyncio.wait([lost, *helpers], return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
        finally:
            for helper in helpers:
                helper.cancel()
            connection.close("the client closed")
            connection.transport.abort()
            await asyncio.wait([connection.gone, *helpers])
        if connection.refusal:
            raise connection.refusal
        text = f"The link to the server at {self._dialer.name} is lost: {connection.reason}."
        port.notices.rationed("link", f"{text} Open episodes are aborted, and a start waits for it to come back.")

    def _attach(self, port: Port) -> Relay:
        relay = self._relay = self._make_relay(port)
        port.attach(relay.capabilities)
        asyncio.ensure_future(relay.stopped.wait()).add_done_callback(lambda _: self.finished.set())
        relay.pump()
        if port is self._port:
            self._announce(port)
        return relay

    def _announce(self, port: Port) -> None:
        if not self.attached.done():
            self.attached.set_result(port)

    def _on_fault(self, context: dict[str, object]) -> None:
        error = context.get("exception")
        if isinstance(error, Exception) and not isinstance(error, OSError):
            logger.error("The link failed, so its episodes are aborted.", exc_info=error)
            self._fail(LinkError(f"The link to the server at {self._dialer.name} failed: {error!r}"))

    def _fail(self, error: BaseException) -> None:
        if self.failure is not None:
            return
        self.failure, relay = error, self._relay
        if not self.attached.done():
            self.attached.set_exception(error)
        self.finished.set()
        if relay is not None:
            relay.port.abort(None, error)
            relay.fail(error)
            if relay.connection is not None:
                relay.connection.close("the link failed")


async def _keep_alive(relay: Relay, interval: float) -> None:
    while True:
        await asyncio.sleep(interval)
        relay.keep_alive(1.1 * interval)
