"""``show``: list a recording's episodes, or look at one. ``show_saves`` lists a training folder."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..core.reports import Outcome
from ..recording.extra import require
from ..recording.index import IndexEntry, to_datetime
from ..recording.reader import EpisodeReader, open_index
from . import show_choice, show_saves, show_steps
from .show_times import TypedTime
from .text import plain, table

_MOST_OTHERS = 10  # Other episodes that are listed under the one that --at chose.
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def add_parser(commands: Any) -> None:
    summary = "list the saves of a training folder or the episodes of a recording, or print or plot an episode"
    epilog = (
        "With --at, 03:12 means that whole minute, and 03:12:30 that second. Of the episodes that were open then, one "
        "that failed then comes first. If none was open, the nearest is shown."
    )
    parser = commands.add_parser("show", help=summary, description=summary, epilog=epilog)
    parser.add_argument("folder", metavar="FOLDER", help="what train() or record= was given, or a recorded file")
    parser.add_argument("--at", metavar="TIME", help="the episode at this time: local 03:12, or 2026-03-01T03:12:30Z")
    parser.add_argument("--episode", metavar="ID", help="the episode with this id, or with this as a part of its id")
    parser.add_argument("--rig", metavar="NAME", help="only this rig's episodes")
    parser.add_argument("--failed", action="store_true", help="list only the episodes that did not end")
    parser.add_argument("--steps", metavar="N", type=int, default=20, help="print its last N steps (default: 20)")
    parser.add_argument("--plot", metavar="FILE", help="draw the episode in this .png, .svg or .pdf")
    parser.set_defaults(run=show)


def show(options: argparse.Namespace) -> int:
    if show_saves.is_training_folder(options.folder):
        return show_saves.show(options)
    typed = None if options.at is None else TypedTime(options.at)
    if options.steps < 0:
        raise ValueError(f"--steps must be 0 or more, but it is {options.steps}.")
    if options.plot is not None:
        if typed is None and options.episode is None:
            raise ValueError("--plot draws one episode. Choose it with --at or --episode.")
        if Path(options.plot).suffix.lower() not in _PICTURES:
            raise ValueError(f"--plot takes a file that ends in one of {', '.join(_PICTURES)}, not {options.plot!r}.")
        require("matplotlib", "--plot")
    index = open_index(Path(os.path.expanduser(options.folder)))
    if typed is not None:
        (entry, *others), note = show_choice.by_time(index, typed, options.episode, options.rig)
        _show_episode(entry, options, note)
        if others:
            print(f"\n{len(others)} more at {plain(typed.text)}; choose one with --episode or --rig:")
            print(_listing(others[:_MOST_OTHERS]))
    elif options.episode is not None:
        _show_episode(show_choice.by_id(index, options.episode, options.rig), options)
    elif index.writers:
        entries = show_choice.of_rig(index.entries(), options.rig)
        print(_listing(entry for entry in entries if not options.failed or entry.outcome != Outcome.ENDED))
    else:
        print(f"There are no episodes in {plain(options.folder)}. Folders within it are not searched.")
    return 0


def _show_episode(entry: IndexEntry, options: argparse.Namespace, note: str = "") -> None:
    episode = EpisodeReader().read(entry, frames=options.plot is not None)
    # The close has the return as the hook was told it, with rewards that belong to no recorded step.
    headline = show_steps.headline(episode, entry.facts.get("return", show_steps.total_reward(episode)))
    if options.plot is not None:
        from .show_plot import draw

        draw(episode, headline, os.path.expanduser(options.plot))
    print(*headline, *([note] if note else []), "", show_steps.last_steps(episode, options.steps), sep="\n")


def _listing(entries: Iterable[IndexEntry]) -> str:
    header = ["began", "episode", "rig", "outcome", "steps", "return", "late", "reason"]
    reader = EpisodeReader()
    return table(header, (_row(entry, reader) for entry in entries))


def _row(entry: IndexEntry, reader: EpisodeReader) -> list[object]:
    steps, earned, late = reader.totals(entry)
    began = to_datetime(entry.began).strftime("%Y-%m-%d %H:%M:%S")
    reason = "" if entry.outcome == Outcome.ENDED else entry.facts.get("reason", "")
    return [began, entry.id, entry.rig or "-", entry.outcome or "never closed", steps, f"{earned:.6g}", late, reason]
