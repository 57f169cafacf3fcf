"""The client's side of local inference: a copy of the server's policy, which decides in the driver's thread."""

from __future__ import annotations

import asyncio
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Callable

from ...core.episode_state import ByAgent, EpisodeState, Step
from ...core.turns import SOLO
from ...errors import InvalidPolicyError
from ...samplers.interface import EnvHandle
from ..wire import Message
from .dialer import ClientConnection

if TYPE_CHECKING:
    from ...policies import Snapshot, SnapshotDecider

# SAC's weights change all the time, and loading each version would starve the driver. So the next is asked for only
# after so many times what this one took to load, up to a bound in seconds.
_REST_PER_LOAD = 10
_LONGEST_REST = 1.0


class LocalPolicy:
    """The handle's decider. Drivers' threads call it; all its other methods are for the link's loop.

    Args:
        follows: Take each new snapshot, and not only the first and those that ``update`` asks for.

    Attributes:
        active: There is a snapshot to decide from. Without one, each action is asked of the server.
    """

    batch = 32

    def __init__(self, handle: EnvHandle, follows: bool) -> None:
        self.active = False
        self._handle = handle
        self._follows = follows
        self._snapshot: Snapshot | None = None
        self._decider: SnapshotDecider | None = None  # For the episodes that start now.
        self._deciders: weakref.WeakSet[SnapshotDecider] = weakref.WeakSet()  # Also those of older episodes.
        self._episodes: dict[EpisodeState, SnapshotDecider] = {}  # Those that are decided here.
        self._connection: ClientConnection | None = None
        self._offers: asyncio.Queue[Message] | None = None  # The server's ``policy`` messages, until they are loaded.
        self._on_updated: list[Callable[[], object]] = []

    def __call__(self, steps: Sequence[Step], timeout: float | None) -> Sequence[tuple[ByAgent, ByAgent]] | None:
        """With None, the steps go to the relay, which passes each to ``decide``."""
        decider = self._episodes.get(steps[0].episode)
        if decider is None:
            return None
        for step in steps[1:]:
            if self._episodes.get(step.episode) is not decider:
                return None
        try:
            return decider(steps, timeout)
        except Exception:
            return None  # ``decide`` will meet the same error, on the loop, and deal with it.

    # Episodes

    @property
    def has_episodes(self) -> bool:
        return bool(self._episodes)

    def decides(self, state: EpisodeState) -> bool:
        return state in self._episodes

    def add_episode(self, state: EpisodeState) -> None:
        """Only at its start, since a recurrent policy cannot join an episode of which it has missed a step."""
        if self.active and self._decider is not None:
            self._episodes[state] = self._decider

    def remove_episode(self, state: EpisodeState) -> None:
        self._episodes.pop(state, None)

    def allow(self, steps: int) -> None:
        """How many more steps the drivers' threads may decide."""
        for decider in self._deciders:
            decider.allow(steps)

    def decide(self, step: Step) -> Step:
        """The step with the policy's action; or as it is, if the server is to choose or the driver has chosen."""
        decider = self._episodes.get(step.episode)
        if decider is None:
            return step
        try:
            # For the driver's own action too, so that recurrent state sees every observation.
            [(actions, decisions)] = decider.decide([step])
            self._handle.schema.policy_actions(actions)
        except Exception as error:
            self.distrust(error)
            return step
        if step.actions is not None:
            return step
        return step.with_actions(actions, "policy", decisions)

    def pack(self, step: Step) -> dict[str, Any]:
        assert self._snapshot is not None and step.decisions is not None
        return self._snapshot.pack(step.decisions[SOLO])

    def distrust(self, error: BaseException) -> None:
        """Ask the server for each action until it has a newer snapshot.

        If this one has diverged, the server's policy has too, so the trainer meets the same error and raises it.
        Aborting here instead would have the rig start and abort for ever, while the trainer waits for steps.
        """
        if not self.active:
            return
        self._deactivate()
        text = f"The server's policy failed here: {error} Until it has another, each action is asked of the server."
        self._handle.notices.rationed("snapshot", text)
        if self._connection is not None and not self._follows:
            self._connection.send({"type": "get_policy", "wait": True})

    # Snapshots

    def follow(self, connection: ClientConnection) -> asyncio.Task[None]:
        """A task that loads what this connection's server offers. Cancel it when the connection is lost."""
        self._connection = connection
        self._offers = asyncio.Queue()
        task = asyncio.ensure_future(self._load_offers(connection, self._offers))
        task.add_done_callback(lambda _: self._disconnect())
        return task

    def offer(self, message: Message) -> None:
        if self._offers is not None:
            self._offers.put_nowait(message)

    def update(self, on_updated: Callable[[], object]) -> None:
        """Fetch the server's present snapshot. Calls back once it is in use, or when there is no connection."""
        if self._connection is None:
            on_updated()
        else:
            self._on_updated.append(on_updated)
            self._connection.send({"type": "get_policy"})

    async def _load_offers(self, connection: ClientConnection, offers: asyncio.Queue[Message]) -> None:
        loop = asyncio.get_running_loop()
        next_request: asyncio.TimerHandle | None = None
        while True:
            offer = await offers.get()
            if next_request is not None:
                next_request.cancel()
            began = loop.time()
            wants_next = await self._load(offer)
            if offers.empty():  # Otherwise a newer one has come meanwhile, and may be what ``update`` asked for.
                self._report_updated()
            if wants_next:
                rest = min(_REST_PER_LOAD * (loop.time() - began), _LONGEST_REST)
                next_request = loop.call_later(rest, connection.send, {"type": "get_policy", "wait": True})

    async def _load(self, offer: Message) -> bool:
        """Put the offer to use. Returns whether to ask for the next."""
        if offer["policy"] is None:
            self._do_without(
                "The server has no snapshot of its policy. It makes one for a single agent on Ray 2.53 or later, "
                "with the extra `onnx`, and its log says what stands in the way."
            )
            return True
        try:
            snapshot = await asyncio.get_running_loop().run_in_executor(None, read_snapshot, offer["policy"])
        except (ImportError, InvalidPolicyError) as error:
            self._do_without(f"The server's policy cannot be used here: {error}")
            return False  # A later snapshot would fail in the same way.
        from ...policies import SnapshotDecider

        # A trainer's snapshots differ only in their weights, so open episodes move on to each. A server that serves a
        # file may have been given another architecture, which could not continue their recurrent state.
        if self._decider is None or offer.get("serves"):
            self._decider = SnapshotDecider()
            self._deciders.add(self._decider)
        self._decider.swap(snapshot)
        self._snapshot = snapshot
        if not self.active:
            self.active = True
            self._handle.set_decider(self)
        return self._follows

    def _do_without(self, why: str) -> None:
        self._deactivate()
        self._handle.notices.once("no snapshot", f"{why} So each action is asked of the server.")

    def _deactivate(self) -> None:
        self.active = False
        self._episodes.clear()
        self._handle.set_decider(None)

    def _disconnect(self) -> None:
        self._connection = self._offers = None
        self._report_updated()

    def _report_updated(self) -> None:
        callbacks, self._on_updated = self._on_updated, []
        for callback in callbacks:
            callback()


def read_snapshot(data: bytes) -> Snapshot:
    from ...policies import Snapshot  # Not with this module, since a client in remote mode never needs it.

    return Snapshot.from_bytes(data, "The server's policy")
