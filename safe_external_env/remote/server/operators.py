"""An operator's connection, which can see and pause every rig, and can step none."""

from __future__ import annotations

import dataclasses
from typing import Callable

from ...core.notices import logger
from ...samplers.interface import EnvHandle
from ...values import arguments
from ..wire import Message, WireError
from .connection import ServerConnection
from .pauses import RigPauses
from .rigs import Rigs


class OperatorSession:
    """Each request is answered at once, on the server's loop, so none waits for an update of the learner.

    Args:
        describe_server: Gives the fields of a status that neither the handle nor the rigs know.
    """

    def __init__(
        self,
        connection: ServerConnection,
        handle: EnvHandle,
        rigs: Rigs,
        pauses: RigPauses,
        describe_server: Callable[[], Message],
    ) -> None:
        self._connection = connection
        self._handle = handle
        self._rigs = rigs
        self._pauses = pauses
        self._describe_server = describe_server

    def receive(self, message: Message, weight: int) -> None:
        kind = message["type"]
        if kind == "status":
            self._connection.send(self._status())
        elif kind in ("pause", "resume"):
            try:
                reply = self._pause_or_resume(message)
            except (TypeError, ValueError) as error:
                reply = {"type": "error", "error": type(error).__name__, "message": str(error)[:2000]}
            self._connection.send(reply)
        elif kind != "beat":
            raise WireError(f"An operator has no request {kind[:40]!a}. There are pause, resume and status.")
        self._connection.flush()

    def lost(self, reason: str) -> None:
        """A pause outlasts its operator's connection."""

    def _status(self) -> Message:
        stats = self._handle.lifecycle.stats()
        return {
            "type": "status",
            "trains": self._handle.lifecycle.capabilities.trains,
            **self._describe_server(),
            "paused": stats.paused,
            "pause_reason": "; ".join(self._handle.lifecycle.pause_reasons().values()) or None,
            "paused_rigs": self._pauses.names(),
            "counts": dataclasses.asdict(stats),
            "rigs": [rig.status(self._pauses.reason(name)) for name, rig in sorted(self._rigs.by_name.items())],
        }

    def _pause_or_resume(self, message: Message) -> Message:
        name = arguments.rig_name(message.get("rig"), "rig")
        abort = arguments.switch(message.get("abort", False), "abort")
        # An operator who has mistyped a name must not be left thinking that a motor has stopped.
        if name is not None and name not in self._rigs.by_name and name not in self._pauses.names():
            raise ValueError(self._rigs.no_such_rig(name))
        logger.info("The operator at %s asks for a %s.", self._connection.peer, message["type"])
        rig = None if name is None else self._rigs.by_name.get(name)
        if message["type"] == "pause":
            host = self._connection.peer.rpartition(":")[0]
            self._pauses.pause(name, f"the operator at {host} asked for it", abort, wait=False)
        else:
            self._pauses.resume(name)
        if name is None:
            still_open = self._handle.lifecycle.stats().open
        elif rig is None or (abort and message["type"] == "pause"):  # The rig hears of those closes a moment later.
            still_open = 0
        else:
            still_open = rig.open_episodes
        paused = self._handle.lifecycle.pause_reasons() if name is None else self._pauses.reason(name)
        reply = {"type": "ok", "paused": bool(paused), "open_episodes": still_open}
        if message["type"] == "resume":
            reply["out_of_reach"] = [rig.name for rig in self._rigs.named(name) if rig.own_pauses and not rig.addresses]
        return reply
