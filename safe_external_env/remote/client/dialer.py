"""The client's end of a connection: finding the server, and saying hello."""

from __future__ import annotations

import asyncio
import math
import re
from http import HTTPStatus
from ssl import SSLCertVerificationError, SSLContext, SSLEOFError, SSLError, create_default_context
from typing import Any, Callable, Literal, NamedTuple

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidURI
from websockets.uri import parse_uri

from ...core.notices import printable
from ...errors import LinkError
from ...values import arguments
from .. import tls, tokens, wire
from ..connection import HELLO_WAIT, LINK_TIMEOUTS, PROTOCOL_LOGGER, BaseConnection, checked_token
from ..wire import Message

MAX_POLICY_BYTES = 2**30
_SCHEMES = {"": "ws", "http": "ws", "https": "wss"}
_NOT_UP_YET = (429, 502, 503, 504, 530)  # What a reverse proxy answers while the server behind it is down.
_STATUS_LINE = re.compile(rb"HTTP/1\.[01] (\d{3})")
_MAX_STATUS_LINE = 1024


class _Remedies(NamedTuple):
    """The parts of an error's advice that differ between a program's arguments and a command's options."""

    token: str
    no_token: str
    no_tls: str
    trust: str
    what_to_trust: str


_FOR_CLIENT = _Remedies(
    token=f"pass the server's token as token= (connect also reads {tokens.CLIENT})",
    no_token=f"leave out token= here (for connect, also unset {tokens.CLIENT})",
    no_tls="ssl=False",
    trust="ssl=",
    what_to_trust="with a context that trusts its certificate",
)
_FOR_OPERATOR = _Remedies(
    token=f"start the server with an operator_token, and set {tokens.OPERATOR} to the same",
    no_token=f"unset {tokens.OPERATOR}",
    no_tls="--no-tls",
    trust="--ca-file",
    what_to_trust="with its certificate, or with that of the authority that signed it",
)


class DismissedError(LinkError):
    """The server has closed with ``dismiss_clients``, so there is no use in waiting for it."""


class _WrongServerError(LinkError):
    """What answers at the address is no ``PolicyServer``, or does not agree with this end about TLS."""


class Dialer:
    """Makes connections to one server. It checks its arguments when it is built.

    Args:
        operator: ``token`` is the operator's, and the errors name the commands' options.

    Attributes:
        name: The server's host and port, for messages.
        trouble: Why there is no connection, as of the last attempt or loss.
    """

    def __init__(
        self,
        address: str,
        token: str | None,
        ssl: SSLContext | Literal[False] | None,
        link_timeout: float,
        operator: bool = False,
    ) -> None:
        try:
            scheme, _, rest = address.rpartition("://")
            self._uri = parse_uri(f"{_SCHEMES.get(scheme, scheme)}://{rest}")
        except (AttributeError, TypeError, ValueError, InvalidURI):
            raise ValueError(f"address must be like 'ws://trainer:9900', but it is {address!r}.") from None
        self._remedies = remedies = _FOR_OPERATOR if operator else _FOR_CLIENT
        if not (ssl is None or ssl is False or isinstance(ssl, SSLContext)):
            raise TypeError(
                "ssl must be None, for TLS that is keyed by the token; False, for no TLS; or an ssl.SSLContext that "
                f"trusts the server. But it is {ssl!r}."
            )
        if ssl and not self._uri.secure:
            raise ValueError(f"{remedies.trust} is given, but the address is not one for TLS. Begin it with wss://.")
        if ssl is False and self._uri.secure:
            raise ValueError(f"{remedies.no_tls} is given, but the address is one for TLS. Begin it with ws://.")
        seconds = arguments.seconds(link_timeout, "link_timeout")
        if seconds is None or not LINK_TIMEOUTS[0] <= seconds <= LINK_TIMEOUTS[1]:
            raise ValueError("link_timeout must be from {:g} to {:g} seconds.".format(*LINK_TIMEOUTS))
        self.link_timeout = seconds
        self.name = f"{self._uri.host}:{self._uri.port}"
        self.trouble = "it has not answered yet"
        self._token = checked_token(token)
        self._operator = operator
        self._was_welcomed = False
        self._ssl: SSLContext | None = None
        self._server_name: str | None = None  # Only for TLS that is keyed by the token.
        if self._uri.secure:
            self._ssl = ssl or create_default_context()
        elif ssl is None and token is not None:
            self._server_name = tls.OPERATOR if operator else tls.CLIENT
            self._ssl = tls.client_context(token, self._server_name)

    async def dial(self, hello: Message) -> ClientConnection:
        """A connection that has been welcomed.

        Raises:
            LinkError: Trying again would not help.
            OSError: Any other. The server may be there later.
        """
        hello = {"type": "hello", "version": wire.VERSION, "token": self._token, "lists": True, **hello}
        if self._operator:
            hello["operator"] = True
        protocol = ClientProtocol(self._uri, max_size=MAX_POLICY_BYTES, logger=PROTOCOL_LOGGER)
        connection = ClientConnection(self, protocol, hello)
        try:
            await asyncio.wait_for(self._open(connection), max(self.link_timeout, HELLO_WAIT))
        except BaseException as error:
            opened = hasattr(connection, "transport")
            if opened:
                connection.transport.abort()
            if isinstance(error, asyncio.TimeoutError):
                raise OSError("no answer came" + ("" if opened else self._hint_of_no_tls())) from None
            if isinstance(error, _WrongServerError):
                # After a welcome, the address is right. While the trainer restarts, a proxy may answer anything.
                raise (OSError if self._was_welcomed else LinkError)(str(error)) from None
            raise
        self._was_welcomed = True
        return connection

    def wrong_answer(self, answer: str, status: int | None = None) -> LinkError:
        """For an answer to the HTTP request that no ``PolicyServer`` would give to a client that it can serve."""
        if status == HTTPStatus.UPGRADE_REQUIRED and self._ssl is None:
            return _WrongServerError(
                f"The server at {self.name} uses TLS, and this end does not. If the server has a token, "
                f"{self._remedies.token}, and leave out {self._remedies.no_tls}. If it has a certificate of its own, "
                "begin the address with wss://."
            )
        scheme = "" if self._uri.secure else ", which begins with wss:// for a proxy that uses TLS"
        return _WrongServerError(
            f"{self.name} answered with {answer}, so it is no PolicyServer. Check the address{scheme}. If it is "
            "RLlib's PolicyServerInput, give the trainer a PolicyServer as its env instead."
        )

    async def _open(self, connection: ClientConnection) -> None:
        try:
            await connection.loop.create_connection(
                lambda: connection, self._uri.host, self._uri.port, ssl=self._ssl, server_hostname=self._server_name
            )
        except OSError as error:
            if isinstance(error, SSLEOFError) or not str(error):  # asyncio's error for this has no text.
                raise OSError(f"it closed the connection during the TLS handshake{self._hint_of_no_tls()}") from None
            if isinstance(error, SSLError):
                raise _WrongServerError(self._explain(error)) from None
            raise
        await connection.answered.wait()
        if connection.refusal:
            raise connection.refusal
        if connection.ended:
            raise OSError(connection.reason)
        if connection.welcome.get("token_ignored"):
            raise _WrongServerError(
                f"The server at {self.name} has no token, so it may not be yours, and lets anyone in. Give it the "
                f"same token as this end; or {self._remedies.no_token}."
            )

    def _hint_of_no_tls(self) -> str:
        """For an unanswered handshake. That is no reason to give up: a proxy whose server is down does the same."""
        if self._ssl is None or self._was_welcomed:
            return ""
        if self._uri.secure:
            return " (if it has no TLS, begin the address with ws://)"
        return f" (if it has no TLS, as in release 0.3.0, pass {self._remedies.no_tls})"

    def _explain(self, error: SSLError) -> str:
        remedies, untrusted = self._remedies, isinstance(error, SSLCertVerificationError)
        if self._uri.secure and untrusted:
            return (
                f"TLS with the server at {self.name} failed: {error}. Pass {remedies.trust} {remedies.what_to_trust}. "
                "If it has a token and no certificate of its own, begin the address with ws://."
            )
        if self._uri.secure:
            return f"TLS with the server at {self.name} failed: {error}. If it has none, begin the address with ws://."
        if untrusted:
            return (
                f"The token is wrong, or the server at {self.name} is not yours: it does not know the token. Check "
                f"the address, and {remedies.token}. If the server has a certificate of its own, begin the address "
                "with wss://."
            )
        return (
            f"This end has a token, and so uses TLS, but the server at {self.name} does not ({error.reason}). If it "
            f"has no token, give it one, or {remedies.no_token}. If it has ssl=False or is of release 0.3.0, pass "
            f"{remedies.no_tls} here."
        )


class ClientConnection(BaseConnection):
    """Says hello as soon as it can.

    Attributes:
        answered: Set at the welcome, or when the connection ends without one.
        refusal: Set if connecting again would not help.
        reason: Why it ended.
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
        self._early: list[Message] = []  # These came with the welcome, before anyone could ask for them.
        self._on_message: Callable[[Message], object] = self._early.append
        self.on_lost: Callable[[], object] = lambda: None
        self._dialer = dialer
        self._hello = hello
        self._first_line: bytes | None = b""  # Of the server's answer. None once it has been checked.
        self._last_send = self.loop.time()
        self._own_silence = 0.0  # The latest gap in sending that was longer than link_timeout.
        self._own_silence_ended = -math.inf

    def deliver_to(self, on_message: Callable[[Message], object]) -> None:
        """Pass it each message after the welcome, but for beats."""
        self._on_message = on_message
        while self._early:
            on_message(self._early.pop(0))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.protocol.send_request(self.protocol.connect())
        self.write()

    def data_received(self, data: bytes) -> None:
        # The first line is checked here, because websockets reports nothing of an answer that is not HTTP/1.1.
        # RLlib's PolicyServerInput answers in HTTP/1.0.
        if self._first_line is not None:
            line = self._first_line = self._first_line + data[:_MAX_STATUS_LINE]
            if b"\n" in line or len(line) >= _MAX_STATUS_LINE or not b"HTTP/".startswith(line[:5]):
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
            self._on_message(message)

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
            self._end_at_wrong_server(f"HTTP {int(found[1])}", int(found[1]))

    def _end_at_wrong_server(self, answer: str, status: int | None = None) -> None:
        self.refusal = self._dialer.wrong_answer(answer, status)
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
