"""An episode as text."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from ..recording import RecordedEpisode, RecordedSteps
from .text import plain, table

_MOST_NUMBERS = 12  # Of one array, in a cell.
_WIDEST_TEXT = 80


def steps_by_agent(episode: RecordedEpisode) -> dict[Any, RecordedSteps]:
    return {None: episode} if episode.agents is None else episode.agents


def leaves(values: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each array in nested dicts and tuples, with a path to it such as ``.arm[0]``."""
    if isinstance(values, dict):
        for key, part in values.items():
            yield from leaves(part, f"{path}.{key}")
    elif isinstance(values, tuple):
        for index, part in enumerate(values):
            yield from leaves(part, f"{path}[{index}]")
    else:
        yield path, values


def total_reward(episode: RecordedEpisode) -> float:
    return float(sum(steps.rewards.sum() for steps in steps_by_agent(episode).values()))


def late_actions(episode: RecordedEpisode) -> int:
    late = [steps.step_numbers[steps.chosen_by == "fallback"] for steps in steps_by_agent(episode).values()]
    return len(set().union(*late))


def headline(episode: RecordedEpisode, earned: float) -> list[str]:
    """Lines that say which episode it is, and how it went."""
    rig = "" if episode.rig is None else f" of the rig {episode.rig}"
    ended = _after(episode, episode.duration).isoformat(" ", "milliseconds")
    closed = f"{episode.outcome} {ended}" if episode.outcome else f"never closed; last heard of {ended}"
    counts = f"{len(episode)} steps, return {earned:.6g}, {late_actions(episode)} late actions"
    if episode.missing_steps:
        counts += f"; {episode.missing_steps} more steps are missing from the recording"
    lines = [
        f"Episode {episode.id}{rig}",
        f"Began {episode.began.isoformat(' ', 'milliseconds')}, {closed}",
        *([f"Closed {episode.reason}"] if episode.reason else []),
        counts,
    ]
    return [plain(line) for line in lines]


def last_steps(episode: RecordedEpisode, count: int) -> str:
    """A table, with the observation that followed the last action in a row of its own."""
    rows = []
    for agent_id, steps in steps_by_agent(episode).items():
        agent = [] if episode.agents is None else [agent_id]
        for index in range(max(0, len(steps) - count), len(steps)):
            rows.append((int(steps.step_numbers[index]), [*agent, *_cells(episode, steps, index)]))
        if any(len(array) > len(steps) for _, array in leaves(steps.observations)):
            number = int(steps.step_numbers[-1]) + 1 if len(steps) else 0
            rows.append((number, [*agent, "", _value(steps.observations, len(steps)), *[""] * 6]))
    rows.sort(key=lambda row: row[0])
    first = max((number for number, _ in rows), default=0) - count
    header = ["time", "observation", "action", "reward", "chosen by", "waited", "weights", "info"]
    header = ["step", *([] if episode.agents is None else ["agent"]), *header]
    return table(header, ([number, *cells] for number, cells in rows if number >= first))


def _cells(episode: RecordedEpisode, steps: RecordedSteps, index: int) -> list[str]:
    version = steps.weights_versions[index]
    return [
        _after(episode, steps.times[index]).time().isoformat("milliseconds"),
        _value(steps.observations, index),
        _value(steps.actions, index),
        f"{steps.rewards[index]:.6g}",
        steps.chosen_by[index],
        f"{1e3 * steps.latencies[index]:.2f} ms",
        "" if version is None else str(version),
        _short(str(steps.infos[index])) if steps.infos[index] else "",
    ]


def _after(episode: RecordedEpisode, seconds: float) -> datetime:
    return (episode.began + timedelta(seconds=seconds)).astimezone()


def _value(values: Any, index: int) -> str:
    cells = [(path.lstrip("."), _cell(array[index])) for path, array in leaves(values)]
    return " ".join(f"{path}={cell}" if path else cell for path, cell in cells)


def _cell(value: Any) -> str:
    if not isinstance(value, (np.ndarray, np.generic)) or value.dtype.kind not in "biuf":
        return _short(repr(value))
    if value.size > _MOST_NUMBERS:
        return f"<{'x'.join(map(str, value.shape))} {value.dtype}>"
    numbers = " ".join(f"{n:.4g}" if value.dtype.kind == "f" else str(n) for n in value.ravel().tolist())
    return f"[{numbers}]" if value.shape else numbers


def _short(text: str) -> str:
    return text if len(text) <= _WIDEST_TEXT else text[: _WIDEST_TEXT - 3] + "..."
