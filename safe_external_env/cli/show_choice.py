"""Which episode ``show --at`` and ``show --episode`` mean."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ..core.reports import Outcome
from ..recording.index import Index, IndexEntry, to_datetime, to_timestamp
from .show_times import TypedTime

_MOST_NAMED = 8  # Alternatives in one message.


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


def by_time(index: Index, typed: TypedTime, episode_id: str | None, rig: str | None) -> list[IndexEntry]:
    """The episodes that were open then. First come any that went wrong then, since those are what people look for."""
    found = {}
    for moment in typed.moments(*index.extent()) if index.series else ():
        first, last = to_timestamp(moment), to_timestamp(moment + typed.length) - 1
        entries = list(of_rig(index.entries_between(first, last), rig))
        if episode_id is not None:
            entries = _with_id(entries, episode_id)
        failed = [entry for entry in entries if entry.outcome != Outcome.ENDED and entry.ended <= last]
        if entries:
            found[moment] = list(dict.fromkeys(failed + entries))
    if not found:
        raise ValueError(f"No episode{_wanted(episode_id, rig)} was open at {typed.text}. {index.describe_extent()}")
    if len(found) > 1:
        cause = "the recording spans several days"
        if len({moment.date() for moment in found}) == 1:
            cause = "the clocks went back that night"
        precision = "minutes" if typed.length.total_seconds() == 60 else "auto"
        named = _listed([moment.isoformat(timespec=precision) for moment in found])
        raise ValueError(f"{typed.text} is ambiguous, since {cause}. Give --at one of these: {named}.")
    return next(iter(found.values()))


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
