"""Events made into messages, which are kept until they are written together."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

from ..core.turns import AgentId
from . import json_values
from .events import Boundary, LiveEpisode, StepPart
from .layout import EPISODES_CHANNEL, Layout

EncodedMessage = tuple[int, int, bytes]  # Its channel's id, its timestamp and its JSON.


class Batch:
    """What has come since the last write, and what the files must still be told of each episode.

    Only the writer's thread changes it.

    Attributes:
        first_timestamp: Of its earliest event; None while it is empty.
        size: The bytes of the steps that are encoded.
    """

    def __init__(self, layout: Layout, lose: Callable[[LiveEpisode, int, str], None]) -> None:
        self._layout = layout
        self._lose = lose
        self._next_key = 0
        self._open: dict[LiveEpisode, Any] = {}  # With the losses that were last written for each.
        self._endings: dict[LiveEpisode, Boundary] = {}
        self._touched: dict[LiveEpisode, None] = {}
        self._mentioned: list[LiveEpisode] = []  # Those that the file knows once ``starts`` is written.
        self._latest: dict[tuple[LiveEpisode, AgentId], StepPart] = {}  # Later parts may still join these.
        # The encoded steps, in columns. If each had an object of its own, those would pile up between two writes and
        # set off Python's garbage collector, which stops the driver for up to tens of milliseconds.
        self._channel_ids: list[int] = []
        self._timestamps: list[int] = []
        self._data: list[bytes] = []
        self._numbers: dict[LiveEpisode, list[int]] = {}
        self.first_timestamp: int | None = None
        self.size = 0

    def add(self, event: StepPart | Boundary) -> None:
        episode = event.episode
        if episode not in self._touched:
            self._touch(episode, event.now)
        if isinstance(event, Boundary):
            if event.ending is not None:
                self._endings[episode] = event
            return
        # A message costs more than its fields do, so the parts of a step share one unless a field comes twice.
        latest = self._latest.get((episode, event.agent_id))
        if latest is not None:
            if latest.number == event.number and latest.fields.keys().isdisjoint(event.fields):
                latest.fields.update(event.fields)
                return
            self._encode(latest)
        self._latest[episode, event.agent_id] = event

    def encode_rest(self, pause: Callable[[], None]) -> None:
        """Complete ``steps``, calling ``pause`` after each."""
        for part in self._latest.values():
            self._encode(part)
            pause()
        self._latest = {}

    def steps(self) -> Iterator[EncodedMessage]:
        return zip(self._channel_ids, self._timestamps, self._data)

    def starts(self, new_file: bool) -> list[EncodedMessage]:
        """A message for each episode that the file does not know yet, or that has lost steps since the last."""
        messages = []
        self._mentioned = list(self._open if new_file else self._touched)
        for episode in self._mentioned:
            if new_file or self._open[episode] is not episode.losses.ranges:
                self._open[episode] = episode.losses.ranges
                assert self.first_timestamp is not None
                if episode.written:
                    messages.append(_about(episode, self.first_timestamp, {"continued": True}))
                else:
                    messages.append(_about(episode, episode.facts["began"], {}))
        return messages

    def ends(self) -> list[EncodedMessage]:
        return [_about(episode, episode.timestamp(end.now), end.ending or {}) for episode, end in self._endings.items()]

    @property
    def owes_endings(self) -> bool:
        """Whether a failed write has left the files without the close of an episode that they know."""
        return bool(self._endings)

    def add_owed_endings(self) -> None:
        for ending in list(self._endings.values()):
            self.add(ending)

    def step_numbers(self) -> list[tuple[LiveEpisode, int]]:
        """The episode and the number of each message's step. Another thread may call this."""
        latest = [(part.episode, part.number) for part in self._latest.copy().values()]
        return latest + [(episode, number) for episode, numbers in self._numbers.copy().items() for number in numbers]

    def clear(self, written: bool) -> None:
        """Begin the next batch. If this one was not written, the next tells how episodes in earlier files closed."""
        if written:
            for episode in self._mentioned:
                episode.written = True
        for episode in list(self._endings):
            if written or not episode.written:
                del self._open[episode], self._endings[episode]
        self._touched, self._latest, self._numbers = {}, {}, {}
        self._channel_ids, self._timestamps, self._data = [], [], []
        self.first_timestamp, self.size = None, 0

    def _touch(self, episode: LiveEpisode, now: float) -> None:
        self._touched[episode] = None
        if self.first_timestamp is None:
            self.first_timestamp = episode.timestamp(now)
        if episode.key is None:
            episode.key = self._next_key
            self._next_key += 1
            self._open[episode] = None

    def _encode(self, part: StepPart) -> None:
        message: dict[str, Any] = {"episode": part.episode.key, "step": part.number}
        try:
            if self._layout.multi_agent:
                message["agent"] = json_values.store(part.agent_id)
            message.update(part.fields)
            data = json_values.dumps(message)
        except Exception as error:
            self._lose(part.episode, part.number, f"it could not be written as JSON ({error})")
            return
        self._numbers.setdefault(part.episode, []).append(part.number)
        self._channel_ids.append(self._layout.channel(part.agent_id).id)
        self._timestamps.append(part.episode.timestamp(part.now))
        self._data.append(data)
        self.size += len(data)


def _about(episode: LiveEpisode, timestamp: int, more: dict[str, Any]) -> EncodedMessage:
    message = {"episode": episode.key, **episode.facts, **more}
    if episode.losses.ranges:
        message["lost"] = [{"first": first, "last": last} for first, last in episode.losses.ranges]
    return EPISODES_CHANNEL, timestamp, json_values.dumps(message)
