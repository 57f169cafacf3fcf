"""The client's end of a connection: finding the server, and saying hello."""

from __future__ import annotations

import asyncio
import math
import re
import ssl as tls
from http import HTTPStatus
from typing import Any, Callable

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from ... import arguments
from ...core.notices import printable
from ...errors import LinkError
from .. import wire
from ..connection import HELLO_WAIT, LINK_TIMEOUTS, PROTOCOL_LOGGER, BaseConnection, checked_token
from ..wire import Message

MAX_POLICY_BYTES = 2**30
_SCHEMES = {"": "ws", "http": "ws", "https": "wss"}
_NOT_UP_YET = (502, 503, 504)  # What a reverse proxy answers while the server behind it is down.
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
_MAX_STATUS_LINE = 1024


class DismissedError(LinkError):
    """The server has closed with ``dismiss_clients``, so there is no use in waiting for it."""


class Dialer:
    """Makes connections to one server. It checks its arguments when it is built.

    Attributes:
        name: The server's host and port, for messages.
        trouble: Why there is no connection, as of the last attempt or loss.
    """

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
        self.trouble = "it has not answered yet"
        self._token = checked_token(token)
        self._ssl = ssl or (tls.create_default_context() if self._uri.secure else None)

    async def dial(self, hello: Message) -> ClientConnection:
        """A connection that has been welcomed.

        Raises:
            LinkError: Trying again would not help.
            OSError: Any other. The server may be there later.
        """
        hello = {"type": "hello", "version": wire.VERSION, "token": self._token, "lists": True, **hello}
        protocol = ClientProtocol(self._uri, max_size=MAX_POLICY_BYTES, logger=PROTOCOL_LOGGER)
        connection = ClientConnection(self, protocol, hello)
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

    async def _open(self, connection: ClientConnection) -> None:
        await connection.loop.create_connection(lambda: connection, self._uri.host, self._uri.port, ssl=self._ssl)
        await connection.answered.wait()
        if connection.refusal:
            raise connection.refusal
        if connection.ended:
            raise OSError(connection.reason)


class ClientConnection(BaseConnection):
    """Says hello as soon as it can.

    Attributes:
        answered: Set at the welcome, or when the connection ends without one.
        refusal: Set if connecting again would not help.
        reason: Why it ended.
        on_message: Given each message after the welcome, but for beats.
        on_lost: Called once, when it ends.
    """

    protocol: ClientProtocol

    def __init__(self, dialer: Dialer, protocol: ClientProtocol, hello: Message) -> None:
        super().__init__(protocol)
        self.allowance = 2**31  # In effect no bound, since the relay's window limits what is sent.
        self.answered = asyncio.Event()
        self.welcome: Message = {}
        self.refusal: LinkError | None = None
        self.reason = ""
        self.on_message: Callable[[Message], object] = lambda message: None
        self.on_lost: Callable[[], object] = lambda: None
        self._dialer = dialer
        self._hello = hello
        self._first_line: bytes | None = b""  # Of the server's answer. None once it has been checked.
        self._last_send = self.loop.time()
        self._own_silence = 0.0  # The latest gap in sending that was longer than link_timeout.
        self._own_silence_ended = -math.inf

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.protocol.send_request(self.protocol.connect())
        self.write()

    def data_received(self, data: bytes) -> None:
        # The first line is checked here, because websockets reports nothing of an answer that is not HTTP/1.1.
        # RLlib's PolicyServerInput answers in HTTP/1.0.
        if self._first_line is not None:
            line = self._first_line = self._first_line + data[:_MAX_STATUS_LINE]
            if b"\n" in line or len(line) >= _MAX_STATUS_LINE:
                self._first_line = None
                self._check_status_line(line)
        super().data_received(data)

    def handshake(self, event: Any) -> None:
        if self.protocol.handshake_exc is None:
            self.send({**self._hello, "link_timeout": self._dialer.link_timeout})
        else:
            self._end_at_wrong_server(f"a faulty handshake ({self.protocol.handshake_exc})")

    def receive(self, message: Message, weight: int, binary: bool) -> None:
        kind = message["type"]
        if kind == "refused":
            self._take_refusal(message)
        elif kind == "welcome":
            self.welcome = message
            self.lists = True
            self._last_send = self.loop.time()  # The server times our silence from its welcome.
            self.watch(self._dialer.link_timeout)
            self.answered.set()
        elif kind != "beat":
            self.on_message(message)

    def send_encoded(self, data: bytes) -> None:
        self._measure_own_silence()
        super().send_encoded(data)

    def lost(self, reason: str) -> None:
        self._measure_own_silence()
        link_timeout = self._dialer.link_timeout
        if self.welcome and self.loop.time() - self._own_silence_ended < link_timeout:
            # The server has given up on us. Its own word of that is often lost in the reset that follows.
            reason = (
                f"this client was silent for {self._own_silence:.1f} s, longer than link_timeout={link_timeout:g} s. "
                "Its process stood still, perhaps in a call that holds the GIL: pass a longer link_timeout"
            )
        self.reason = reason
        self.answered.set()
        self.on_lost()

    def _measure_own_silence(self) -> None:
        now = self.loop.time()
        if now - self._last_send >= self._dialer.link_timeout:
            self._own_silence = now - self._last_send
            self._own_silence_ended = now
        self._last_send = now

    def _check_status_line(self, line: bytes) -> None:
        found = _STATUS_LINE.match(line)
        if found is None:
            self._end_at_wrong_server("something other than HTTP")
        elif int(found[1]) in _NOT_UP_YET:
            self.end(f"it answered with HTTP {int(found[1])}")
        elif int(found[1]) != HTTPStatus.SWITCHING_PROTOCOLS:
            self._end_at_wrong_server(f"HTTP {int(found[1])}")

    def _end_at_wrong_server(self, answer: str) -> None:
        self.refusal = LinkError(
            f"{self._dialer.name} answered with {answer}, so it is no PolicyServer. Check the address. If it is "
            "RLlib's PolicyServerInput, give the trainer a PolicyServer as its env instead."
        )
        self.end(f"it answered with {answer}")

    def _take_refusal(self, message: Message) -> None:
        name, text = self._dialer.name, printable(str(message.get("message")))
        if message.get("dismissed"):
            self.refusal = DismissedError(f"The server at {name} has finished, and has dismissed its clients.")
            self.close("the server closed")
            return
        if not message.get("temporary"):
            self.refusal = LinkError(f"The server at {name} refused: {text}")
        self.close(f"it refused: {text}")
