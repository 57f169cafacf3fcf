"""The client's side of local inference: the server's latest snapshot, which decides in the driver's thread."""

from __future__ import annotations

import asyncio
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from ...core.records import ByAgent, Record, Step
from ...core.turns import SOLO
from ...errors import InvalidPolicyError
from ...port import Port
from ..connection import Channel

if TYPE_CHECKING:
    from ...policies import Decider, Snapshot

_REST = 10  # After a snapshot, wait so many times what it took to load: SAC's weights change all the time.
_LONGEST_REST = 1.0


class LocalPolicy:
    """Used on the link's loop, except that drivers' threads call it.

    Args:
        episodes: Those that it may decide. A recurrent policy cannot join one of which it has missed a step.
        follow: Take each new snapshot, and not only the first and those that ``update`` asks for.
    """

    batch = 32

    def __init__(self, port: Port, episodes: Container[Record], follow: bool) -> None:
        self.active = False
        self._port, self._episodes, self._follow = port, episodes, follow
        self._decider: Decider | None = None
        self._snapshot: Snapshot | None = None
        self._offers: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._waiters: list[asyncio.Future[None]] = []

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        for step in steps:
            if step.episode not in self._episodes:
                return None
        assert self._decider is not None
        return self._decider(steps, timeout)

    def allow(self, steps: int) -> None:
        if self._decider is not None:
            self._decider.allow(steps)

    def decide(self, step: Step) -> Step:
        assert self._decider is not None
        [(actions, decisions)] = self._decider.decide([step])
        return (
            step if step.actions is not None else step._replace(actions=actions, chooser="policy", decisions=decisions)
        )

    def pack(self, step: Step) -> object:
        assert self._snapshot is not None and step.decisions is not None
        return self._snapshot.pack(step.decisions[SOLO])

    def offer(self, data: bytes | None) -> None:
        self._offers.put_nowait(data)

    def update(self, connection: Channel) -> asyncio.Future[None]:
        """Done once the server's answer is in use, or the connection is lost."""
        connection.send({"type": "get_policy"})
        self._waiters.append(connection.loop.create_future())
        return self._waiters[-1]

    async def follow(self, connection: Channel) -> None:
        """Load what the server offers, until cancelled."""
        loop, next_ask = connection.loop, None
        try:
            while True:
                data, began = await self._offers.get(), loop.time()
                if next_ask:
                    next_ask.cancel()
                usable = await self._load(data)
                if self._offers.empty():  # Or a newer one has come meanwhile.
                    self._release_waiters()
                if usable and (self._follow or data is None):
                    rest = min(_REST * (loop.time() - began), _LONGEST_REST)
                    next_ask = loop.call_later(rest, connection.send, {"type": "get_policy", "wait": True})
        finally:
            self._offers = asyncio.Queue()
            self._release_waiters()

    async def _load(self, data: bytes | None) -> bool:
        """False if no later snapshot would do better."""
        if data is None:
            self._go_remote(
                "The server has no snapshot of its policy. It makes one for a single agent under ExternalEnvRunner "
                "with the extra `onnx`, and its log says what stands in the way."
            )
            return True
        try:
            snapshot = await asyncio.get_running_loop().run_in_executor(None, self._read, data)
        except (ImportError, InvalidPolicyError) as error:
            self._go_remote(f"The server's policy cannot be used here: {error}")
            return False
        assert self._decider is not None
        self._decider.swap(snapshot)
        self._snapshot = snapshot
        if not self.active:
            self.active = True
            self._port.decide_inline(self)
        return True

    def _read(self, data: bytes) -> Snapshot:
        from ...policies import Decider, Snapshot

        self._decider = self._decider or Decider()
        return Snapshot.from_bytes(data, "The server's policy")

    def _go_remote(self, why: str) -> None:
        self.active = False
        self._port.decide_inline(None)
        self._port.notices.once("no snapshot", f"{why} So each action is asked of the server.")

    def _release_waiters(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()
