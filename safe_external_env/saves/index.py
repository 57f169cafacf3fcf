"""``training.json``: the version of a training folder's format, and every save that was ever made in it."""

from __future__ import annotations

import dataclasses
import json
import re
from pathlib import Path

FILE = "training.json"
FORMAT = "safe_external_env training folder"
VERSION = 1


@dataclasses.dataclass
class Save:
    """It stays in the index after its files are deleted, so that a step in a recording can still be placed."""

    name: str
    time: float  # In seconds since 1970.
    steps: int
    weights_version: int
    score: float | None = None
    episodes: int = 0  # Those that the score is the mean of.
    evaluated: bool = False  # The run had evaluation episodes by then, so only those count for the score.
    rollback_to: str | None = None  # The save whose weights this one took over.
    rejected: bool = False


@dataclasses.dataclass
class Index:
    saves: list[Save] = dataclasses.field(default_factory=list)  # Oldest first, whatever the clock said.
    reserved_versions: int = 0  # No weights of this run have ever had this version, or a higher one.
    rollbacks: int = 0  # A running trainer learns of a rollback by this count.

    def next_name(self) -> str:
        return f"{int(self.saves[-1].name) + 1 if self.saves else 1:04d}"

    def to_bytes(self) -> bytes:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        return json.dumps(content, indent=1, allow_nan=False).encode()


def read(folder: Path) -> Index:
    path = folder / FILE
    try:
        content = json.loads(path.read_bytes())
        is_ours, version = content["format"] == FORMAT, int(content["version"])
        if is_ours and version <= VERSION:
            saves = [Save(**save) for save in content["saves"]]
            if all(re.fullmatch("[0-9]+", save.name) for save in saves):  # Folders are deleted by these names.
                return Index(saves, int(content["reserved_versions"]), int(content["rollbacks"]))
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(f"{folder} is not a folder that train() has written: it has no {FILE}.") from None
    except (ValueError, KeyError, TypeError):
        pass
    else:
        if is_ours and version > VERSION:
            raise ValueError(
                f"{folder} has version {version} of the training folder's format, and this release reads up to "
                f"version {VERSION}. Upgrade safe_external_env."
            )
    raise ValueError(f"{path} is damaged, or was not written by train(). Restore it from a copy, or use a new folder.")
