"""An episode as a picture."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from ..recording import RecordedEpisode, RecordedSteps
from .show_steps import leaves, steps_by_agent
from .text import plain

_MOST_PANELS = 6  # For the parts of the observation, and again for those of the action.
_MOST_LINES = 10  # In a panel, since that many colours can be told apart.
_MOST_COMPONENTS = 32  # A larger array, such as an image, is drawn as its mean.
# Ids, rigs and reasons are users' text. Matplotlib would take what is between two dollar signs for a formula.
_PLAIN_TEXT: Any = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


class _Line(NamedTuple):
    label: str
    times: Any
    values: Any


def draw(episode: RecordedEpisode, headline: list[str], path: str) -> None:
    with matplotlib.rc_context(_PLAIN_TEXT):
        panels = _panels(episode)
        figure = Figure(figsize=(10, 1.2 + 1.7 * len(panels)), layout="constrained")
        title = (wrapped for line in headline for wrapped in textwrap.wrap(line, 120, max_lines=3))
        figure.suptitle("\n".join(title), x=0.01, ha="left", fontsize=10)
        all_axes = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
        late = [steps.times[steps.chosen_by == "fallback"] for steps in steps_by_agent(episode).values()]
        for axes, (name, lines) in zip(all_axes, panels.items()):
            _draw_panel(axes, name, lines, np.concatenate([[], *late]))
            axes.axvline(episode.duration, color="black", linestyle=":", linewidth=1)  # A freeze shows as a gap.
        all_axes[-1].set_xlabel("seconds since the episode began, which is over at the dotted line")
        figure.savefig(path, dpi=120)


def _panels(episode: RecordedEpisode) -> dict[str, list[_Line]]:
    observations: dict[str, list[_Line]] = defaultdict(list)
    actions: dict[str, list[_Line]] = defaultdict(list)
    rewards, latencies = [], []
    for agent_id, steps in steps_by_agent(episode).items():
        agent = "" if episode.agents is None else f"agent {agent_id}"
        _add_lines(observations, "observation", agent, steps.observations, _observation_times(episode, steps))
        _add_lines(actions, "action", agent, steps.actions, steps.times)
        rewards.append(_Line(agent, steps.times, steps.rewards))
        latencies.append(_Line(agent, steps.times, 1e3 * steps.latencies))
    shown = [*list(observations.items())[:_MOST_PANELS], *list(actions.items())[:_MOST_PANELS]]
    return {**dict(shown), "reward": rewards, "latency (ms)": latencies}


def _observation_times(episode: RecordedEpisode, steps: RecordedSteps) -> Any:
    """With one more, for an observation that followed the last action. An agent's may come long before the close."""
    usual_gap = np.median(np.diff(steps.times)) if len(steps) > 1 else episode.duration
    last = steps.times[-1] + usual_gap if len(steps) else 0.0
    return np.append(steps.times, min(last, episode.duration))


def _add_lines(panels: dict[str, list[_Line]], name: str, agent: str, values: Any, times: Any) -> None:
    for path, array in leaves(values):
        if array.dtype.kind not in "biuf" or not array.size:
            continue
        columns, own_times = array.reshape(len(array), -1), times[: len(array)]
        if columns.shape[1] > _MOST_COMPONENTS:
            panels[f"{name}{path} (mean)"].append(_Line(agent, own_times, columns.mean(axis=1)))
            continue
        for index, column in enumerate(columns.T):
            label = f"{agent} [{index}]".strip() if columns.shape[1] > 1 else agent
            panels[name + path].append(_Line(label, own_times, column))


def _draw_panel(axes: Any, name: str, lines: list[_Line], fallbacks: Any) -> None:
    held = name.startswith("action")  # An action holds until the next.
    for label, times, values in lines[:_MOST_LINES]:
        style = {"marker": "." if len(times) <= 100 else "", "drawstyle": "steps-post" if held else "default"}
        axes.plot(times, values, label=plain(label), linewidth=1, **style)
    if len(fallbacks):
        across = axes.get_xaxis_transform()
        label = "fallback" if held or name.startswith("latency") else ""
        axes.vlines(fallbacks, 0, 1, transform=across, colors="red", alpha=0.35, linewidth=1.5, label=label)
    left_out = f" (the first {_MOST_LINES} of {len(lines)})" if len(lines) > _MOST_LINES else ""
    axes.set_title(plain(name) + left_out, loc="left", fontsize=9)
    axes.grid(alpha=0.3)
    if axes.get_legend_handles_labels()[1]:
        columns = 2 if len(lines) > 5 else 1
        axes.legend(loc="upper left", bbox_to_anchor=(1.0, 1.0), fontsize=8, frameon=False, ncols=columns)
