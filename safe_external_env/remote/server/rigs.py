"""What ``status`` shows of each rig. A rig is a name, so it outlasts the connections that are made under it."""

from __future__ import annotations

import statistics
import time
from collections import deque

from ...core.clock import Clock
from ...core.episode_state import EpisodeState
from ...core.notices import printable
from ...core.reports import Outcome
from ..wire import Message

MAX_GONE_RIGS = 1000
MAX_GONE_UNNAMED_RIGS = 100  # Counted apart: a program that makes a client for each game would push out the named.
RATE_WINDOW = 10.0  # Seconds over which steps are counted for their rate.
LATENCIES_KEPT = 100

_RATE_BUCKET = 0.25


class Rig:
    """Used on the server's loop. It takes a bounded amount of memory, however many steps it has seen.

    Attributes:
        inherited_pause: The reason for a pause that an earlier server gave it. Any thread may lift that.
        own_pauses: Why it has paused itself, by the address of each connection. Once it has gone, as last known.
    """

    def __init__(self, name: str, named: bool, clock: Clock) -> None:
        self.name = name
        self.named = named  # By its client. Otherwise the server made the name up.
        self.addresses: list[str] = []  # Of its connections. A rig that restarts has two, until the old one times out.
        self.mode: str | None = None
        self.inherited_pause: str | None = None
        self.own_pauses: dict[str, str] = {}
        self.open_episodes = 0
        self.late_steps = 0
        self.lost_steps = 0
        self.weights_version: int | None = None
        self.latencies: deque[float] = deque(maxlen=LATENCIES_KEPT)
        self._clock = clock
        self._connected_at = clock.now()
        self._steps = 0
        self._last_step_at: float | None = None
        self._recent_steps: deque[_Bucket] = deque(maxlen=round(RATE_WINDOW / _RATE_BUCKET) + 1)
        self._last_address = ""
        self._left: tuple[float, str] | None = None  # When, and why.
        self._last_abort: tuple[float, Message] | None = None

    def connected(self, address: str) -> None:
        if not self.addresses:
            self.own_pauses.clear()
        self.addresses.append(address)
        self._left = None

    def disconnected(self, address: str, reason: str) -> None:
        self.addresses.remove(address)
        if self.addresses:
            self.own_pauses.pop(address, None)
        else:
            self._last_address = address
            self._left = (self._clock.now(), printable(reason))

    def stepped(self) -> None:
        now = self._last_step_at = self._clock.now()
        self._steps += 1
        if not self._recent_steps or now - self._recent_steps[-1].began >= _RATE_BUCKET:
            self._recent_steps.append(_Bucket(now))
        self._recent_steps[-1].steps += 1

    def episode_closed(self, state: EpisodeState) -> None:
        assert state.report is not None
        self.open_episodes -= 1
        if state.report.outcome is not Outcome.ENDED:
            facts = {"time": time.time(), "outcome": state.report.outcome.value, "reason": printable(state.reason)}
            self._last_abort = (self._clock.now(), facts)

    def status(self, servers_pause: str | None) -> Message:
        pauses = [{"by": "server", "reason": servers_pause}] if servers_pause else []
        pauses += [{"by": "rig", "reason": reason} for reason in self.own_pauses.values()]
        now = self._clock.now()
        gone = last_abort = latency = None
        if self._left is not None:
            left_at, reason = self._left
            gone = {"ago": now - left_at, "reason": reason}
        if self._last_abort is not None:
            aborted_at, facts = self._last_abort
            last_abort = {**facts, "ago": now - aborted_at}
        if self.latencies:
            latency = {"median": statistics.median(self.latencies), "max": max(self.latencies)}
        return {
            "name": self.name,
            "address": self.addresses[-1] if self.addresses else self._last_address,
            "connected": bool(self.addresses),
            "clients": len(self.addresses),
            "gone": gone,
            "paused": bool(pauses),
            "pauses": pauses,
            "mode": self.mode,
            "open_episodes": self.open_episodes,
            "steps": self._steps,
            "since_last_step": None if self._last_step_at is None else now - self._last_step_at,
            "steps_per_second": self._steps_per_second(now),
            "late_steps": self.late_steps,
            "lost_steps": self.lost_steps,
            "latency": latency,
            "weights_version": self.weights_version,
            "last_abort": last_abort,
        }

    def _steps_per_second(self, now: float) -> float:
        steps = sum(bucket.steps for bucket in self._recent_steps if now - bucket.began <= RATE_WINDOW)
        return steps / min(max(now - self._connected_at, _RATE_BUCKET), RATE_WINDOW)


class _Bucket:
    __slots__ = ("began", "steps")

    def __init__(self, began: float) -> None:
        self.began = began
        self.steps = 0


class Rigs:
    """The connected rigs, and those that have gone most lately. Changed only on the server's loop."""

    def __init__(self, clock: Clock) -> None:
        self.by_name: dict[str, Rig] = {}
        self._clock = clock
        self._gone_named: dict[str, None] = {}  # Oldest first.
        self._gone_unnamed: dict[str, None] = {}

    def connected(self, name: str, named: bool, address: str) -> Rig:
        self._gone_named.pop(name, None)
        self._gone_unnamed.pop(name, None)
        if name not in self.by_name:
            self.by_name[name] = Rig(name, named, self._clock)
        self.by_name[name].connected(address)
        return self.by_name[name]

    def disconnected(self, rig: Rig, address: str, reason: str) -> None:
        rig.disconnected(address, reason)
        if rig.addresses:
            return
        gone, bound = (self._gone_named, MAX_GONE_RIGS) if rig.named else (self._gone_unnamed, MAX_GONE_UNNAMED_RIGS)
        gone[rig.name] = None
        if len(gone) > bound:
            oldest = next(iter(gone))
            del gone[oldest], self.by_name[oldest]

    def named(self, name: str | None) -> list[Rig]:
        """The rig of that name, if it is known; or with None, all. Any thread may call."""
        return [rig for rig in list(self.by_name.values()) if name is None or rig.name == name]

    def no_such_rig(self, name: str) -> str:
        names = sorted(self.by_name)
        shown = ", ".join(map(repr, names[:10])) + (", ..." if len(names) > 10 else "")
        return f"No rig named {name!r} is known. " + (f"The rigs are {shown}." if names else "None has connected.")
