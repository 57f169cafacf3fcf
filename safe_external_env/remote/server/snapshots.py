"""The server's side of local inference: the sampler's snapshots of its policy, sent to the clients that ask."""

from __future__ import annotations

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from ...errors import InvalidStepError
from ...samplers.interface import EnvHandle
from .. import wire
from ..connection import MAX_UNREAD_BYTES, BaseConnection
from ..wire import Message

if TYPE_CHECKING:
    from ...policies import Snapshot


class _UntrainedDecision(NamedTuple):
    """All that is kept of a client's decision when nothing will train on it."""

    version: int


class SnapshotSender:
    """Used on the server's loop. A client asks for each snapshot, so a slow one skips some and never has two coming.

    Snapshots are told apart by identity, never by version: a served file may be replaced by an older one.

    Attributes:
        sampling: False while the learner updates.
    """

    def __init__(self, handle: EnvHandle) -> None:
        self.sampling = False
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._current: Snapshot | None = None
        self._latest: Snapshot | None = None  # Decisions may still come after the sampler has withdrawn it.
        self._current_since = 0.0
        self._encoded: bytes | None = None
        self._have_current: set[BaseConnection] = set()
        self._waiting: set[BaseConnection] = set()
        handle.snapshots.subscribe(self._published)

    @property
    def version(self) -> int | None:
        return None if self._current is None else self._current.version

    @property
    def age(self) -> float | None:
        """Seconds since the current snapshot came. It keeps growing if the trainer has hung."""
        return None if self._current is None else self._handle.clock.now() - self._current_since

    def send(self, client: BaseConnection, only_if_new: bool) -> None:
        if only_if_new and client in self._have_current:
            self._waiting.add(client)
            return
        self._waiting.discard(client)
        self._have_current.add(client)
        if self._encoded is None and self._current is not None:
            self._encoded = self._current.to_bytes()
        client.allowance = MAX_UNREAD_BYTES + len(self._encoded or b"")
        message: Message = {"type": "policy", "policy": self._encoded}
        if not self._handle.lifecycle.capabilities.trains:
            message["serves"] = True
        client.send(message)

    def forget(self, client: BaseConnection) -> None:
        self._waiting.discard(client)
        self._have_current.discard(client)

    def read_decision(self, decision: Any) -> Any:
        """What a client's snapshot computed for a step, checked since the learner will train on it."""
        if self._latest is None:
            raise InvalidStepError("The step has a decision, but this server has given out no policy. Leave it out.")
        if self._handle.lifecycle.capabilities.trains:
            return self._latest.unpack(decision)
        # It may come from a policy file that has been replaced since, by one with other shapes.
        version = wire.whole_number(decision.get("version")) if type(decision) is dict else None
        if version is None or not 0 <= version < 2**31:
            raise InvalidStepError("Bad decision: its version must be that of a snapshot from this server.")
        return _UntrainedDecision(version)

    def _published(self, snapshot: Snapshot | None, sampling: bool) -> None:
        """In the sampler's thread."""
        self.sampling = sampling
        with contextlib.suppress(RuntimeError):  # The server's loop has closed.
            self._loop.call_soon_threadsafe(self._replace, snapshot)

    def _replace(self, snapshot: Snapshot | None) -> None:
        if snapshot is self._current:
            return
        self._current, self._encoded = snapshot, None
        self._current_since = self._handle.clock.now()
        if snapshot is not None:
            self._latest = snapshot
        self._have_current.clear()
        for client in list(self._waiting):
            self.send(client, only_if_new=False)
