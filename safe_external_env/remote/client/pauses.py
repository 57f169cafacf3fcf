"""The rig's side of a pause: it holds the one that its server gave it, and tells the server of its own."""

from __future__ import annotations

import asyncio
import contextlib

from ...core.listeners import Listener
from ...core.pauses import OWN_PAUSE
from ...samplers.interface import EnvHandle
from ..wire import Message
from .dialer import ClientConnection

_SERVER = "server"  # The source of the server's pause, which the env's own ``resume`` therefore does not lift.


class ClientPauses(Listener):
    """Used on the link's loop, but for ``pauses_changed``.

    The server holds back starts too, but that is not enough. It has already let through those that wait for one of
    the rig's own slots, and it forgets its pauses when the trainer restarts.
    """

    def __init__(self, handle: EnvHandle, loop: asyncio.AbstractEventLoop) -> None:
        self._handle = handle
        self._loop = loop
        self._connection: ClientConnection | None = None
        self._told: str | None = None
        handle.lifecycle.listen(self)

    @property
    def from_server(self) -> str | None:
        """The reason for the pause that a server gave, if there is one."""
        return self._handle.lifecycle.pause_reasons().get(_SERVER)

    def connected(self, connection: ClientConnection) -> None:
        # A server of release 0.3.0 would hang up at a message that it does not know.
        self._connection = connection if connection.welcome.get("holds_pauses") else None
        self._told = None
        self._tell_own_pause()

    def lost(self) -> None:
        """The pause stays. A hold does not: it stops the starts' timeouts, which must run while the server is away."""
        self._connection = None
        self._handle.lifecycle.hold_starts(False, _SERVER)

    def receive(self, message: Message) -> None:
        if message["type"] == "resume":
            self._handle.lifecycle.set_pause(OWN_PAUSE, None)
            return
        # Whichever begins is set before the other is lifted, or a start could slip through between them.
        held = message.get("held") is True
        if held:
            self._handle.lifecycle.hold_starts(True, _SERVER)
        self._handle.lifecycle.set_pause(_SERVER, message.get("reason"))
        self._handle.lifecycle.hold_starts(held, _SERVER)

    def pauses_changed(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._tell_own_pause)

    def _tell_own_pause(self) -> None:
        reason = self._handle.lifecycle.pause_reasons().get(OWN_PAUSE)
        if self._connection is not None and reason != self._told:
            self._told = reason
            self._connection.send({"type": "own_pause", "reason": reason})
