"""Who gets in: the listening socket, the bounds on connections, Origin, and the hello with its token."""

from __future__ import annotations

import asyncio
import errno
import hashlib
import hmac
import ipaddress
import os
import socket
from collections.abc import Collection
from http import HTTPStatus
from ssl import SSLContext
from typing import Any, Callable, Protocol

from websockets.server import ServerProtocol

from .. import wire
from ..connection import HELLO_WAIT, LINK_TIMEOUTS, PROTOCOL_LOGGER, Channel, checked_token
from ..wire import Message, WireError

MAX_CLIENTS = 4096
MAX_STRANGERS = 512  # Connections that have not said a good hello. The oldest makes room.
MAX_HELLO_BYTES = 32 * 2**10  # With the HTTP request, whose cookies may be long.
DEFAULT_LINK_TIMEOUT = 2.0

_ACCEPT_AT_ONCE = 64
_NEW_IMPORT = "This server reads no pickles. Change the client's import to: from safe_external_env import PolicyClient"


class Guest(Protocol):
    """What serves a client once it is in."""

    def receive(self, message: Message, weight: int) -> None: ...

    def lost(self, reason: str) -> None: ...


class Door:
    """Checks its arguments when it is made, and takes the port only in ``bind``."""

    def __init__(
        self, host: str, port: int, token: str | None, ssl: SSLContext | None, origins: Collection[str]
    ) -> None:
        if not isinstance(host, str):
            raise TypeError(f"host must be a name or an address, such as '127.0.0.1', but it is {host!r}.")
        if isinstance(port, bool) or not hasattr(port, "__index__") or not 0 <= port <= 65535:
            raise ValueError(f"port must be from 1 to 65535, or 0 for any free one, but it is {port!r}.")
        if checked_token(token) is None and not _is_loopback(host):
            raise ValueError(
                f"host={host!r} lets other machines in, so it needs a token. Make one with "
                "secrets.token_urlsafe(), and pass it as token= to the server and to each client."
            )
        if ssl is not None and not isinstance(ssl, SSLContext):
            raise TypeError(f"ssl must be an ssl.SSLContext with the certificate loaded, or None, but it is {ssl!r}.")
        if isinstance(origins, str) or not all(isinstance(origin, str) for origin in origins):
            raise TypeError(f"origins must be a list such as ['https://game.example'], but it is {origins!r}.")
        self.host, self.port, self.ssl = host, int(port), ssl
        self.origins = frozenset(origins)
        self.clients: set[Visitor] = set()
        self._digest = None if token is None else _digest(token)
        self._strangers: dict[asyncio.Task[None], None] = {}

    @property
    def address(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host or "0.0.0.0"
        return f"{'wss' if self.ssl else 'ws'}://{host}:{self.port}"

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            listener = socket.create_server((self.host, self.port), family=family, backlog=MAX_CLIENTS)
        except OSError as error:
            remedy = (
                "Stop what holds it, or pass another port. Each env runner needs its own, as in "
                "PolicyServer(..., port=9900 + config.worker_index)."
                if error.errno == errno.EADDRINUSE
                else "Pass a host that is an address of this machine, and a port above 1023."
            )
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise OSError(error.errno, f"Cannot listen at {self.address}: {cause}. {remedy}") from None
        listener.setblocking(False)
        self.port = listener.getsockname()[1]
        return listener

    async def serve(
        self, listener: socket.socket, admit: Callable[[Visitor, Message], Guest], warn: Callable[[str], None]
    ) -> None:
        """Let clients in until cancelled, and then close their connections."""
        loop = asyncio.get_running_loop()
        try:
            while True:
                for _ in range(_ACCEPT_AT_ONCE):
                    try:
                        connection, _ = await loop.sock_accept(listener)
                    except OSError as error:
                        if error.errno in (errno.EMFILE, errno.ENFILE):
                            warn("The server is out of file descriptors. Raise the limit with `ulimit -n`.")
                            self._make_room()
                        await asyncio.sleep(0.01)
                        continue
                    if len(self._strangers) >= MAX_STRANGERS:
                        self._make_room()
                    greeting = loop.create_task(self._greet(connection, Visitor(self, admit, warn)))
                    self._strangers[greeting] = None
                    greeting.add_done_callback(lambda done: self._strangers.pop(done, None))
                await asyncio.sleep(0)
        finally:
            clients, greetings = list(self.clients), list(self._strangers)
            for greeting in greetings:
                greeting.cancel()
            for client in clients:
                client.close("the server closed")
                client.transport.abort()
            await asyncio.gather(*greetings, *(client.gone for client in clients), return_exceptions=True)

    def accepts(self, token: object) -> bool:
        # Digests are compared, so that the time does not tell the token's length either.
        return self._digest is None or (type(token) is str and hmac.compare_digest(_digest(token), self._digest))

    def _make_room(self) -> None:
        if self._strangers:
            oldest = next(iter(self._strangers))
            del self._strangers[oldest]
            oldest.cancel()

    async def _greet(self, connection: socket.socket, visitor: Visitor) -> None:
        """Lasts for as long as the connection is a stranger's, its TLS handshake included."""
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None
        timer = loop.call_later(HELLO_WAIT, task.cancel)
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await loop.connect_accepted_socket(lambda: visitor, connection, ssl=self.ssl)
            await asyncio.wait([visitor.admitted, visitor.gone], return_when=asyncio.FIRST_COMPLETED)
        except OSError as error:
            visitor.warn(f"A connection failed before its hello: {error!r}. With ssl=, clients need a wss:// address.")
        finally:
            timer.cancel()
            if not visitor.admitted.done() and hasattr(visitor, "transport"):
                visitor.refuse(f"No hello came in time. Send it within {HELLO_WAIT:g} s of connecting.", True)
                visitor.transport.abort()


class Visitor(Channel):
    """The server's end of one connection."""

    protocol: ServerProtocol

    def __init__(self, door: Door, admit: Callable[[Visitor, Message], Guest], warn: Callable[[str], None]) -> None:
        super().__init__(ServerProtocol(max_size=wire.MAX_MESSAGE_BYTES, logger=PROTOCOL_LOGGER))
        self.encoder.binary = False
        self.admitted: asyncio.Future[None] = self.loop.create_future()
        self.warn = warn
        self._door, self._admit = door, admit
        self._guest: Guest | None = None
        self._opening = b""
        self._bytes = 0

    @property
    def peer(self) -> str:
        host, port, *_ = self.transport.get_extra_info("peername") or ("?", "?")
        return f"{host}:{port}"

    def data_received(self, data: bytes) -> None:
        if self._guest is None and not self.ended:
            self._opening += data[: 5 - len(self._opening)]
            if self._opening == b"POST ":
                self._reject(HTTPStatus.METHOD_NOT_ALLOWED, _NEW_IMPORT)
                return
            room = MAX_HELLO_BYTES - self._bytes
            self._bytes += len(data)
            if len(data) > room:
                super().data_received(data[:room])
                data = data[room:]
                if self._guest is None and not self.ended:
                    self.refuse(f"The first message must be a hello of under {MAX_HELLO_BYTES // 2**10} KiB.")
        super().data_received(data)

    def handshake(self, event: Any) -> None:
        for origin in event.headers.get_all("Origin"):
            if origin not in self._door.origins:
                text = f"The Origin {origin[:100]!a} is not allowed. List it in PolicyServer(..., origins=[...])."
                self._reject(HTTPStatus.FORBIDDEN, text)
                return
        self.protocol.send_response(self.protocol.accept(event))

    def receive(self, message: Message, weight: int, binary: bool) -> None:
        if self._guest is not None:
            self._guest.receive(message, weight)
            return
        self.encoder.binary = binary
        if message["type"] != "hello":
            raise WireError(f'The first message must be {{"type": "hello", "version": {wire.VERSION}}}.')
        if not self._door.accepts(message.pop("token", None)):
            raise WireError("The token is wrong or missing. Pass the one that the server was given as token=.")
        version, timeout = message.get("version"), message.get("link_timeout", DEFAULT_LINK_TIMEOUT)
        if type(version) is not int or version != wire.VERSION:
            raise WireError(f"This server speaks version {wire.VERSION} of the protocol. Upgrade the older end.")
        if type(timeout) not in (int, float) or not LINK_TIMEOUTS[0] <= timeout <= LINK_TIMEOUTS[1]:
            raise WireError("link_timeout must be from {:g} to {:g} seconds.".format(*LINK_TIMEOUTS))
        if len(self._door.clients) >= MAX_CLIENTS:
            self.refuse(f"The server has {MAX_CLIENTS:,} clients, and takes no more. Add an env runner.", True)
            return
        self.lists = message.get("lists") is True
        self._guest = self._admit(self, message)
        self._door.clients.add(self)
        self.admitted.set_result(None)
        self.watch(timeout)

    def refuse(self, text: str, temporary: bool = False) -> None:
        if not self.ended:
            self.warn(f"The client at {self.peer} was refused: {text}")
        super().refuse(text, temporary)

    def lost(self, reason: str) -> None:
        self._door.clients.discard(self)
        guest, self._guest = self._guest, None
        if guest is not None:
            guest.lost(reason)

    def _reject(self, status: HTTPStatus, text: str) -> None:
        self.warn(f"The client at {self.peer} was refused: {text}")
        response = self.protocol.reject(status, text + "\n")
        if text is _NEW_IMPORT:  # The error that RLlib's client raises shows only this.
            response.reason_phrase = text
        self.transport.write(response.serialize())
        self.end(text)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="backslashreplace")).digest()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
