"""One WebSocket connection, at either end: whole messages in and out, and a watch for silence.

It drives the sans-I/O protocol of ``websockets`` itself, because ``websockets.asyncio`` cannot keep our promises:

- Silence must be counted in bytes. That layer shows only whole messages, and its ping waits behind a large one, so a
  camera frame on a slow network would look like a dead server.
- It has no bound on the connections that await their hello, and one size limit for before and after the token.
- It parses all that one read brings before anything else runs. A flood of tiny frames then holds up the other rigs
  about four times as long as it does here.
- Its ``send`` must be awaited, and waits for a slow reader. Each connection would need a queue and a task more.

Even without those, a bare round trip through it takes about 15% longer.
"""

from __future__ import annotations

import asyncio
import logging
import math
from collections import deque
from collections.abc import Iterator
from typing import Any, cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, Side, State

from . import wire
from .wire import Message, WireError

HELLO_WAIT = 5.0
LINK_TIMEOUTS = (0.1, 600.0)
MAX_UNREAD_BYTES = 16 * 2**20  # Sent, but not yet taken by the other end.
MESSAGES_PER_TURN = 64  # After so many, the loop serves its other connections, and sends their beats.
_PARSE_BYTES = 16 * 2**10  # At a time. One read from the socket can hold tens of thousands of tiny frames.
_FRAME_BYTES = 4096  # Short messages share a frame up to this size.
_LINGER = 1.0  # How long the other end has to read why the connection is closing.
_SECOND_LOOK = 0.05

# At DEBUG, websockets logs every frame, and one of them holds the token.
PROTOCOL_LOGGER = logging.Logger("websockets", logging.ERROR)


class BaseConnection(asyncio.Protocol):
    """Used from its loop's thread only. Subclasses define ``handshake``, ``receive`` and ``lost``.

    Attributes:
        lists: The other end reads frames that hold several messages.
        allowance: The bytes that the other end may leave unread before it is cut off.
        ended: ``lost`` has been called. The socket may stay open a little longer.
        gone: Done once the socket is closed.
    """

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.loop = asyncio.get_running_loop()
        self.encoder = wire.Encoder(binary=True)
        self.lists = False
        self.allowance = MAX_UNREAD_BYTES
        self.ended = False
        self.gone: asyncio.Future[None] = self.loop.create_future()
        self.transport: asyncio.Transport
        self._other_end = "client" if protocol.side is Side.SERVER else "server"
        self._unread: deque[Iterator[None]] = deque()  # What has come in, and waits for this connection's next turn.
        self._fragments = bytearray()
        self._binary = False
        self._outbox: list[bytes] = []
        self._outbox_bytes = 0
        self._heard_at = self._sent_at = self.loop.time()
        self._link_timeout = math.inf
        self._timer: asyncio.TimerHandle | None = None

    def handshake(self, event: Any) -> None:
        """The HTTP request or response has arrived."""
        raise NotImplementedError

    def receive(self, message: Message, weight: int, binary: bool) -> None:
        """``weight`` is the memory that the message takes. May raise ``WireError``."""
        raise NotImplementedError

    def lost(self, reason: str) -> None:
        """Called once. Nothing is received or sent afterwards."""
        raise NotImplementedError

    # Sending

    def send(self, message: Message) -> None:
        self.send_encoded(self.encoder.encode(message))

    def send_encoded(self, data: bytes) -> None:
        """Goes out with ``flush``, or when the loop next turns."""
        if self.ended:
            return
        if self._outbox and (not self.lists or self._outbox_bytes + len(data) > _FRAME_BYTES):
            self.flush()
        if not self._outbox:
            self.loop.call_soon(self.flush)
        self._outbox.append(data)
        self._outbox_bytes += len(data) + 1

    def flush(self) -> None:
        if not self._outbox:
            return
        data = self.encoder.join(self._outbox)
        self._outbox, self._outbox_bytes = [], 0
        if self.protocol.state is not State.OPEN or self.ended:
            return
        if self.encoder.binary:
            self.protocol.send_binary(data)
        else:
            self.protocol.send_text(data)
        self._sent_at = self.loop.time()
        self.write()

    def write(self) -> None:
        """Hand the socket what the protocol has for it."""
        for data in self.protocol.data_to_send():
            if self.transport.is_closing():
                return
            if self.transport.get_write_buffer_size() > self.allowance:
                self.transport.abort()
                self.end(f"it left more than {self.allowance // 2**20} MiB unread")
            elif data:
                self.transport.write(data)

    # Ending

    def refuse(self, text: str, temporary: bool = False) -> None:
        """Tell the other end why it cannot go on, and close."""
        self.send({"type": "refused", "message": text, "temporary": temporary})
        self.close(f"it was refused: {text}", CloseCode.POLICY_VIOLATION)

    def close(self, reason: str, code: int = CloseCode.GOING_AWAY, *, tell: bool = False) -> None:
        """Send what is waiting, and end. With ``tell``, the other end gets ``reason``, of 123 bytes at most."""
        self.flush()
        if self.protocol.state is State.OPEN and not self.ended:
            self.protocol.send_close(code, reason if tell else "")
            self.write()
        self.end(reason)

    def end(self, reason: str) -> None:
        if self.ended:
            return
        self.ended = True
        self._fragments.clear()
        if self._timer:
            self._timer.cancel()
        if not self.gone.done():
            self._close_socket()
        self.lost(reason)

    def _close_socket(self) -> None:
        # To close with data unread would reset the connection, and the other end might not get our last message.
        # So only stop writing, and give it time to close first.
        self._timer = self.loop.call_later(_LINGER, self.transport.abort)
        try:
            if self.transport.can_write_eof():
                self.transport.write_eof()
            elif self.protocol.close_rcvd or not self.protocol.close_sent:  # TLS cannot stop writing only.
                self.transport.close()
        except OSError:
            self.transport.abort()

    # Called by asyncio

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.gone.done():
            self.gone.set_result(None)
        if exc is None:  # TLS reports a close even while reading is paused, and the last message may say why.
            self._read(limit=None)
        self.end("the connection was closed" if exc is None else f"the connection broke ({exc})")
        if self._timer:
            self._timer.cancel()
        self._unread.clear()
        # The parser's generator refers to the protocol, so its buffer would wait for the garbage collector.
        self.protocol.parser.close()
        self.protocol.reader.discard()

    def data_received(self, data: bytes) -> None:
        if self.ended:
            return
        self._heard_at = self.loop.time()
        self._unread.append(self._handle(data))
        if len(self._unread) > 1:  # A turn is scheduled already.
            return
        self._read(MESSAGES_PER_TURN)
        if self._unread:
            self.transport.pause_reading()
            self.loop.call_soon(self._next_turn)

    # Receiving

    def _next_turn(self) -> None:
        self._heard_at = self.loop.time()  # The other end is not silent: we are not reading.
        try:
            self._read(MESSAGES_PER_TURN)
        except Exception:
            self._unread.clear()
            self.transport.abort()  # As asyncio does when data_received raises. Otherwise reading would stay paused.
            raise
        if self._unread:
            self.loop.call_soon(self._next_turn)
        elif not self.transport.is_closing():
            self.transport.resume_reading()

    def _read(self, limit: int | None) -> None:
        """Handle up to ``limit`` messages of those that have come in."""
        handled = 0
        try:
            while self._unread and not self.ended:
                for _ in self._unread[0]:
                    handled += 1
                    if handled == limit:
                        return
                    if self.ended:
                        break
                self._unread.popleft()
        except WireError as error:
            self.refuse(str(error))
        self._unread.clear()

    def _handle(self, data: bytes) -> Iterator[None]:
        """Parse ``data`` and act on it. Yields after each frame and each message, where the work can be put off."""
        protocol = self.protocol
        for start in range(0, len(data), _PARSE_BYTES):
            protocol.receive_data(data[start : start + _PARSE_BYTES])
            for event in protocol.events_received():
                if isinstance(event, Frame):
                    yield from self._handle_frame(event)
                else:
                    self.handshake(event)
                yield
        self.write()
        if protocol.close_expected() or protocol.handshake_exc:
            close = protocol.close_rcvd or protocol.close_sent
            said = f" ({close.reason[:200]!a})" if close and close.reason else ""
            self.end(f"the connection was closed{said}")

    def _handle_frame(self, frame: Frame) -> Iterator[None]:
        if frame.opcode is Opcode.BINARY or frame.opcode is Opcode.TEXT:
            self._binary = frame.opcode is Opcode.BINARY
        elif frame.opcode is not Opcode.CONT:
            return
        data = frame.data
        if self._fragments or not frame.fin:
            self._fragments += data
            if not frame.fin:
                return
            data, self._fragments = self._fragments, bytearray()
        messages = wire.decode(bytes(data), self._binary)
        for message in messages:
            self.receive(message, wire.weigh(message, len(data) // len(messages)), self._binary)
            yield

    # Silence

    def watch(self, timeout: float) -> None:
        """From now on, end the connection after ``timeout`` seconds of silence, and never be that silent."""
        self._heard_at, self._link_timeout = self.loop.time(), timeout
        self._check_silence()

    def _check_silence(self, second_look: bool = False) -> None:
        now, timeout = self.loop.time(), self._link_timeout
        beat_interval = timeout / 4
        if now - self._heard_at >= timeout:
            if second_look:
                self.close(f"the {self._other_end} was silent for link_timeout={timeout:g} s", tell=True)
            else:  # It may be this process that stood still, with the other end's bytes waiting to be read.
                self._timer = self.loop.call_later(_SECOND_LOOK, self._check_silence, True)
            return
        if now - self._sent_at >= beat_interval:
            self.send({"type": "beat"})
            self.flush()
        if not self.ended:
            when = min(self._heard_at + timeout, self._sent_at + beat_interval)
            self._timer = self.loop.call_at(max(when, now + 0.001), self._check_silence)


def checked_token(token: object, name: str = "token") -> str | None:
    if token is None or (isinstance(token, str) and 0 < len(token) <= 1024):
        return token
    raise ValueError(
        f"{name} must be a string of 1 to 1,024 characters, such as secrets.token_urlsafe() makes, or None."
    )
