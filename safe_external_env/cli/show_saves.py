"""``show``, for a folder that ``train`` has written."""

from __future__ import annotations

import argparse
from datetime import datetime

from ..saves.folder import Folder
from ..saves.index import Save
from .text import plain, table

_FOR_RECORDINGS = ("at", "episode", "rig", "failed", "plot")


def is_training_folder(path: str) -> bool:
    return Folder(path).has_index()


def show(options: argparse.Namespace) -> int:
    for name in _FOR_RECORDINGS:
        if getattr(options, name) not in (None, False):
            raise ValueError(f"--{name} is for a recording, but {options.folder} holds saves. Leave it out.")
    folder = Folder(options.folder)
    index = folder.read()
    if not index.saves:
        print(f"There are no saves in {plain(options.folder)} yet.")
        return 0
    roles = {"latest": folder.latest(index), "best": folder.best(index)}
    header = ["save", "time", "steps", "score", "episodes", "weights", "notes"]
    print(table(header, (_row(save, folder, roles) for save in index.saves)))
    print("\nTo find the save before a recorded step, take the last one whose `weights` is at most the step's.")
    return 0


def _row(save: Save, folder: Folder, roles: dict[str, Save | None]) -> list[object]:
    notes = [role for role, holder in roles.items() if holder is save]
    if save.rollback_to is not None:
        notes.append(f"rollback to {save.rollback_to}")
    if save.rejected:
        notes.append("rejected")
    if not folder.is_whole(save):
        notes.append("damaged" if folder.path_of(save).exists() else "deleted")
    score, episodes = "-", "-"
    if save.score is not None:
        score, episodes = f"{save.score:.6g}", f"{save.episodes} {'evaluation' if save.evaluated else 'training'}"
    when = datetime.fromtimestamp(save.time).strftime("%Y-%m-%d %H:%M:%S")
    return [save.name, when, save.steps, score, episodes, save.weights_version, ", ".join(notes)]
