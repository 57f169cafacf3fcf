"""The server's side of local inference: the runner's snapshots, handed to the clients that ask."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from ...errors import InvalidStepError
from ...port import Port
from ..connection import MAX_UNREAD_BYTES, Channel

if TYPE_CHECKING:
    from ...policies import Snapshot


class Feed:
    """A client asks for each snapshot, so a slow one skips versions and never has two on their way."""

    def __init__(self, port: Port) -> None:
        self.sampling = False
        self._loop = asyncio.get_running_loop()
        self._snapshot: Snapshot | None = None
        self._last: Snapshot | None = None  # Decisions may still come after the runner has withdrawn it.
        self._data: bytes | None = None
        self._edition = 0
        self._sent: dict[Channel, int] = {}
        self._waiting: set[Channel] = set()
        port.subscribe(self._published)

    def ask(self, client: Channel, wait: bool) -> None:
        if wait and self._sent.get(client) == self._edition:
            self._waiting.add(client)
            return
        self._waiting.discard(client)
        if self._data is None and self._snapshot is not None:
            self._data = self._snapshot.to_bytes()
        self._sent[client] = self._edition
        client.allowance = MAX_UNREAD_BYTES + len(self._data or b"")
        client.send({"type": "policy", "policy": self._data})

    def forget(self, client: Channel) -> None:
        self._waiting.discard(client)
        self._sent.pop(client, None)

    def unpack(self, decision: Any) -> Any:
        if self._last is None:
            raise InvalidStepError("The step has a decision, but this server has given out no policy. Leave it out.")
        return self._last.unpack(decision)

    def _published(self, snapshot: Snapshot | None, sampling: bool) -> None:
        self.sampling = sampling
        with contextlib.suppress(RuntimeError):  # The server has closed.
            self._loop.call_soon_threadsafe(self._offer, snapshot)

    def _offer(self, snapshot: Snapshot | None) -> None:
        if snapshot is not self._snapshot:
            self._snapshot, self._last, self._data = snapshot, snapshot or self._last, None
            self._edition += 1
            for client in list(self._waiting):
                self.ask(client, wait=False)
