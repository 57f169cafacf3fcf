"""Passes a sampler's copy of its policy, a snapshot, to a server, which sends it to the clients that decide locally."""

from __future__ import annotations

from typing import Any, Callable


class SnapshotOffer:
    def __init__(self) -> None:
        self._subscribers: list[Callable[[Any, bool], object]] = []
        self._published: tuple[Any, bool] = (None, False)

    def publish(self, snapshot: Any, sampling: bool) -> None:
        """Offer a snapshot, or None. ``sampling`` is False while the learner updates."""
        self._published = (snapshot, sampling)
        for subscriber in self._subscribers:
            subscriber(snapshot, sampling)

    @property
    def subscribed(self) -> bool:
        return bool(self._subscribers)

    def subscribe(self, subscriber: Callable[[Any, bool], object]) -> None:
        """Call ``subscriber`` now, and at each ``publish``."""
        self._subscribers.append(subscriber)
        subscriber(*self._published)
