"""The listening socket: it takes the port, accepts connections within bounds, and closes them at the end."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import weakref
from functools import partial
from typing import Callable

from ..connection import HELLO_WAIT
from ..wire import Message
from .access import Access
from .connection import TLS_HANDSHAKE, ServerConnection, Session

MAX_CLIENTS = 4096
MAX_OPERATORS = 64  # Counted apart, so that a full server can still be paused.
MAX_AWAITING_HELLO = 512  # Beyond it, the oldest is closed.

_ACCEPT_AT_ONCE = 64
_PAUSE_AFTER_FAILED_ACCEPT = 0.01
_FIRST_PAUSE_BETWEEN_PEEKS, _LONGEST_PAUSE_BETWEEN_PEEKS = 0.001, 0.1

_OWN_SERVER_HAS_THE_PORT = (
    "Another PolicyServer of this process has that port. Close it; if nothing refers to it any more, as when a "
    "notebook's cell runs twice, call safe_external_env.close_all()."
)
_PORT_FOR_EACH_ENV = (
    "RLlib builds an env, which needs a port of its own, for each env runner, evaluation runner and Tune trial. For "
    "env runners, add config.worker_index to the port. With evaluation_interval, pass another port through "
    "evaluation_config={'env_config': ...}, or drop it and have a client start episodes with training_enabled=False "
    "and explore=False. With Tune, pass each trial a port through env_config, or set max_concurrent_trials=1."
)

_sockets_by_port: weakref.WeakValueDictionary[int, socket.socket] = weakref.WeakValueDictionary()  # Of this process.


def _close_inherited_sockets() -> None:
    """A forked helper would keep the port for as long as it lives, even after the server's process has died."""
    for listening in list(_sockets_by_port.values()):
        listening.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_sockets)


class ServerSocket:
    """Checks its arguments when it is made, and takes the port only in ``bind``."""

    def __init__(self, host: str, port: int, access: Access) -> None:
        if isinstance(port, bool) or not hasattr(port, "__index__") or not 0 <= port <= 65535:
            raise ValueError(f"port must be from 1 to 65535, or 0 for any free one, but it is {port!r}.")
        self.port = int(port)
        self._host = host
        self._access = access
        self._clients: set[ServerConnection] = set()
        self._operators: set[ServerConnection] = set()
        self._awaiting_hello: dict[asyncio.Task[None], None] = {}  # Oldest first.
        self._closing = False

    @property
    def address(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host or "0.0.0.0"
        return f"{self._access.scheme}://{host}:{self.port}"

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self._host else socket.AF_INET
        try:
            listening = socket.create_server((self._host, self.port), family=family, backlog=MAX_CLIENTS)
        except OSError as error:
            raise OSError(error.errno, f"Cannot listen at {self.address}: {self._explain(error)}") from None
        listening.setblocking(False)
        self.port = listening.getsockname()[1]
        _sockets_by_port[self.port] = listening
        return listening

    def _explain(self, error: OSError) -> str:
        if error.errno != errno.EADDRINUSE:
            # A negative number is the resolver's, which os.strerror does not know.
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            return f"{cause}. Pass a host that is an address of this machine, and a port above 1023."
        holder = _sockets_by_port.get(self.port)
        if holder is not None and holder.fileno() != -1:
            return f"Address already in use. {_OWN_SERVER_HAS_THE_PORT} {_PORT_FOR_EACH_ENV}"
        return f"Address already in use. Stop what holds it, or pass another port. {_PORT_FOR_EACH_ENV}"

    async def serve(
        self,
        listening: socket.socket,
        admit: Callable[[ServerConnection, Message], Session],
        warn: Callable[[str], None],
        dismisses: Callable[[], bool] = lambda: False,
    ) -> None:
        """Accept connections until cancelled, and then close them all. ``dismisses`` is asked only then."""
        try:
            while True:
                for _ in range(_ACCEPT_AT_ONCE):
                    await self._accept(listening, partial(self._admit_if_room, admit), warn)
                await asyncio.sleep(0)  # While connections are queued, sock_accept never lets the loop turn.
        finally:
            # The port first, so that a server that takes over can have it, and gets the clients.
            with contextlib.suppress(OSError):  # Only Linux allows this. It frees the port from forked children too.
                listening.shutdown(socket.SHUT_RDWR)
            listening.close()
            await self._close_connections(dismisses())

    async def _accept(
        self,
        listening: socket.socket,
        admit: Callable[[ServerConnection, Message], Session | None],
        warn: Callable[[str], None],
    ) -> None:
        loop = asyncio.get_running_loop()
        try:
            accepted, _ = await loop.sock_accept(listening)
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                warn("The server is out of file descriptors. Raise the limit with `ulimit -n`.")
                self._close_oldest_without_hello()
            await asyncio.sleep(_PAUSE_AFTER_FAILED_ACCEPT)
            return
        if len(self._awaiting_hello) >= MAX_AWAITING_HELLO:
            self._close_oldest_without_hello()
        task = loop.create_task(self._await_hello(accepted, ServerConnection(self._access, admit, warn), warn))
        self._awaiting_hello[task] = None
        task.add_done_callback(lambda done: self._awaiting_hello.pop(done, None))

    async def _await_hello(
        self, accepted: socket.socket, connection: ServerConnection, warn: Callable[[str], None]
    ) -> None:
        """Covers the TLS handshake too. To cancel it closes the connection, unless that has been admitted."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        timer = loop.call_later(HELLO_WAIT, task.cancel)
        handed_over = False
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            context = self._access.context
            if context is not None and await _first_byte(accepted) != TLS_HANDSHAKE:
                context = None  # A health check is answered, and a client is told that it needs TLS.
            handed_over = True
            await loop.connect_accepted_socket(lambda: connection, accepted, ssl=context)
            await asyncio.wait([connection.admitted, connection.gone], return_when=asyncio.FIRST_COMPLETED)
        except OSError as error:
            if handed_over:
                warn(f"A client's TLS handshake failed ({error!r}). Check its token, and its address.")
        finally:
            timer.cancel()
            if not handed_over:
                accepted.close()
            if not connection.admitted.done() and hasattr(connection, "transport"):
                if not self._closing:
                    connection.refuse(f"No hello came in time. Send it within {HELLO_WAIT:g} s of connecting.", True)
                connection.transport.abort()

    def _close_oldest_without_hello(self) -> None:
        if self._awaiting_hello:
            oldest = next(iter(self._awaiting_hello))
            del self._awaiting_hello[oldest]
            oldest.cancel()

    def _admit_if_room(
        self, admit: Callable[[ServerConnection, Message], Session], connection: ServerConnection, hello: Message
    ) -> Session | None:
        if self._closing:
            connection.close("the server closed")
            return None
        if connection.is_operator:
            admitted, bound = self._operators, MAX_OPERATORS
            refusal = f"The server has {bound} operators, and takes no more. Stop a `status --watch`."
        else:
            admitted, bound = self._clients, MAX_CLIENTS
            refusal = f"The server has {bound:,} clients, and takes no more. Add an env runner."
        if len(admitted) >= bound:
            connection.refuse(refusal, temporary=True)
            return None
        session = admit(connection, hello)
        admitted.add(connection)
        connection.gone.add_done_callback(lambda _: admitted.discard(connection))
        return session

    async def _close_connections(self, dismiss: bool) -> None:
        self._closing = True
        connections, tasks = [*self._clients, *self._operators], list(self._awaiting_hello)
        for task in tasks:
            task.cancel()
        # Each socket stays open until its client closes it, for up to a second. After an abort, a client that is still
        # sending would lose the last messages, such as a pause.
        for connection in connections:
            if dismiss:
                connection.dismiss()
            else:
                connection.close("the server closed")
        await asyncio.gather(*tasks, *(connection.gone for connection in connections), return_exceptions=True)


async def _first_byte(accepted: socket.socket) -> bytes:
    """It stays unread, and is empty if the other end has closed. This polls, as Windows' loop has no add_reader."""
    pause = _FIRST_PAUSE_BETWEEN_PEEKS
    while True:
        with contextlib.suppress(BlockingIOError):
            return accepted.recv(1, socket.MSG_PEEK)
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_BETWEEN_PEEKS)
