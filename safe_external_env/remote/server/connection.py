"""The server's end of one connection: the HTTP request, then the hello, then messages for its session."""

from __future__ import annotations

import asyncio
from http import HTTPStatus
from typing import Any, Callable, Protocol

from websockets.frames import CloseCode
from websockets.server import ServerProtocol

from .. import wire
from ..connection import LINK_TIMEOUTS, PROTOCOL_LOGGER, BaseConnection
from ..wire import Message, WireError
from .access import Access

MAX_HELLO_BYTES = 32 * 2**10  # With the HTTP request, whose cookies may be long.
DEFAULT_LINK_TIMEOUT = 2.0
TLS_HANDSHAKE = b"\x16"  # The first byte that a TLS client sends. No HTTP request begins with it.

_HEALTH_CHECKS = (b"GET /healthz ", b"GET /healthz?")
_NEW_IMPORT = "This server reads no pickles. Change the client's import to: from safe_external_env import PolicyClient"
_NO_TLS = "It began with TLS, but this server has none. Give both ends a token or neither, and ssl=False or neither."
_NEEDS_TLS = {
    "ws": "This server has a token, and so uses TLS. Give the client the same token, and no ssl=False. For a proxy in "
    "front or a client in another language, give the server ssl=False (--no-tls).",
    "wss": "This server uses TLS. Begin its address with wss://.",
}


class Session(Protocol):
    """What serves a connection once its hello is accepted."""

    def receive(self, message: Message, weight: int) -> None:
        """The message has no null fields. May raise ``WireError``."""

    def lost(self, reason: str) -> None: ...


class ServerConnection(BaseConnection):
    """
    Args:
        admit: Given a hello with the right token and version, sends the welcome and returns the session. It may
            raise ``WireError``, or refuse the connection and return None.
        warn: Logs a refusal.

    Attributes:
        admitted: Done once it has a session.
    """

    protocol: ServerProtocol

    def __init__(
        self, access: Access, admit: Callable[[ServerConnection, Message], Session | None], warn: Callable[[str], None]
    ) -> None:
        super().__init__(ServerProtocol(max_size=wire.MAX_MESSAGE_BYTES, logger=PROTOCOL_LOGGER))
        self.encoder.binary = False
        self.admitted: asyncio.Future[None] = self.loop.create_future()
        self.is_operator = False
        self.link_timeout = DEFAULT_LINK_TIMEOUT
        self._access = access
        self._admit = admit
        self._warn = warn
        self._session: Session | None = None
        self._token_ignored = False
        self._bytes_before_hello = 0
        self._partial_line: bytes | None = b""  # Of the HTTP request. None once that has ended.
        self._in_first_line = True

    @property
    def peer(self) -> str:
        host, port, *_ = self.transport.get_extra_info("peername") or ("?", "?")
        return f"{host}:{port}"

    def welcome(self, fields: Message) -> None:
        if self._token_ignored:
            fields = {**fields, "token_ignored": True}
        self.send({"type": "welcome", "version": wire.VERSION, "link_timeout": self.link_timeout, **fields})

    def refuse(self, text: str, temporary: bool = False) -> None:
        if not self.ended:
            self._warn(f"The client at {self.peer} was refused: {text}")
        super().refuse(text, temporary)

    def dismiss(self) -> None:
        """Close, and tell the client not to come back."""
        text = "The server has finished, and has dismissed its clients."
        self.send({"type": "refused", "message": text, "temporary": False, "dismissed": True})
        self.close("the server closed", CloseCode.NORMAL_CLOSURE)

    def data_received(self, data: bytes) -> None:
        if not self._bytes_before_hello and data.startswith(TLS_HANDSHAKE):  # No line break may ever come.
            self._reject(HTTPStatus.BAD_REQUEST, _NO_TLS)
        if self._session is None and not self.ended:
            room = MAX_HELLO_BYTES - self._bytes_before_hello
            self._bytes_before_hello += len(data)
            self._receive_before_hello(data[:room])
            data = data[room:]
            if data and self._session is None:
                self._refuse_long_hello()
        if data:
            super().data_received(data)

    def handshake(self, event: Any) -> None:
        if self._access.needs_tls and self.transport.get_extra_info("ssl_object") is None:
            self._reject(HTTPStatus.UPGRADE_REQUIRED, _NEEDS_TLS[self._access.scheme])  # Before it sends its token.
            return
        for origin in event.headers.get_all("Origin"):
            if origin not in self._access.origins:
                text = f"The Origin {origin[:100]!a} is not allowed. List it in PolicyServer(..., origins=[...])."
                self._reject(HTTPStatus.FORBIDDEN, text)
                return
        self.protocol.send_response(self.protocol.accept(event))

    def receive(self, message: Message, weight: int, binary: bool) -> None:
        message = wire.without_nulls(message)
        if self._session is not None:
            self._session.receive(message, weight)
            return
        self.encoder.binary = binary
        self._read_hello(message)
        self._session = self._admit(self, message)
        if self._session is not None:
            self.admitted.set_result(None)
            self.watch(self.link_timeout)

    def lost(self, reason: str) -> None:
        session, self._session = self._session, None
        if session is not None:
            session.lost(reason)

    def _read_hello(self, hello: Message) -> None:
        if hello["type"] != "hello":
            raise WireError(f'The first message must be {{"type": "hello", "version": {wire.VERSION}}}.')
        self.is_operator = hello.get("operator") is True
        if self.is_operator:
            self._access.check_operator(hello.pop("token", None))
        else:
            self._token_ignored = "token" in hello and not self._access.has_token
            self._access.check_client(hello.pop("token", None))
        version = wire.whole_number(hello.get("version"))
        if version is None:
            raise WireError(f'The hello needs "version": {wire.VERSION}, as a number.')
        if version != wire.VERSION:
            raise WireError(f"This server speaks version {wire.VERSION} of the protocol. Upgrade the older end.")
        timeout = hello.get("link_timeout", DEFAULT_LINK_TIMEOUT)
        if type(timeout) not in (int, float) or not LINK_TIMEOUTS[0] <= timeout <= LINK_TIMEOUTS[1]:
            raise WireError("link_timeout must be from {:g} to {:g} seconds.".format(*LINK_TIMEOUTS))
        self.link_timeout = timeout
        self.lists = hello.get("lists") is True

    def _refuse_long_hello(self) -> None:
        bound = f"{MAX_HELLO_BYTES // 2**10} KiB"
        if self._partial_line is None:
            self.refuse(f"The first message must be a hello of under {bound}, with the HTTP request before it.")
        elif not self.ended:
            text = f"The HTTP request has more than {bound}. Send fewer cookies."
            self._reject(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, text)

    # The HTTP request

    def _receive_before_hello(self, data: bytes) -> None:
        """Pass on the HTTP request line by line, and then whatever follows it."""
        while self._partial_line is not None and not self.ended:
            start, line_break, data = data.partition(b"\n")
            line = self._partial_line + start + line_break
            if not line_break:
                self._partial_line = line
                return
            self._partial_line = b"" if line.strip() else None
            self._receive_http_line(line)
        if data:
            super().data_received(data)

    def _receive_http_line(self, line: bytes) -> None:
        first, self._in_first_line = self._in_first_line, False
        if first and line.startswith(_HEALTH_CHECKS):
            self._respond(HTTPStatus.OK, "ok")
        elif first and line.startswith(b"POST "):  # From RLlib's client, whose error shows only the status line.
            self._reject(HTTPStatus.METHOD_NOT_ALLOWED, _NEW_IMPORT, in_status_line=True)
        elif not line.lower().startswith(b"cookie:"):  # We use none, and websockets refuses a line of over 8 KiB.
            super().data_received(line)

    def _reject(self, status: HTTPStatus, text: str, in_status_line: bool = False) -> None:
        self._warn(f"The client at {self.peer} was refused: {text}")
        self._respond(status, text, in_status_line)

    def _respond(self, status: HTTPStatus, text: str, in_status_line: bool = False) -> None:
        response = self.protocol.reject(status, text + "\n")
        if in_status_line:
            response.reason_phrase = text
        self.transport.write(response.serialize())
        self.end(text)
