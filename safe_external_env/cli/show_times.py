"""A time as someone types it, and the stretches of a recording that it may mean."""

from __future__ import annotations

import re
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, timezone

_TIME = re.compile(
    r"""
    (?: (?P<year>\d{4}) - (?P<month>\d\d?) - (?P<day>\d\d?) (?:T|\s+) )?
    (?P<hour>\d\d?) : (?P<minute>\d\d) (?: : (?P<second>\d\d) (?: [.,] (?P<fraction>\d+) )? )?
    \s* (?P<half>am|pm)?
    \s* (?: (?P<utc>Z|UTC) | (?P<sign>[+-]) (?P<zone_hours>\d\d) (?: :? (?P<zone_minutes>\d\d) )? )?
    """,
    re.VERBOSE | re.IGNORECASE,
)


class TypedTime:
    """A time of day, perhaps with a date and a zone. ``datetime.fromisoformat`` takes too few forms on Python 3.9.

    Attributes:
        length: How long it lasts: ``03:12`` is a whole minute, and ``03:12:30`` a second.
    """

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        match = _TIME.fullmatch(self.text)
        if match is None:
            raise ValueError(f"--at {text!r} is not a time. Write 03:12, 03:12:30 or 2026-03-01T03:12, year first.")
        fraction = (match["fraction"] or "")[:6]
        try:
            self._date = date(int(match["year"]), int(match["month"]), int(match["day"])) if match["year"] else None
            seconds, microseconds = int(match["second"] or 0), int(fraction.ljust(6, "0"))
            self._time = time(_hour(match), int(match["minute"]), seconds, microseconds, _zone(match))
        except ValueError as error:
            raise ValueError(f"--at {text!r} is not a time: {error}.") from None
        self.length = timedelta(seconds=10 ** -len(fraction) if match["second"] else 60)

    def moments(self, first: datetime, last: datetime) -> list[datetime]:
        """Each moment that it may mean. Without a date, it means every day from ``first`` to ``last``.

        The day before and the day after count too, since near midnight the nearest episode may be of another day.

        Raises:
            ValueError: This machine's clocks skipped it.
        """
        first_day, last_day = (moment.astimezone(self._time.tzinfo).date() for moment in (first, last))
        days = [first_day + timedelta(days=n) for n in range(-1, (last_day - first_day).days + 2)]
        meant = days[1:-1]
        if self._date is not None:
            # A date far from the recording may be one that the system cannot convert.
            meant = days = [self._date] if self._date in days else []
        moments = {day: list(_moments_of(datetime.combine(day, self._time))) for day in days}
        if meant and not any(moments[day] for day in meant):
            raise ValueError(
                f"There was no {self.text} here on {meant[0]}: the clocks went forward over it. Give a later time."
            )
        return [moment for day in days for moment in moments[day]]


def _moments_of(typed: datetime) -> Iterator[datetime]:
    """Two on the night when the clocks go back, and none in the hour that they skip."""
    if typed.tzinfo is not None:
        yield typed
        return
    for moment in sorted({typed.replace(fold=fold).astimezone(timezone.utc) for fold in (0, 1)}):
        local = moment.astimezone()
        if local.replace(tzinfo=None) == typed:
            yield local


def _hour(match: re.Match[str]) -> int:
    hour = int(match["hour"])
    if not match["half"]:
        return hour
    if not 1 <= hour <= 12:
        raise ValueError("with am or pm, the hour must be in 1..12")
    return hour % 12 + (12 if match["half"].lower() == "pm" else 0)


def _zone(match: re.Match[str]) -> timezone | None:
    if match["utc"]:
        return timezone.utc
    if not match["sign"]:
        return None
    offset = timedelta(hours=int(match["zone_hours"]), minutes=int(match["zone_minutes"] or 0))
    return timezone(-offset if match["sign"] == "-" else offset)
