"""Which rigs are paused, and the starts that wait for a resume. The caller holds the lifecycle's lock."""

from __future__ import annotations

from .records import Record
from .waiting import Waker


class Pauses:
    """A ``rig`` of None stands for all of them. One rig may be resumed while all others stay paused."""

    def __init__(self) -> None:
        self.whole_env = False
        self.waiting: dict[Record, Waker] = {}
        self._by_rig: dict[str | None, bool] = {}  # The rigs that differ from ``whole_env``.

    def covers(self, rig: str | None) -> bool:
        return self._by_rig.get(rig, self.whole_env)

    def rigs(self) -> list[str]:
        """Those that were paused by name."""
        return [rig for rig, paused in self._by_rig.items() if paused and rig is not None]

    def set(self, rig: str | None, paused: bool) -> None:
        if rig is None:
            self.whole_env = paused
            self._by_rig.clear()
        elif paused == self.whole_env:
            self._by_rig.pop(rig, None)
        else:
            self._by_rig[rig] = paused
        self.wake_all()

    def wake_all(self) -> None:
        for waker in self.waiting.values():
            waker()
