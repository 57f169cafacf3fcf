"""One WebSocket connection, at either end: whole messages in and out, and a watch for silence.

It drives the ``websockets`` protocol itself, since silence is a matter of bytes: a large message on a
slow link is not silence, and no ping could overtake it.
"""

from __future__ import annotations

import asyncio
import logging
from typing import Any, cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.protocol import Protocol, State

from . import wire
from .wire import Message, WireError

HELLO_WAIT = 5.0
LINK_TIMEOUTS = (0.1, 600.0)
MAX_UNREAD_BYTES = 16 * 2**20  # Sent, but not yet taken by the other end.
_FRAME_BYTES = 4096  # Short messages share a frame up to this size.
_LINGER = 1.0  # How long the other end has to read why it was turned away.
_SECOND_LOOK = 0.05

# At DEBUG, websockets logs every frame, and one of them holds the token.
PROTOCOL_LOGGER = logging.Logger("websockets", logging.ERROR)


class Channel(asyncio.Protocol):
    """Used from its loop's thread only. Subclasses define ``handshake``, ``receive`` and ``lost``."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.loop = asyncio.get_running_loop()
        self.encoder = wire.Encoder(binary=True)
        self.lists = False  # The other end reads frames that hold several messages.
        self.allowance = MAX_UNREAD_BYTES
        self.ended = False
        self.gone: asyncio.Future[None] = self.loop.create_future()  # The socket is closed.
        self.transport: asyncio.Transport
        self._fragments = bytearray()
        self._binary = False
        self._outbox: list[bytes] = []
        self._outbox_bytes = 0
        self._heard = self._spoke = self.loop.time()
        self._timer: asyncio.TimerHandle | None = None

    def handshake(self, event: Any) -> None:
        """The HTTP request or response has arrived."""
        raise NotImplementedError

    def receive(self, message: Message, weight: int, binary: bool) -> None:
        """May raise ``WireError``."""
        raise NotImplementedError

    def lost(self, reason: str) -> None:
        """Called once. Nothing is received or sent afterwards."""
        raise NotImplementedError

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
        if self.protocol.state is State.OPEN and not self.ended:
            (self.protocol.send_binary if self.encoder.binary else self.protocol.send_text)(data)
            self._spoke = self.loop.time()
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

    def watch(self, timeout: float) -> None:
        """From now on, end the connection after ``timeout`` seconds of silence, and never be that silent."""
        self._heard = self.loop.time()
        self._look(timeout, doubted=False)

    def refuse(self, text: str, temporary: bool = False) -> None:
        """Tell the other end why it cannot go on, and close."""
        self.send({"type": "refused", "message": text, "temporary": temporary})
        self.close(f"it was refused: {text}", CloseCode.POLICY_VIOLATION)

    def close(self, reason: str, code: int = CloseCode.GOING_AWAY) -> None:
        self.flush()
        if self.protocol.state is State.OPEN and not self.ended:
            self.protocol.send_close(code)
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
            # Closing with data unread would reset the connection, and take our last words with it.
            self._timer = self.loop.call_later(_LINGER, self.transport.abort)
            try:
                self.transport.write_eof() if self.transport.can_write_eof() else self.transport.close()
            except OSError:
                self.transport.abort()
        self.lost(reason)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.gone.done():
            self.gone.set_result(None)
        self.end("the connection was closed" if exc is None else f"the connection broke ({exc})")
        if self._timer:
            self._timer.cancel()
        # The parser's generator refers to the protocol, so its buffer would wait for the garbage collector.
        self.protocol.parser.close()
        self.protocol.reader.discard()

    def data_received(self, data: bytes) -> None:
        if self.ended:
            return
        self._heard = self.loop.time()
        protocol = self.protocol
        protocol.receive_data(data)
        try:
            for event in protocol.events_received():
                if self.ended:
                    return
                self._frame(event) if isinstance(event, Frame) else self.handshake(event)
        except WireError as error:
            self.refuse(str(error))
        if self.ended:
            return
        self.write()
        if protocol.close_expected() or protocol.handshake_exc:
            close = protocol.close_rcvd or protocol.close_sent
            said = f" ({close.reason[:200]!a})" if close and close.reason else ""
            self.end(f"the connection was closed{said}")

    def _frame(self, frame: Frame) -> None:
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
            if not self.ended:
                self.receive(message, wire.weigh(message, len(data) // len(messages)), self._binary)

    def _look(self, timeout: float, doubted: bool) -> None:
        now, pause = self.loop.time(), timeout / 4
        if now - self._heard >= timeout:
            if doubted:
                self.close(f"it was silent for link_timeout={timeout:g} s")
            else:  # It may be this process that stood still, with the other end's bytes waiting to be read.
                self._timer = self.loop.call_later(_SECOND_LOOK, self._look, timeout, True)
            return
        if now - self._spoke >= pause:
            self.send({"type": "beat"})
            self.flush()
        if not self.ended:
            when = min(self._heard + timeout, self._spoke + pause)
            self._timer = self.loop.call_at(max(when, now + 0.001), self._look, timeout, False)


def checked_token(token: object) -> str | None:
    if token is None or (isinstance(token, str) and 0 < len(token) <= 1024):
        return token
    raise ValueError("token must be a string of 1 to 1,024 characters, such as secrets.token_urlsafe() makes, or None.")
