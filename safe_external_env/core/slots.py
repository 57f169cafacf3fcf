"""The limit on episodes, and the line of starts that wait for it. The caller holds the lifecycle's lock."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Collection, Mapping
from itertools import chain, islice

from ..errors import TooManyEpisodesError
from . import messages
from .episode_state import EpisodeState
from .waiting import Waker

_HOLDERS_SHOWN = 10


class Slots:
    """An episode holds a slot while it is open, and until its hook has returned.

    There is no counter that Ctrl-C could leave wrong: the slots in use are the sizes of the tables of episodes.

    Args:
        open_episodes: The lifecycle's table.
        closing: The episodes whose ``stop`` and hook have not both returned, which is ``Hooks.in_hook``.
    """

    def __init__(
        self,
        limit: int | None,
        on_limit: str,
        open_episodes: Mapping[str, EpisodeState],
        closing: Collection[EpisodeState],
    ) -> None:
        self.limit = limit
        self.on_limit = on_limit
        self.line: OrderedDict[EpisodeState, Waker] = OrderedDict()
        self._open = open_episodes
        self._closing = closing
        self._unreleased: set[EpisodeState] = set()  # Each that is ``also_held``, until ``release``.
        self.awaiting_release: dict[EpisodeState, None] = {}  # Those of them whose hook here has returned.

    @property
    def held(self) -> int:
        return len(self._open) + len(self._closing) + len(self.awaiting_release)

    @property
    def free(self) -> int:
        return 0 if self.limit is None else self.limit - self.held

    @property
    def free_after_hooks(self) -> int:
        """How many will be free once all hooks have returned and the line is served. Negative if some are lacking."""
        return (self.limit or 0) - len(self._open) - len(self.line)

    def has_one_for(self, episode: EpisodeState) -> bool:
        if self.limit is None:
            return True
        if episode in self.line:
            return episode in islice(self.line, self.free)
        return self.free > len(self.line)

    def opened(self, episode: EpisodeState) -> None:
        if episode.also_held and self.limit is not None:
            self._unreleased.add(episode)

    def hook_returned(self, episode: EpisodeState) -> None:
        if episode in self._unreleased:
            self.awaiting_release[episode] = None
        self.wake_line()

    def release(self, episode: EpisodeState) -> None:
        """Its hook in the other process has returned, or that process is out of reach."""
        self._unreleased.discard(episode)
        if episode in self.awaiting_release:
            del self.awaiting_release[episode]
            self.wake_line()

    def join_line(self, episode: EpisodeState, waker: Waker) -> None:
        self.line[episode] = waker

    def leave_line(self, episode: EpisodeState) -> None:
        if self.line.pop(episode, None) is not None:
            self.wake_line()

    def wake_line(self) -> None:
        """Wake as many as there are free slots, and at least the first: it may have found an episode to evict."""
        for waker in islice(self.line.values(), max(self.free, 1)):
            waker()

    def wake_whole_line(self) -> None:
        for waker in self.line.values():
            waker()

    def limit_error(self, now: float) -> TooManyEpisodesError:
        holders = list(islice(chain(self._open.values(), self._closing, self.awaiting_release), _HOLDERS_SHOWN))
        return messages.limit_reached(self.limit or 0, holders, self.held, len(self.line), now)
