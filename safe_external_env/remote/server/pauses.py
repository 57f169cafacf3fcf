"""Which rigs the server has paused. The env itself knows only whether it is paused as a whole."""

from __future__ import annotations

from typing import Callable

from ...core.episode_state import ByAgent, EpisodeState
from ...core.listeners import Listener
from ...core.notices import logger
from ...core.pauses import OWN_PAUSE
from ...samplers.interface import EnvHandle
from .remote_driver import RemoteDriver
from .rigs import Rigs


class RigPauses(Listener):
    """A rig may be paused by name, and may be resumed by name while all others stay paused. None names all rigs.

    Any thread may call it, and so may a signal handler. It therefore has no lock, and loops only over copies.

    Attributes:
        on_pause: Called after each ``pause``, to tell the clients.
        on_resume: Called after each ``resume``, with its name.
    """

    def __init__(self, handle: EnvHandle, driver: RemoteDriver, rigs: Rigs) -> None:
        self.on_pause: Callable[[], object] = lambda: None
        self.on_resume: Callable[[str | None], object] = lambda name: None
        self._handle = handle
        self._driver = driver
        self._rigs = rigs
        self._paused: dict[str, str] = {}  # With the reason. A name need not be that of a known rig.
        self._exempt: set[str] = set()  # Resumed by name, during the pause of all.
        handle.lifecycle.listen(self)

    def reason(self, name: str) -> str | None:
        """Why the server holds this rig's starts, or None if it does not."""
        rig, of_all = self._rigs.by_name.get(name), self._handle.lifecycle.pause_reasons()
        if name in self._exempt:
            of_all.pop(OWN_PAUSE, None)
        return self._paused.get(name) or (rig and rig.inherited_pause) or "; ".join(of_all.values()) or None

    def names(self) -> list[str]:
        """The rigs that are paused by name, by an earlier server, or by themselves."""
        rigs = list(self._rigs.by_name.values())
        return sorted({*list(self._paused), *(rig.name for rig in rigs if rig.inherited_pause or rig.own_pauses)})

    def pause(self, name: str | None, reason: str, abort: bool, wait: bool) -> None:
        """With ``abort`` and ``wait``, it returns when the server's hooks have."""
        if name is None:
            self._exempt.clear()
            self._handle.lifecycle.set_pause(OWN_PAUSE, self._handle.lifecycle.pause_reasons().get(OWN_PAUSE, reason))
        else:
            self._paused[name] = reason
        self._driver.recheck_starts()
        self.on_pause()
        if abort:
            self._handle.lifecycle.abort_for_pause(lambda episode: name is None or episode.rig == name, wait=wait)
        logger.info("%s is paused: %s.", _whom(name), reason)

    def resume(self, name: str | None) -> None:
        if name is None:
            self._paused.clear()
            self._handle.lifecycle.set_pause(OWN_PAUSE, None)
            self._exempt.clear()
        else:
            self._paused.pop(name, None)
            if OWN_PAUSE in self._handle.lifecycle.pause_reasons():
                self._handle.lifecycle.reset_aborts()
                self._exempt.add(name)
        for rig in self._rigs.named(name):
            rig.inherited_pause = None
        self._driver.recheck_starts()
        self.on_resume(name)
        logger.info("%s is resumed.", _whom(name))

    def closed(self, episode: EpisodeState, observations: ByAgent, terminated: bool, now: float) -> None:
        """``max_aborts`` pauses the rigs that were resumed by name too, or a fault that stays would run for ever."""
        if episode.caused_pause is not None:
            self._exempt.clear()
            self._driver.recheck_starts()
            self.on_pause()


def _whom(name: str | None) -> str:
    return "The env" if name is None else f"Rig {name!r}"
