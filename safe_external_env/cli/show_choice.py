"""Which episode ``show --at`` and ``show --episode`` mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Callable

from ..core.reports import Outcome
from ..recording.index import Index, IndexEntry, to_datetime, to_timestamp
from .show_times import TypedTime
from .text import plain

_MOST_NAMED = 8  # Alternatives in one message.
_LOG_DELAY = 10**9  # Nanoseconds. An abort is logged after its hook, when the next episode may have begun.


def of_rig(entries: Iterable[IndexEntry], rig: str | None) -> Iterable[IndexEntry]:
    return (entry for entry in entries if rig is None or entry.rig == rig)


def by_id(index: Index, episode_id: str, rig: str | None) -> IndexEntry:
    found = _with_id(of_rig(index.entries(), rig), episode_id)
    if not found:
        raise ValueError(f"The recording has no episode{_wanted(episode_id, rig)}. Without --episode, show lists them.")
    if len(found) > 1:
        named = _listed([_name(entry) for entry in found])
        remedy = "Add --at or --rig" if len({str(entry.id) for entry in found}) == 1 else "Give more of the id"
        raise ValueError(f"{len(found)} episodes match {episode_id!r}: {named}. {remedy}.")
    return found[0]


def by_time(index: Index, typed: TypedTime, episode_id: str | None, rig: str | None) -> tuple[list[IndexEntry], str]:
    """The episodes that were open then, or else the nearest; and a note, if the first of them was not open then.

    First come any that went wrong then or just before, since those are what people look for.
    """

    def wanted(first: int, last: int) -> list[IndexEntry]:
        entries = list(of_rig(index.entries_between(first, last), rig))
        return entries if episode_id is None else _with_id(entries, episode_id)

    moments = typed.moments(*index.extent()) if index.writers else []
    spans = {moment: (to_timestamp(moment), to_timestamp(moment + typed.length) - 1) for moment in moments}
    found = {}
    for moment, (first, last) in spans.items():
        entries = wanted(first - _LOG_DELAY, last)
        failed = [entry for entry in entries if entry.outcome != Outcome.ENDED and entry.ended <= last]
        failed.sort(key=lambda entry: max(first - entry.ended, 0))
        if chosen := list(dict.fromkeys(failed + [entry for entry in entries if entry.ended >= first])):
            found[moment] = chosen
    if not found and spans:
        found = _nearest(index, spans, wanted)
    if not found:
        raise ValueError(f"No episode{_wanted(episode_id, rig)} was open at {typed.text}. {index.describe_extent()}")
    if len(found) > 1:
        cause = "the recording spans several days"
        if len({moment.date() for moment in found}) == 1:
            cause = "the clocks went back that night"
        precision = "minutes" if typed.length.total_seconds() == 60 else "auto"
        named = _listed([moment.isoformat(timespec=precision) for moment in found])
        raise ValueError(f"{typed.text} is ambiguous, since {cause}. Give --at one of these: {named}.")
    ((moment, entries),) = found.items()
    return entries, _how_far_off(entries[0], *spans[moment], typed)


def _nearest(
    index: Index, spans: dict[datetime, tuple[int, int]], wanted: Callable[[int, int], list[IndexEntry]]
) -> dict[datetime, list[IndexEntry]]:
    """It looks ever further, so that a near miss reads only the files around it."""
    began, ended = map(to_timestamp, index.extent())
    margin = _LOG_DELAY
    while True:
        near = [(moment, e) for moment, (first, last) in spans.items() for e in wanted(first - margin, last + margin)]
        if near:
            moment, entry = min(near, key=lambda pair: abs(_offset(pair[1], *spans[pair[0]])))
            return {moment: [entry]}
        if any(first - margin <= began and ended <= last + margin for first, last in spans.values()):
            return {}
        margin *= 30


def _offset(entry: IndexEntry, first: int, last: int) -> int:
    """Nanoseconds from that span to the episode: negative if it closed before, and 0 if it was open."""
    return min(entry.ended - first, 0) + max(entry.began - last, 0)


def _how_far_off(entry: IndexEntry, first: int, last: int, typed: TypedTime) -> str:
    offset = _offset(entry, first, last)
    if not offset:
        return ""
    seconds = (first - entry.ended if offset < 0 else entry.began - first) / 1e9
    distance = f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
    if seconds >= 60:
        distance = str(timedelta(seconds=round(seconds)))
    when = f"was over {distance} earlier" if offset < 0 else f"began {distance} later"
    return f"It was not open at {plain(typed.text)}, but {when}."


def _with_id(entries: Iterable[IndexEntry], text: str) -> list[IndexEntry]:
    """Those with that id or, if there are none, those whose id contains it, as a server's contains its client's."""
    found = [entry for entry in entries if text in str(entry.id)]
    return [entry for entry in found if str(entry.id) == text] or found


def _wanted(episode_id: str | None, rig: str | None) -> str:
    return ("" if episode_id is None else f" {episode_id!r}") + ("" if rig is None else f" of the rig {rig!r}")


def _name(entry: IndexEntry) -> str:
    return f"{_wanted(str(entry.id), entry.rig).strip()} at {to_datetime(entry.began).isoformat()}"


def _listed(names: Sequence[str]) -> str:
    """The last few, since those are the latest."""
    earlier = f"{len(names) - _MOST_NAMED} earlier ones, " if len(names) > _MOST_NAMED else ""
    return earlier + ", ".join(names[-_MOST_NAMED:])
