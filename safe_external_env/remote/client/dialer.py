"""The client's end of a connection: finding the server, and saying hello."""

from __future__ import annotations

import asyncio
import ssl as tls
from typing import Any, Callable

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from ... import arguments
from ...errors import LinkError
from .. import wire
from ..connection import HELLO_WAIT, LINK_TIMEOUTS, PROTOCOL_LOGGER, Channel, checked_token
from ..wire import Message

MAX_POLICY_BYTES = 2**30
_SCHEMES = {"": "ws", "http": "ws", "https": "wss"}
_NOT_UP_YET = (502, 503, 504)  # From a reverse proxy.


class Dialer:
    """Checks its arguments when it is made."""

    def __init__(self, address: str, token: str | None, ssl: tls.SSLContext | None, link_timeout: float) -> None:
        try:
            scheme, _, rest = address.rpartition("://")
            self._uri = parse_uri(f"{_SCHEMES.get(scheme, scheme)}://{rest}")
        except (AttributeError, TypeError, ValueError, InvalidURI):
            raise ValueError(f"address must be like 'ws://trainer:9900', but it is {address!r}.") from None
        if ssl is not None and not isinstance(ssl, tls.SSLContext):
            raise TypeError(f"ssl must be an ssl.SSLContext that trusts the server, or None, but it is {ssl!r}.")
        if ssl is not None and not self._uri.secure:
            raise ValueError("ssl is given, but the address is not one for TLS. Begin it with wss://.")
        seconds = arguments.seconds(link_timeout, "link_timeout")
        if seconds is None or not LINK_TIMEOUTS[0] <= seconds <= LINK_TIMEOUTS[1]:
            raise ValueError("link_timeout must be from {:g} to {:g} seconds.".format(*LINK_TIMEOUTS))
        self.link_timeout = seconds
        self.name = f"{self._uri.host}:{self._uri.port}"
        self._token = checked_token(token)
        self._ssl = ssl or (tls.create_default_context() if self._uri.secure else None)

    async def dial(self, hello: Message) -> Connection:
        """A connection that has been welcomed.

        Raises:
            LinkError: Trying again would not help.
            OSError: It may.
        """
        hello = {"type": "hello", "version": wire.VERSION, "token": self._token, "lists": True, **hello}
        connection = Connection(
            self, ClientProtocol(self._uri, max_size=MAX_POLICY_BYTES, logger=PROTOCOL_LOGGER), hello
        )
        try:
            await asyncio.wait_for(self._open(connection), max(self.link_timeout, HELLO_WAIT))
        except BaseException as error:
            if hasattr(connection, "transport"):
                connection.transport.abort()
            if isinstance(error, asyncio.TimeoutError):
                raise OSError("no answer came") from None
            if isinstance(error, tls.SSLError) and not isinstance(error, tls.SSLEOFError):
                raise LinkError(
                    f"TLS with the server at {self.name} failed: {error}. Pass ssl= with a context that trusts its "
                    "certificate; if it has none, use a ws:// address."
                ) from None
            raise
        return connection

    async def _open(self, connection: Connection) -> None:
        await connection.loop.create_connection(lambda: connection, self._uri.host, self._uri.port, ssl=self._ssl)
        await connection.answered.wait()
        if connection.refusal:
            raise connection.refusal
        if connection.ended:
            raise OSError(connection.reason)


class Connection(Channel):
    protocol: ClientProtocol

    def __init__(self, dialer: Dialer, protocol: ClientProtocol, hello: Message) -> None:
        super().__init__(protocol)
        self.allowance = 2**31  # The link's window is the bound.
        self.answered = asyncio.Event()
        self.welcome: Message = {}
        self.refusal: LinkError | None = None
        self.reason = ""
        self.on_message: Callable[[Message], object] = lambda message: None
        self.on_lost: Callable[[], object] = lambda: None
        self._dialer, self._hello = dialer, hello

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.protocol.send_request(self.protocol.connect())
        self.write()

    def handshake(self, event: Any) -> None:
        if self.protocol.handshake_exc is None:
            self.send({**self._hello, "link_timeout": self._dialer.link_timeout})
            return
        if event.status_code not in _NOT_UP_YET:
            self.refusal = LinkError(
                f"{self._dialer.name} answered with HTTP {event.status_code}, so it is no PolicyServer. Check the "
                "address. If it is RLlib's PolicyServerInput, give the trainer a PolicyServer as its env instead."
            )
        self.end(f"it answered with HTTP {event.status_code}")

    def receive(self, message: Message, weight: int, binary: bool) -> None:
        kind = message["type"]
        if kind == "refused":
            if not message.get("temporary"):
                self.refusal = LinkError(f"The server at {self._dialer.name} refused: {message.get('message')}")
            self.close(f"it refused: {message.get('message')}")
        elif kind == "welcome":
            self.welcome, self.lists = message, True
            self.watch(self._dialer.link_timeout)
            self.answered.set()
        elif kind != "beat":
            self.on_message(message)

    def lost(self, reason: str) -> None:
        self.reason = reason
        self.answered.set()
        self.on_lost()
